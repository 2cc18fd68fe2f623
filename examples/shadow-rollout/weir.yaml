# Tries a tighter limit beside the one in force. Each request that it would refuse gets an access line with
# "shadow":["per-ip-next"], and `weir status` counts them. To enforce it, remove `mode`: its counts carry over.
listen: 127.0.0.1:8080
upstreams:
  app: http://127.0.0.1:3000
admin: { listen: 127.0.0.1:9090 }

limits:
  per-ip: { key: ip, rate: 50/s }
  per-ip-next: { key: ip, rate: 10/s, burst: 30, mode: shadow }
