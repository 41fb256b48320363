# Baton on one machine's CPU. docs/deployment.md has the variables and the profiles.
#   echo "BATON_KV_SECRET=$(openssl rand -hex 32)" >> .env
#   echo "BATON_ADMIN_KEY=$(openssl rand -hex 32)" >> .env
#   docker compose up --wait
name: baton

x-service: &service
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  # By default logs grow without end. Podman has no `local` driver.
  logging: {driver: json-file, options: {max-size: 20m, max-file: "5"}}

x-baton: &baton
  <<: *service
  init: true
  # Durations add up: the drain, and a minute to exit in.
  stop_grace_period: 1m${BATON_DRAIN_SECS:-60}s

x-health: &health
  # Not every base image has curl, and urllib would follow HTTP_PROXY.
  test:
    - CMD
    - python3
    - -c
    - |
      import http.client, sys
      server = http.client.HTTPConnection("127.0.0.1", 8000)
      server.request("GET", "/health")
      sys.exit(server.getresponse().status != 200)
  interval: 10s
  timeout: 10s
  retries: 3

x-engine-image: &engine-image
  image: ${BATON_ENGINE_IMAGE:-baton-engine:0.1.0}
  pull_policy: never  # `prefill` builds or pulls it; two builds of one tag would race

x-engine: &engine
  <<: *baton
  shm_size: 8gb  # a limit. vLLM's queues between processes do not fit in Docker's 64 MB
  volumes:
    - ${BATON_MODELS_DIR:-models}:/models
    - compiled:/compiled
  healthcheck:
    <<: *health
    start_period: 30m  # the weights may have to be downloaded

x-engine-environment: &engine-environment
  BATON_KV_SECRET: ${BATON_KV_SECRET:?give the engines a secret to share, such as one from openssl rand -hex 32}
  BATON_MODEL: ${BATON_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
  BATON_DRAIN_SECS: ${BATON_DRAIN_SECS:-60}
  HF_HOME: /models/huggingface
  HF_TOKEN: ${HF_TOKEN:-}
  VLLM_CACHE_ROOT: /compiled
  VLLM_NO_USAGE_STATS: "1"
  OMP_NUM_THREADS: ${BATON_CPU_THREADS:-1}  # unset, every engine spins on every core

services:
  proxy:
    <<: *baton
    image: ${BATON_PROXY_IMAGE:-baton-proxy:0.1.0}
    build: {context: ../.., dockerfile: deploy/docker/proxy.Dockerfile}
    # Each name stands for all the containers that have it, so --scale needs no more.
    command: >-
      serve --host 0.0.0.0 --port 8000 --prefill http://prefill:8000 --decode http://decode:8000
      ${BATON_PROXY_FLAGS:-}
    environment:
      BATON_CONFIG: ${BATON_CONFIG_DIR:+/etc/baton/baton.yaml}
      BATON_API_KEY: ${BATON_API_KEY:-}
      BATON_ADMIN_KEY: ${BATON_ADMIN_KEY:-}
      BATON_PEER: ${BATON_PEER-http://proxy:8000}  # replicas prove that key to each other
      BATON_PUBLIC_METRICS: ${BATON_PUBLIC_METRICS:-}
      BATON_DRAIN_SECS: ${BATON_DRAIN_SECS:-60}
      BATON_OTLP_TRACES_ENDPOINT: ${BATON_OTLP_TRACES_ENDPOINT:-}
    # The folder, since an editor replaces the file, and its key files lie beside it.
    volumes: ["${BATON_CONFIG_DIR:-config}:/etc/baton:ro"]
    # On loopback until told otherwise: no key is needed yet, and Docker bypasses the firewall.
    # For --scale proxy=2, give a range such as 127.0.0.1:8000-8001. Each replica takes one port.
    ports: ["${BATON_PUBLISH:-127.0.0.1:8000}:8000"]
    depends_on: [prefill, decode]  # so that it drains before they stop
    read_only: true
    cap_drop: [ALL]
    healthcheck:
      <<: *health
      start_period: 1m

  prefill:
    <<: *engine
    image: ${BATON_ENGINE_IMAGE:-baton-engine:0.1.0}
    build: {context: ../.., dockerfile: deploy/docker/engine.Dockerfile}
    command: >-
      engine --role prefill --kv-port 5600 -- --host 0.0.0.0 --port 8000
      ${BATON_VLLM_FLAGS:-} ${BATON_PREFILL_FLAGS:-}
    environment:
      <<: *engine-environment
      BATON_OFFLOAD_SERVER: ${BATON_OFFLOAD_SERVER:-}
    networks: [default, offload]
    depends_on:
      lmcache: {condition: service_healthy, required: false}

  decode:
    <<: [*engine, *engine-image]
    command: >-
      engine --role decode --kv-port 5600 -- --host 0.0.0.0 --port 8000
      ${BATON_VLLM_FLAGS:-} ${BATON_DECODE_FLAGS:-}
    environment: *engine-environment

  lmcache:
    <<: [*baton, *engine-image]
    profiles: [lmcache]
    # A profile cannot change another service. Without the variable, this would run and never be used.
    entrypoint:
      - sh
      - -c
      - ': "$${USED_AS:?no engine would use LMCache; set BATON_OFFLOAD_SERVER=lmcache:5555}"; exec baton "$$@"'
      - lmcache
    command: offload-server --host 0.0.0.0 --port 5555 --offload-dir /offloaded
    environment:
      USED_AS: ${BATON_OFFLOAD_SERVER:-}
      BATON_OFFLOAD_GB: ${BATON_OFFLOAD_GB:-4}
      BATON_OFFLOAD_DISK_GB: ${BATON_OFFLOAD_DISK_GB:-20}
    volumes: ["offloaded:/offloaded"]
    networks: [offload]
    healthcheck:
      <<: *health
      test: [CMD, python3, -c, 'import socket; socket.create_connection(("127.0.0.1", 5555))']
      start_period: 5m

  prometheus:
    <<: *service
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    entrypoint:
      - sh
      - -c
      - |
        case "$${ADMIN_KEY:+1}$$IS_PUBLIC" in
          [1TtYy]*) exec prometheus "$$@" ;;
        esac
        echo "Prometheus could not read the proxy's metrics; set BATON_ADMIN_KEY" >&2
        exit 1
      - prometheus
    environment:
      # Compose replaces a container when a variable changes, but not when an inline config does.
      ADMIN_KEY: ${BATON_ADMIN_KEY:-}
      IS_PUBLIC: ${BATON_PUBLIC_METRICS:-}
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    configs:
      - {source: admin-key, target: /etc/prometheus/admin-key}
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../grafana/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    networks: [default, monitoring]
    cap_drop: [ALL]

  grafana:
    <<: *service
    profiles: [monitoring]
    image: grafana/grafana:12.1.1
    environment:
      # Read-only and with no accounts, so there is no default password to forget.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/baton.json
    ports: ["127.0.0.1:${BATON_GRAFANA_PORT:-3000}:3000"]
    volumes:
      - ./grafana/datasources.yaml:/etc/grafana/provisioning/datasources/baton.yaml:ro
      - ./grafana/dashboards.yaml:/etc/grafana/provisioning/dashboards/baton.yaml:ro
      - ../grafana/dashboard.json:/etc/grafana/dashboards/baton.json:ro
    networks: [monitoring]
    cap_drop: [ALL]

configs:
  admin-key:
    content: ${BATON_ADMIN_KEY:-none}  # Compose refuses an empty one

networks:
  # LMCache's server has no authentication, so only prefill engines may reach it. Being internal,
  # this is never their default route, whose address their tickets name.
  offload: {internal: true}
  monitoring: {}

volumes:
  config: {}
  models: {}
  compiled: {}
  offloaded: {}
  prometheus: {}
