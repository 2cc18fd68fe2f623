listen: 127.0.0.1:8080
upstreams: { app: "http://127.0.0.1:3000" }
redis: { url: "redis://127.0.0.1:6379" }
limits:
  resets: { key: json.email, rate: 30/h, unit: cost, routes: reset, on_store_error: { rate: 2/h } }
routes:
  - { name: reset, path: /reset, cost: 5 }
