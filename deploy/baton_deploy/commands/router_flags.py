"""What to do about each flag of vllm-router's that `baton serve` lacks."""

_ADVICE = {
    "use --kv-event-source, or --kv-events to follow all engines": "pd-kv-events",
    "use --admin-port": "prometheus-port",
    "use --admin-host, with --admin-port": "prometheus-host",
    "leave it out: splitting and routing by model are always on": (
        "vllm-pd-disaggregation kv-connector enable-igw"
    ),
    "leave it out: Baton learns this from the engines": (
        "cache-threshold balance-abs-threshold balance-rel-threshold router-temperature "
        "eviction-interval-secs max-tree-size kv-event-block-size kv-event-model"
    ),
    "leave it out: Baton learns the engines' slots. A team in --config can have a max-running": (
        "max-concurrent-requests"
    ),
    "give a team a tokens-per-minute in --config": "rate-limit-tokens-per-second",
    "leave it out: retries and health follow fixed rules (docs/troubleshooting.md)": (
        "retry-max-retries retry-initial-backoff-ms retry-max-backoff-ms retry-backoff-multiplier "
        "retry-jitter-factor disable-retries cb-failure-threshold cb-success-threshold "
        "cb-timeout-duration-secs cb-window-duration-secs disable-circuit-breaker "
        "health-failure-threshold health-success-threshold health-check-timeout-secs "
        "health-check-endpoint"
    ),
    "leave it out: there is no time limit, but --stall-secs finds engines that hang": (
        "worker-startup-timeout-secs worker-startup-check-interval request-timeout-secs"
    ),
    "leave it out: the id is always X-Request-Id": "request-id-headers",
    "leave it out: logs go to standard output and error": "log-dir",
    "leave it out: Baton has no equivalent": (
        "kv-penalty-host kv-penalty-external kv-penalty-disk "
        "kv-event-replay-source kv-aware-session-affinity-ttl-secs vllm-discovery-address "
        "wasm-middleware wasm-middleware-sha256 wasm-middleware-route enable-program-scheduling "
        "program-scheduling-config-json mini-lb"
    ),
}
ADVICE = {f"--{name}": advice for advice, names in _ADVICE.items() for name in names.split()}
