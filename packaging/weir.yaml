# The container image's config. Mount a folder over /etc/weir to use your own.
listen: 0.0.0.0:8080
# The image's health check calls it.
admin: { listen: 127.0.0.1:9090 }
state_dir: /var/lib/weir
upstreams:
  app: "${WEIR_UPSTREAM:-http://app:80}"
limits:
  per-ip: { key: ip, rate: "${WEIR_LIMIT:-20/s}" }
