# A single-page app and its API on one origin. The app's built files are in `dist`.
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

upstreams:
  api: http://127.0.0.1:3000

max_body: 1MiB
compress: true
response_headers:
  set: { Strict-Transport-Security: max-age=31536000, X-Content-Type-Options: nosniff }

limits:
  everyone: { key: global, rate: 2000/s, fair: ip }
  api: { key: ip, rate: 20/s, burst: 60, routes: api }

routes:
  - { name: api, path: /api/*, strip_prefix: true }
  # These files have a hash in their names, so they never change. A missing one gets 404, and not the app's page.
  - name: assets
    path: /assets/*
    files: dist
    response_headers: { set: { Cache-Control: "public, max-age=31536000, immutable" } }
  # Every path that is no file is a page of the app.
  - name: pages
    files: { root: dist, fallback: /index.html }
    response_headers: { set: { Cache-Control: no-cache } }
