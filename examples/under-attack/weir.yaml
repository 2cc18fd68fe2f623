# Keeps good visitors served in a flood. docs/floods.md explains each line, and what this cannot stop.
listen: 0.0.0.0:8080
admin: { listen: 127.0.0.1:9090 }

# Generous, since an office or a mobile network is one address.
max_connections_per_ip: 200
max_buffered: 256MiB
timeouts: { header: 5s }

upstreams:
  # What the backend can work on at once. Whoever holds the most of that is refused first.
  app: { servers: http://127.0.0.1:3000, max_in_flight: 64, fair: ip }

limits:
  # What the backend can serve in a second. Whoever asks for the most of that is refused first.
  everyone: { key: global, rate: 500/s, fair: ip }
  # Rented servers come in whole networks.
  per-network: { key: network, rate: 200/s, fair: ip }
