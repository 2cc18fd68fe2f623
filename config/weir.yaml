# yaml-language-server: $schema=weir.schema.json
#
# A starting point. Weir reloads this file when it is saved, and `weir check` says what it will do.

# Loopback only, until you choose otherwise: 0.0.0.0:80 takes connections from everywhere.
listen: 127.0.0.1:8080

# The status page, metrics, and commands such as `weir why`. Any other address needs a `token`.
admin: { listen: 127.0.0.1:9090 }

upstreams:
  app: http://127.0.0.1:3000

# Behind a load balancer or CDN, name it here. Otherwise all its clients count as one.
# client_ip:
#   trusted_proxies: [10.0.0.0/8]

# Counts and lockouts then survive a restart.
# state_dir: /var/lib/weir

limits:
  # Roomy enough for a browser that loads a heavy page. To learn whom a tighter number would hit, add
  # `mode: shadow`, or run `weir replay` on an old access log.
  per-ip: { key: ip, rate: 50/s, burst: 200 }

# Without `routes`, everything goes to the one upstream. With them, the first that matches wins.
# routes:
#   - { name: health, path: /healthz, exempt: true }
#   - name: login
#     path: /login
#     methods: POST
#     login:
#       account: [json.email, form.email]
#       success: { status: 200 }
#   - { name: rest, path: /* }
