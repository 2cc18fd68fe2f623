x-s: &t hunter2
listen: 127.0.0.1:8080
upstreams: { app: "http://127.0.0.1:3000" }
secret: *t
routes: [{ path: "/*.php" }, { path: /a/*/b }]
