listen: 8080
upstreams: { app: "http://user:hunter2@127.0.0.1:3000" }
secert: hunter2
admin: { listen: 0.0.0.0:9090 }
redis: { url: "redis://:hunter2@127.0.0.1:port", prefix: "${WEIR_TEST_UNSET}" }
api_keys:
  file: missing.yaml
  keys:
    pasted: { sha256: hunter2 }
    a: { sha256: "ca978112ca1bbdcafac231b39a23dc4da786eff8147c4e72b9807785afee48bb", tenant: t }
    b: { sha256: "3e23e8160039594a33894f6564e1b1348bbd7a0088d42c4acb73eeaed59c009d", tenant: t, plan: pro }
    bare: hunter2
    named: { key: hunter2 }
    rotating:
      sha256:
        - "2e7d2c03a9507ae265ecf5b5356885a53393a2029d241394997265a1a25aefc6"
        - hunter2
jwt: { secret: abc,hunter2 }
limits:
  a: { key: ip, rate: 0/s, except: { header.X-Internal: hunter2 } }
