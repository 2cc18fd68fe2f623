# Shuts out an address that collects 404s, for an hour at first and for longer each time it comes back.
#   curl -s -o /dev/null -w '%{http_code}\n' 'http://127.0.0.1:8080/missing-[1-70]'
listen: 127.0.0.1:8080
admin: { listen: 127.0.0.1:9090 }
upstreams:
  app: http://127.0.0.1:3000

limits:
  scanners:
    key: ip
    # Each request in flight holds one of these until it is answered, so leave room for a browser's parallel ones.
    rate: 60/10min
    algorithm: sliding_log
    count_if: { status: 404 }
    lockout: { for: 1h, max: 24h }
