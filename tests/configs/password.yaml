listen: 127.0.0.1:8080
upstreams: { app: "http://127.0.0.1:3000" }
routes:
  - path: /login
    methods: POST
    login:
      account: json.email
      password: json.email
      success: { status: 200 }
