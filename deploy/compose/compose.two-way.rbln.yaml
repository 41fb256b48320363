# Gives each two-way engine an RBLN NPU of its own:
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
    build:
      args:
        BASE_IMAGE: ${BATON_BASE_IMAGE:-ghcr.io/rbln-sw/rbln-serve:0.11.3a1}
    container_name: ${COMPOSE_PROJECT_NAME}-engine
    devices: ["rebellions.ai/npu=${BATON_ENGINE_NPU:-0}"]
    environment:
      OMP_NUM_THREADS: !reset null

  engine-2:
    <<: *npu-engine
    extends: {file: compose.two-way.yaml, service: engine}
    build: !reset null
    pull_policy: never
    container_name: ${COMPOSE_PROJECT_NAME}-engine-2
    devices: ["rebellions.ai/npu=${BATON_ENGINE_2_NPU:-1}"]
    environment:
      OMP_NUM_THREADS: !reset null
    networks:
      default: {aliases: [engine]}  # which is what the proxy finds

  lmcache:
    image: *image
