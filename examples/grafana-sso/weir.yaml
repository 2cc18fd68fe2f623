# Grafana behind single sign-on. Run oauth2-proxy on port 4180 with `--reverse-proxy` and your provider's settings.
# In grafana.ini, under [auth.proxy], set `enabled = true` and `whitelist = 127.0.0.1`.
# Use your own host name. Remove `acme.directory` after a successful test.
listen:
  - { address: 0.0.0.0:443, tls: acme }
  - { address: 0.0.0.0:80, redirect_to_https: true }
acme:
  hosts: example.com
  agree_to_terms: true
  directory: staging
admin: { listen: 127.0.0.1:9090 }
state_dir: state

auth:
  sso: { forward: http://127.0.0.1:4180, preset: oauth2-proxy }

upstreams:
  grafana:
    servers: http://127.0.0.1:3000
    # Grafana believes this header. It is set here, so that no route can pass on a client's own.
    request_headers: { set: { X-WEBAUTH-USER: "{{user}}" } }

compress: true

limits:
  per-ip: { key: ip, rate: 100/s, burst: 500 }
  queries: { key: user, concurrency: 20, wait: 30s, routes: queries }

routes:
  - { name: queries, path: /api/ds/query, auth: sso }
  - { name: grafana, auth: sso }
