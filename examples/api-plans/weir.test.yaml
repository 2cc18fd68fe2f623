# Tests of this example's policy. Run them with `weir test -c examples/api-plans/weir.yaml`.
- name: a key with no plan gets 60 requests a minute
  steps:
    - { request: GET /items, api_key: hobbyist, repeat: 60, expect: allowed }
    - { request: GET /items, api_key: hobbyist, expect: { refused: per-key, retry_after: 1s } }
    - { after: 1min, request: GET /items, api_key: hobbyist, repeat: 60, expect: allowed }

- name: the pro plan has a burst of 100, and then ten requests a second
  steps:
    # This key is not in keys.yaml. A test can make one up.
    - { request: GET /items, api_key: new-customer, plan: pro, repeat: 100, expect: allowed }
    - { request: GET /items, api_key: new-customer, plan: pro, expect: { refused: per-key } }
    - { after: 100ms, request: GET /items, api_key: new-customer, plan: pro, repeat: 500, every: 100ms, expect: allowed }

- name: a month's budget buys 100 exports, and comes back on the 1st
  start: 2027-03-31T12:00:00Z
  steps:
    - { request: POST /reports/7/export, api_key: hobbyist, repeat: 100, every: 1min, expect: allowed }
    - { request: GET /search, api_key: hobbyist, expect: { refused: budget } }
    - { request: GET /usage, api_key: hobbyist, expect: allowed }
    - { after: 12h, request: GET /search, api_key: hobbyist, expect: allowed }

- name: the keys of one tenant share two exports at once
  steps:
    - { request: POST /reports/1/export, api_key: acme-web, repeat: 2, response: { takes: 30s }, expect: allowed }
    - { request: POST /reports/2/export, api_key: acme-batch, expect: { refused: exports } }
    - { after: 30s, request: POST /reports/2/export, api_key: acme-batch, expect: allowed }

- name: a query costs what the backend reports
  steps:
    - { request: POST /query, api_key: hobbyist, response: { headers: { X-Cost: 9996 } }, expect: allowed }
    - { request: GET /search, api_key: hobbyist, expect: { refused: budget } }
    - { request: GET /items, api_key: hobbyist, expect: allowed }

- name: guessing keys is slowed down, and a customer at the same address is not
  steps:
    - { request: GET /items, headers: { X-API-Key: "guess-{{n}}" }, repeat: 30, expect: unauthenticated }
    - { request: GET /items, headers: { X-API-Key: another }, expect: { refused: strangers } }
    - { request: GET /items, api_key: hobbyist, expect: allowed }
