# Gives each two-way engine BATON_NPUS NPUs of its own:
#   docker compose -f compose.yaml -f compose.two-way.yaml -f compose.two-way.rbln.yaml up --wait
#
# Copies of a service would share an NPU, so to add an engine, add a service like engine-2.

x-image: &image ${BATON_ENGINE_IMAGE:-baton-engine:0.1.0-rbln}

x-npu-engine: &npu-engine
  image: *image
  scale: 1
  healthcheck:
    start_period: 2h40m  # as long as vLLM itself is given to compile the model

services:
  engine:
    <<: *npu-engine
    extends: {file: npus.yaml, service: "engine-on-${BATON_NPUS:-1}-npus"}
    build:
      args:
        BASE_IMAGE: ${BATON_BASE_IMAGE:-ghcr.io/rbln-sw/rbln-serve:0.11.3a1}
    container_name: ${COMPOSE_PROJECT_NAME}-engine
    environment:
      OMP_NUM_THREADS: !reset null
      BATON_NPUS: ${BATON_NPUS:-}

  engine-2:
    <<: *npu-engine
    extends: {file: npus.yaml, service: "engine-2-on-${BATON_NPUS:-1}-npus"}
    build: !reset null
    pull_policy: never
    container_name: ${COMPOSE_PROJECT_NAME}-engine-2
    environment:
      OMP_NUM_THREADS: !reset null
      BATON_NPUS: ${BATON_NPUS:-}
    networks:
      default: {aliases: [engine]}  # which is what the proxy finds

  lmcache:
    image: *image
