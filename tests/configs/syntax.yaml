listen: 127.0.0.1:8080
upstreams:
  app: http://127.0.0.1:3000
routes:
  - { name: export, path: /reports/{id}/export }
