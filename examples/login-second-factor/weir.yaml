# A password, and then a code. POST /login answers {"ok": true, "mfa_token": "…"},
# and POST /login/code takes {"mfa_token": "…", "code": "…"}.
listen: 127.0.0.1:8080
admin: { listen: 127.0.0.1:9090 }
state_dir: state
upstreams:
  app: http://127.0.0.1:3000

limits:
  per-ip: { key: ip, rate: 20/s, burst: 60 }

routes:
  - name: password
    path: /login
    methods: POST
    login:
      account: json.email
      password: json.password
      fold: email
      success: { json.ok: true }
      ticket: json.mfa_token
  # Whoever has the password can fetch any number of tickets. They all lead to one account.
  - name: code
    path: /login/code
    methods: POST
    login:
      after: password
      account: json.mfa_token
      success: { json.ok: true }
      per_account: 10/d
  - { name: rest, path: /* }
