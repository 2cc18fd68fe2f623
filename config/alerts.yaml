# Prometheus alert rules. docs/operations.md says what to do about them.
groups:
  - name: weir
    rules:
      - alert: WeirConfigInvalid
        expr: weir_config_valid == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves an old config, and would not start with the file as it is"
      - alert: WeirRedisDown
        expr: weir_store_fallback == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot use Redis, so limits follow on_store_error"
      - alert: WeirUpstreamDown
        expr: max by (instance, upstream) (weir_upstream_healthy) == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has no working server for {{ $labels.upstream }}"
      - alert: WeirRefusingMany
        expr: sum(rate(weir_requests_total{outcome="refused"}[5m])) / sum(rate(weir_requests_total[5m])) > 0.2
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Over a fifth of requests get 429
      - alert: WeirShedding
        expr: sum by (instance) (rate(weir_requests_total{outcome=~"shed|unavailable"}[5m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is answering 503"
      - alert: WeirLoginFailures
        expr: sum by (route) (rate(weir_logins_total{result="failure"}[10m])) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "More than one login a second fails on {{ $labels.route }}"
      - alert: WeirTableFull
        expr: rate(weir_limit_evictions_total[5m]) + rate(weir_limit_overflows_total[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.limit }} is at max_keys on {{ $labels.instance }}, and forgets or merges clients"
      - alert: WeirDiskFailing
        expr: increase(weir_state_save_errors_total[10m]) + increase(weir_access_log_dropped_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot write its state file or its access log"
      - alert: WeirAtCap
        expr: rate(weir_cap_reached_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is at its cap on {{ $labels.cap }}, and turns its heaviest clients away"
      - alert: WeirCertificateExpiring
        expr: weir_certificate_expiry_seconds < 7 * 86400
        for: 1h
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has under a week left on its certificate for {{ $labels.host }}, or has none"
      - alert: WeirUsageUnstored
        expr: weir_usage_unstored == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} keeps usage in memory alone, and would lose it in a restart"
      - alert: WeirKeyServiceDown
        expr: weir_verify_failing == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot verify API keys, so new ones get 503"
      - alert: WeirFlood
        expr: weir_flood == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} is refusing a flood. `weir top` shows who sends it"
      - alert: WeirRefusingRegulars
        expr: >
          sum(rate(weir_class_requests_total{class=~"known|returning",result="refused"}[5m]))
          / sum(rate(weir_class_requests_total{class=~"known|returning"}[5m])) > 0.05
          and on () max(weir_flood) == 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: In a flood, over a twentieth of the requests of known and returning visitors are refused
      - alert: WeirWebhookFailing
        expr: min_over_time(weir_webhook_pending_events[15m]) > 0 or increase(weir_webhook_dropped_total[15m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has events that its webhook does not accept. `weir status` shows why"
