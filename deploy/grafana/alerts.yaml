# Prometheus alert rules. Scraped series need a `role` label: proxy, prefill, decode or both.
groups:
  - name: baton
    rules:
      - alert: BatonProxyDown
        expr: up{role="proxy"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Prometheus cannot read the proxy at {{ $labels.instance }}."
          description: Off loopback or beside client keys, /metrics needs --public-metrics or the admin key.

      - alert: BatonPoolEmpty
        expr: min by (namespace, model, role) (baton_pool_engines) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No engine of the pool `{{ $labels.role }}`{{ with $labels.model }} of {{ . }}{{ end }} is ready."
          description: The proxy's status page and /workers give each engine's problem.

      - alert: BatonEngineOut
        expr: min by (namespace, model, role, url) (baton_engine_healthy) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The {{ $labels.role }} engine {{ $labels.url }}{{ with $labels.model }} of {{ . }}{{ end }} gets no requests."
          description: The proxy's status page and /workers give the cause.

      - alert: BatonServerErrors
        expr: >-
          sum by (namespace) (rate(baton_requests_total{outcome="server_error"}[5m]))
          / sum by (namespace) (rate(baton_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests end in a server error."
          description: The access log names the engine and the problem of each leg.

      - alert: BatonStreamsLost
        expr: sum by (namespace) (increase(baton_stream_resumes_total{how="failed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Streams lost their engine and could not be resumed.
          description: docs/troubleshooting.md says which streams cannot be.

      - alert: BatonRefusingRequests
        expr: >-
          sum by (namespace)
          (rate(baton_queue_refusals_total{reason!~"max_running|.*_per_minute"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused with status 429.
          description: Add engines to the pool that baton_pool_waiting_requests shows.

      - alert: BatonPoolIsBottleneck
        expr: >-
          max by (namespace, model, role)
          (avg_over_time(baton_pool_waiting_requests[5m]) / (baton_pool_engines > 0)) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "More than one request waits for each {{ $labels.role }} engine{{ with $labels.model }} of {{ . }}{{ end }}."
          description: Add engines to that pool. `baton plan` finds the best split for the access log.

      - alert: BatonMissingTargets
        # Not for fixed pools that were given no targets.
        expr: >-
          sum by (namespace) (rate(baton_streams_within_target_total{target="both"}[10m]))
          / sum by (namespace) (rate(baton_streams_total[10m])) < 0.9
          and on (namespace) baton_targets_apply == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Only {{ $value | humanizePercentage }} of streams meet both latency targets."
          description: The status page says whether more engines would help, and how many.

      - alert: BatonNotSplitting
        expr: >-
          sum by (namespace, reason) (rate(
          baton_unsplit_requests_total{reason=~"no_ticket|no_matching_engine|kv_load_failed"}[5m]
          )) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Prompts run on decode engines, and stall their streams: {{ $labels.reason }}."
          description: "`baton check` names the cause and the fix."

      - alert: BatonTransfersFailing
        expr: >-
          sum by (namespace, reason) (rate(
          vllm:baton_recomputes_total{reason!~"needs_logits|unhashed_media"}[5m]
          )) / on (namespace) group_left
          sum by (namespace) (rate(baton_phase_seconds_count{phase="prefill_leg"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of tickets bring no KV: {{ $labels.reason }}."
          description: Answers are right, but decode reads those prompts again. Run `baton check`.

      - alert: BatonDamagedKV
        expr: >-
          sum by (namespace, instance)
          (increase(vllm:baton_recomputes_total{reason="checksum"}[1h])) > 0
        labels: {severity: warning}
        annotations:
          summary: "KV reached {{ $labels.instance }} damaged or changed, and was not used."
          description: Look for faulty memory or network hardware on the way to that engine.

      - alert: BatonLeasesExpiring
        expr: sum by (namespace, instance) (rate(vllm:baton_expired_leases_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Blocks on {{ $labels.instance }} are held until their leases expire."
          description: Its control port must be open to the decode engines and the proxies.

      - alert: BatonProxyBusy
        expr: rate(process_cpu_seconds_total{role="proxy"}[5m]) > 0.6
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The proxy at {{ $labels.instance }} uses {{ $value | humanizePercentage }} of a core."
          description: A proxy can use only one. Add a replica.

      - alert: BatonSeveralDeciders
        expr: sum by (namespace) (baton_decides) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas of the proxy decide, each with its own queue and team limits."
          description: Replicas need --peer, the same admin key, and a way to each other's admin port.
