# Gitea, with its own certificate and protection from scrapers. In app.ini, set ROOT_URL to https://example.com/.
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
  gitea: { servers: http://127.0.0.1:3000, max_in_flight: auto, fair: visitor }

max_body: 100MiB
compress: true

routes:
  - name: sign-in
    path: /user/login
    methods: POST
    login:
      account: form.user_name
      password: form.password
      success: { status: 303, cookie: i_like_gitea }
  # A push, a large file or a container image can have any size, and take long.
  - name: transfers
    path: ["/{owner}/{repo}/git-receive-pack", "/{owner}/{repo}/git-upload-pack", "/{owner}/{repo}/info/*", /api/packages/*, /v2/*]
    max_body: off
    timeouts: { response: 10min }
    login: { account: basic_auth, success: { status: 2xx }, ignore: { status: [304, 404, 5xx] } }
  # Gitea also accepts a Basic password on its API and on other pages.
  - name: site
    login: { account: basic_auth, success: { status: 2xx }, ignore: { status: [304, 404, 5xx] } }
