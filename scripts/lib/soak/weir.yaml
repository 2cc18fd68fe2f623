# One instance of the soak. `Fleet.config` fills in the names that follow a dollar sign.
listen:
  - 127.0.0.1:$port
  - { address: '127.0.0.1:$tls_port', tls: [acme, { cert: '$cert', key: '$key' }] }
  - { address: '127.0.0.1:$redirecting_port', redirect_to_https: true }
  - { address: '127.0.0.1:$decide_port', decide: caddy }
  - { address: '127.0.0.1:$decision_api_port', decide: api }
acme:
  hosts: [$host]
  agree_to_terms: true
  directory: '$directory'
  ca: '$ca'
  eab: { key_id: soak, hmac_key: '$external_account_key' }
admin: { listen: '127.0.0.1:$admin' }
secret: only-for-the-soak
threads: 2
state_dir: state-$port
log: { access: all, file: access-$port.log }
timeouts: { header: 2s, body: 2s }
client_ip: { trusted_proxies: 127.0.0.1 }
redis: { url: 'redis://127.0.0.1:$redis', timeout: 250ms }
usage: true
events: { webhook: 'http://127.0.0.1:$application/hook', secret: '$hook_secret' }
compress: true
max_connections: 200
max_connections_per_ip: 50
# The 256 streams of a flood take 4 MiB while they wait. An encoder must fit beside them, in three quarters of this.
max_buffered: 12MiB
max_spilled: 16MiB
request_headers: { set: { X-Real-IP: '{{ip}}' }, remove: [X-Debug] }
response_headers: { set: { X-Edition: '$edition' }, remove: [Server] }
response: { headers: [ietf, openai], pages: { 4xx: page.html, 5xx: page.html } }
api_keys:
  forward: false
  verify: { url: 'http://127.0.0.1:$application/key', cache: 5s }
  keys:
    acme: { sha256: '$listed_key', billing_day: 9 }
    free: { sha256: '$free_key', plan: free }
    expired: { sha256: '$expired_key', expires: 2020-01-01 }
jwt: { secret: $jwt_secret }
auth: { staff: { basic: staff.htpasswd } }
upstreams:
  app:
    servers: $backends
    health_check: { path: /, every: 1s, timeout: 500ms, host: $host }
    balance: least_busy
    max_in_flight: { auto: { min: 50, max: 100 } }
    wait: 1s
  application:
    servers: http://127.0.0.1:$application
    request_headers: { add: { X-Route: '{{route}}' } }
  model: { servers: 'http://127.0.0.1:$model', max_in_flight: auto }
  streams:
    servers: http://127.0.0.1:$application
    max_in_flight: { auto: { min: $stream_slots, max: $stream_slots } }
    wait: 15s
  narrow: { servers: [{ url: 'http://127.0.0.1:$application', weight: 2 }], balance: { hash: ip }, max_in_flight: 50, fair: ip }
  # These two never pass their checks.
  tried: { servers: 'http://127.0.0.1:$application', health_check: { path: /git, every: 1s } }
  given-up: { servers: 'http://127.0.0.1:$application', health_check: { path: /git, every: 1s, fail_open: false } }
limits:
  jobs: { key: global, rate: 1000/s, routes: none }
  job-slots: { key: global, concurrency: $slots, routes: none }
  shares: { key: global, rate: 200/s, store: local, fair: ip, routes: rest }
  queue: { key: global, rate: 200/s, wait: 1s, fair: ip, routes: queue }
  tpm: { key: api_key, rate: 1000000000/min, unit: tokens, plans: { free: 4000/min } }
  tokens: { key: tenant, rate: 1000000000/month, unit: tokens, calendar: Europe/Paris }
  spend: { key: tenant, rate: 1000000000/month, unit: cost, routes: [chat, costed] }
  per-user: { key: user, rate: 1000/s }
  pairs: { key: [ip, route], rate: 1000/min, store: local, max_keys: 400, routes: old }
  everyone: { key: global, rate: 20000/s, store: leased }
  per-ip: { key: ip, rate: $per_ip/min, store: local, max_keys: 400, routes: rest }
  misses: { key: network, rate: 500/s, count_if: { status: 404 }, algorithm: sliding_window, routes: rest }
  local: { key: global, rate: $rate/s, burst: $burst, store: local, routes: local }
  shared: { key: global, rate: $rate/s, burst: $burst, on_store_error: closed, routes: shared }
  slots: { key: global, concurrency: $slots, wait: 1s, routes: [slots, tunnel] }
  stream-slots: { key: global, concurrency: $slots, routes: stream }
  local-slots:
    key: global
    concurrency: $slots
    wait: 1s
    store: local
    fair: { by: tenant, weights: { pro: 3 } }
    routes: [slots, tunnel]
routes:
  - { name: decided, path: /decided, upstream: application }
  - { name: local, path: /local, upstream: app }
  - { name: shared, path: /shared, upstream: app }
  - { name: queue, path: /queue, upstream: app }
  - { name: slots, path: /big, upstream: app, timeouts: { response: 10s, idle: 10s } }
  - { name: old, path: '/old/{page}', rewrite: '/new/{{param.page}}', upstream: application }
  - { name: moved, path_regex: '^/moved-(?<id>[0-9]+)', redirect: '/items/{{param.id}}' }
  - { name: probes, path_regex: '\.php', deny: 404 }
  - { name: robots, path: /robots.txt, respond: { body: 'Hello, {{ip}}' } }
  - { name: file, path: /file, respond: { file: page.html } }
  - { name: site, path: /site/*, strip_prefix: true, files: site }
  - { name: spa, path: /spa/*, strip_prefix: true, files: { root: site, fallback: /index.html } }
  - { name: assets, path: /assets/*, strip_prefix: true, files: site, upstream: application }
  - { name: handbook, path: /handbook/*, strip_prefix: true, auth: staff, files: handbook }
  - { name: staff, path: /staff, auth: staff, request_headers: { set: { X-Route: '{{user}}' } }, upstream: application }
  - { name: guarded-site, path: /guarded/site/*, challenge: always, strip_prefix: true, files: guarded }
  - name: guarded-staff
    path: /guarded/staff
    challenge: always
    auth: staff
    request_headers: { set: { X-Route: '{{user}}' } }
    upstream: application
  - { name: guarded-chat, path: /guarded/chat, challenge: always, llm: true, upstream: model }
  - { name: guarded-decided, path: /guarded/decided, challenge: always, upstream: application }
  - { name: stream, path: /stream, upstream: streams }
  - { name: beside-streams, path: /beside-streams, upstream: streams }
  - { name: slow, path: /slow, upstream: narrow }
  - { name: tried, path: /tried, upstream: tried }
  - { name: given-up, path: /given-up, upstream: given-up }
  - { name: download, path: /download, upstream: application }
  - { name: bucket, path: /bucket/*, strip_prefix: true, dot_dot: allow, upstream: app }
  - { name: upload, path: /upload, buffer_body: true, max_body: 1MiB, upstream: app }
  - { name: note, path: /note, max_body: 1KiB, upstream: app }
  - { name: tunnel, path: /tunnel, upgrades: [tcp], upstream: application }
  - { name: mine, path: /usage, respond: usage }
  - { name: costed, path: /costed, cost: { estimate: 10, from: json.cost }, require_auth: true, upstream: application }
  - { name: chat, path: /chat, llm: { prices: { '*': { input: 1, output: 2 } } }, require_auth: true, upstream: model }
  - { name: models, path: /v1/*, llm: true, require_auth: true, upstream: application }
  - { name: ollama, path: /api/*, llm: true, require_auth: true, upstream: application }
  - name: graphql
    path: /graphql
    upstream: app
    login:
      account: graphql.login.user
      success: { json.data.login.token: '*' }
      per_account: $guesses/h
      on_store_error: closed
  - name: welcome
    path: /welcome
    methods: POST
    upstream: application
    login: { account: form.user, password: form.password, success: { body: '*Welcome*' } }
  - name: login
    path: /login
    methods: POST
    upstream: app
    login:
      account: form.user
      fold: email
      success: { status: 200 }
      ignore: { status: 5xx }
      per_account: $guesses/h
      on_store_error: closed
  - name: password
    path: /password
    methods: POST
    upstream: application
    login: { account: json.phone, fold: { phone: GB }, success: { json.ok: true }, ticket: json.ticket }
  - name: code
    path: /code
    methods: POST
    upstream: application
    login:
      after: password
      account: json.ticket
      success: { json.ok: true }
      per_account: $guesses/h
      on_store_error: closed
  - name: password-cookie
    path: /password/cookie
    methods: POST
    upstream: application
    login: { account: form.user, success: { json.ok: true }, ticket: cookie.ticket }
  - name: code-cookie
    path: /code/cookie
    methods: POST
    upstream: application
    login:
      after: password-cookie
      account: cookie.ticket
      success: { json.ok: true }
      per_account: $guesses/h
      on_store_error: closed
  - name: password-header
    path: /password/header
    methods: POST
    upstream: application
    login: { account: form.user, success: { json.ok: true }, ticket: header.x-ticket }
  - name: code-header
    path: /code/header
    methods: POST
    upstream: application
    login:
      after: password-header
      account: header.x-ticket
      success: { json.ok: true }
      per_account: $guesses/h
      on_store_error: closed
  - name: pin
    path: /pin
    methods: POST
    upstream: application
    login: { account: none, success: { status: 200 }, per_account: $guesses/h, on_store_error: closed }
  - name: git
    path: /git
    upstream: application
    # It counts in memory while Redis is down. With hourly budgets, those counts would pile up for a whole run.
    login:
      account: basic_auth
      success: { status: 2xx }
      per_account_ip: 5/min
      per_account: 20/min
      per_ip: 100/min
      per_network: 1000/min
  - { name: rest, upstream: app }
