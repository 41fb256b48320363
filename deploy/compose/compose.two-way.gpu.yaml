# Gives each two-way engine an NVIDIA GPU of its own. It has not run.
#   docker compose -f compose.yaml -f compose.two-way.yaml -f compose.two-way.gpu.yaml up --wait
#
# Copies of a service would share a GPU, so to add an engine, add a service like engine-2.

x-image: &image ${BATON_ENGINE_IMAGE:-baton-engine:0.1.0-gpu}

x-gpu: &gpu {driver: nvidia, capabilities: [gpu]}

services:
  engine:
    image: *image
    build:
      args:
        BASE_IMAGE: ${BATON_BASE_IMAGE:-vllm/vllm-openai:v0.30.0}
    scale: 1
    container_name: ${COMPOSE_PROJECT_NAME}-engine
    deploy:
      resources:
        reservations:
          devices: [{<<: *gpu, device_ids: ["${BATON_ENGINE_GPU:-0}"]}]
    environment:
      OMP_NUM_THREADS: !reset null

  engine-2:
    extends: {file: compose.two-way.yaml, service: engine}
    image: *image
    build: !reset null
    pull_policy: never
    scale: 1
    container_name: ${COMPOSE_PROJECT_NAME}-engine-2
    deploy:
      resources:
        reservations:
          devices: [{<<: *gpu, device_ids: ["${BATON_ENGINE_2_GPU:-1}"]}]
    environment:
      OMP_NUM_THREADS: !reset null
    networks:
      default: {aliases: [engine]}  # which is what the proxy finds

  lmcache:
    image: *image
