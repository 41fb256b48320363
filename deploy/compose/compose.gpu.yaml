# Gives each engine an NVIDIA GPU of its own, through the NVIDIA Container Toolkit. It has not run.
#   docker compose -f compose.yaml -f compose.gpu.yaml up --wait
#
# Copies of a service would share a GPU, so to add an engine, add a service.

x-image: &image ${BATON_ENGINE_IMAGE:-baton-engine:0.1.0-gpu}

x-gpu: &gpu {driver: nvidia, capabilities: [gpu]}

services:
  prefill:
    image: *image
    build:
      args:
        BASE_IMAGE: ${BATON_BASE_IMAGE:-vllm/vllm-openai:v0.30.0}
    container_name: ${COMPOSE_PROJECT_NAME}-prefill
    deploy:
      resources:
        reservations:
          devices: [{<<: *gpu, device_ids: ["${BATON_PREFILL_GPU:-0}"]}]
    environment:
      OMP_NUM_THREADS: !reset null

  decode:
    image: *image
    container_name: ${COMPOSE_PROJECT_NAME}-decode
    deploy:
      resources:
        reservations:
          devices: [{<<: *gpu, device_ids: ["${BATON_DECODE_GPU:-1}"]}]
    environment:
      OMP_NUM_THREADS: !reset null

  lmcache:
    image: *image
