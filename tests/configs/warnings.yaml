listen: 127.0.0.1:8080
upstreams:
  app: http://127.0.0.1:3000
limits:
  per-key: { key: api_key, rate: 1000/day, plans: { pro: unlimited } }
routes:
  - name: login
    path: /login
    methods: POST
    login: { account: form.user, success: { status: 302 }, per_network: off }
  - { name: rest, cost: 2 }
  - { name: late, path: /late, exempt: true }
