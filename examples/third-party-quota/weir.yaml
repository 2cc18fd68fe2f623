# Keeps all your workers together inside a vendor's quota. They call Weir instead of the vendor, and it delays them
# rather than let the vendor refuse them.
#   VENDOR_TOKEN=… weir run -c weir.yaml
listen: 127.0.0.1:8080
admin: { listen: 127.0.0.1:9090 }
upstreams:
  vendor:
    servers: https://api.example.com
    host: upstream
    forwarded_headers: false
    set_headers: { Authorization: "Bearer ${VENDOR_TOKEN}" }

limits:
  # With a burst of 1, requests leave evenly spaced.
  pace: { key: global, rate: 10/s, burst: 1, wait: 30s, queue: 300 }
  daily: { key: global, rate: 50000/day, algorithm: fixed_window }
