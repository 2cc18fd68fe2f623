listen: 127.0.0.1:8080
upstreams:
  app: http://127.0.0.1:3000
limits:
  per-ip: { key: ip, rate: 20/s, brust: 10 }
  per-key: { key: apikey, rat: 1/s, mode: shadwo, routes: serch }
routes:
  - { name: search, path: /search, upstream: ap, when: { plna: pro } }
rotues: []
