# Mastodon, with its streaming server. `public` stands for /home/mastodon/live/public.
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
  web: http://127.0.0.1:3000
  streaming: { servers: http://127.0.0.1:4000, balance: least_busy, timeouts: { idle: 1h } }

max_body: 99MiB
compress: true
request_headers: { remove: Proxy }
response_headers: { set: { Strict-Transport-Security: max-age=63072000 } }

routes:
  - { name: streaming, path: /api/v1/streaming/*, upstream: streaming }
  # Users upload these files, so a browser must not run them.
  - name: uploads
    path: /system/*
    files: public
    response_headers:
      set:
        Cache-Control: "public, max-age=2419200, immutable"
        X-Content-Type-Options: nosniff
        Content-Security-Policy: "default-src 'none'; form-action 'none'"
  - name: assets
    path: [/assets/*, /packs/*, /emoji/*, /sounds/*]
    files: public
    response_headers: { set: { Cache-Control: "public, max-age=2419200, must-revalidate" } }
  - { name: web, files: public, upstream: web }
