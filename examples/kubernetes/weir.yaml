# The config that kustomization.yaml in this directory puts in a ConfigMap.
# It expects two Services in the same namespace: `app`, and `redis`.
listen: 0.0.0.0:8080
admin: { listen: 0.0.0.0:9090, token: "${WEIR_ADMIN_TOKEN}" }
# The replicas share the secret, so that each accepts the visitor cookies of the others.
secret: ${WEIR_SECRET}
state_dir: /var/lib/weir
upstreams:
  app: { servers: http://app:80, max_in_flight: auto, fair: visitor }
redis: { url: "redis://redis:6379" }

limits:
  api: { key: ip, rate: 20/s, burst: 200, routes: api }
routes:
  - { name: api, path: /api/* }
  - { name: rest }
