# A Rails site on Puma, with only Weir in front. It has automatic certificates, Action Cable and large uploads.
# Use your own host names, and the path of your application's `public` folder. Remove `acme.directory` after a successful test.
listen:
  - { address: 0.0.0.0:443, tls: acme }
  - { address: 0.0.0.0:80, redirect_to_https: true }
acme:
  hosts: [example.com, www.example.com]
  agree_to_terms: true
  directory: staging
admin: { listen: 127.0.0.1:9090 }
state_dir: state

upstreams:
  puma: { servers: http://127.0.0.1:3000, health_check: { path: /up } }

# Weir buffers uploads, so that a slow client does not occupy one of Puma's threads.
max_body: 10MiB
buffer_body: true
compress: true
response_headers:
  set: { Strict-Transport-Security: max-age=31536000 }
  remove: [X-Runtime]
response:
  pages: { 5xx: down.html }

limits:
  everyone: { key: global, rate: 1000/s, fair: ip }
  pages: { key: ip, rate: 10/s, burst: 50, routes: [site, sign-in] }
  sockets: { key: ip, concurrency: 20, routes: cable }
  uploads: { key: ip, rate: 60/h, routes: uploads }

routes:
  - { host: www.example.com, redirect: "https://example.com{{uri}}" }
  - { name: scanners, path_regex: ['\.php$', '^/\.(env|git)'], deny: 404 }
  - { name: cable, path: /cable, timeouts: { idle: 1h } }
  - name: uploads
    path: /rails/active_storage/*
    methods: [POST, PUT]
    max_body: 1GiB
    timeouts: { response: 5min }
  - name: assets
    path: /assets/*
    files: public
    response_headers:
      # Cache an asset only if it was found. During a deploy, an asset may be missing for a moment.
      - { status: [2xx, 304], set: { Cache-Control: "public, max-age=31536000, immutable" } }
  # The login from `rails generate authentication`. It also redirects after a wrong password, so only the cookie shows success.
  - name: sign-in
    path: /session
    methods: POST
    login: { account: form.email_address, success: { cookie: session_id }, missing: ip }
  - { name: site, files: public, upstream: puma }
