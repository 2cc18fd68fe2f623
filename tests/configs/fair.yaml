listen: 127.0.0.1:8080
max_buffered: 10 bits
upstreams:
  app: { servers: http://127.0.0.1:3000, fair: ip }
  other: { servers: http://127.0.0.1:3001, max_in_flight: 8, fair: user }
routes: [{ upstream: app }]
limits:
  window: { key: global, rate: 10/s, algorithm: fixed_window, fair: ip }
  flag: { key: global, rate: 10/s, fair: true }
  same: { key: ip, rate: 10/s, fair: ip }
  small: { key: global, rate: 10/s, burst: 1, fair: ip }
  locked: { key: network, rate: 10/s, fair: ip, lockout: 1min }
  weighed: { key: global, rate: 10/s, fair: { by: ip, weights: { pro: 0 } } }
