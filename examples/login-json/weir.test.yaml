# Tests of this example's policy. Run them with `weir test -c examples/login-json/weir.yaml`.
- name: one address gets five guesses at an account, however it spells the name
  steps:
    - request: POST /api/login
      body: { email: pat@example.com, password: "guess-{{n}}" }
      repeat: 5
      response: 401
      expect: allowed
    - request: POST /api/login
      body: { email: PAT@example.com, password: another }
      expect: { refused: login.per_account_ip }
    - { request: GET /, expect: allowed }

- name: correct passwords are not counted
  steps:
    - { request: POST /api/login, body: { email: pat@example.com, password: right }, repeat: 50, every: 1s, expect: allowed }

- name: the owner still gets in while many addresses guess
  steps:
    - { request: POST /api/login, ip: 198.51.100.7, body: { email: pat@example.com, password: right }, expect: allowed }
    - request: POST /api/login
      ip: "10.0.{{n}}.1"
      body: { email: pat@example.com, password: "guess-{{n}}" }
      repeat: 100
      response: 401
    - request: POST /api/login
      ip: 203.0.113.9
      body: { email: pat@example.com, password: another }
      expect: { refused: login.per_account }
    - { request: POST /api/login, ip: 198.51.100.7, body: { email: pat@example.com, password: right }, expect: allowed }
