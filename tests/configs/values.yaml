listen: 127.0.0.1:8080
upstreams:
  app: http://127.0.0.1:3000
limits:
  zero: { key: ip, rate: 0/s }
  months: { key: ip, rate: 100/M }
  unitless: { key: ip, rate: 1/s, wait: 10 }
  zero: { key: ip, concurrency: 2, burst: 2 }
  window: { key: ip, rate: 5/month, algorithm: sliding_log, store: shared }
  small: { key: user, rate: 10/s, unit: cost }
routes:
  - { path: "/a*", cost: 11 }
  - { path: /login, login: { account: form.user } }
timeouts:
