listen: 127.0.0.1:8080
upstreams:
  app: http://127.0.0.1:3000
redis: { url: "redis://127.0.0.1:6379" }
api_keys:
  keys:
    acme-ci: { sha256: "9f86d081884c7d659a2feaa0c55ad015a3bf4f1b2b0b822cd15d6c15b0f00a08", plan: pro }
    other: { sha256: "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb", plan: por }
limits:
  budget: { key: tenant, rate: 500000/month, unit: cost, on_store_error: closed }
  per-email: { key: json.email, fold: true, rate: 3/h, algorithm: sliding_log, routes: reset, store: local }
  exports: { key: [api_key, route], concurrency: 2, wait: 5s }
  per-key: { key: api_key, rate: 100/min, plans: { pro: { rate: 1000/min } }, warn_at: 80% }
  per-ip: { key: ip, rate: 20/s, burst: 40, store: local, except: [{ ip: 192.0.2.0/24 }, { plan: pro }] }
  everyone: { key: global, rate: 5000/s, store: leased }
routes:
  - { name: reset, path: /reset, methods: POST, cost: 5 }
