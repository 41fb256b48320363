# Gives each engine an RBLN NPU of its own:
#   docker compose -f compose.yaml -f compose.rbln.yaml up --wait
#
# Copies of a service get the same devices, so --scale would put two engines on one NPU. Compose
# refuses to scale a service that has a container_name. To add an engine, add a service instead.

x-image: &image ${BATON_ENGINE_IMAGE:-baton-engine:0.1.0-rbln}

x-npu-engine: &npu-engine
  image: *image
  healthcheck:
    start_period: 2h40m  # as long as vLLM itself is given to compile the model

services:
  prefill:
    <<: *npu-engine
    build:
      args:
        BASE_IMAGE: ${BATON_BASE_IMAGE:-ghcr.io/rbln-sw/rbln-serve:0.11.3a1}
    container_name: ${COMPOSE_PROJECT_NAME}-prefill
    devices: ["rebellions.ai/npu=${BATON_PREFILL_NPU:-0}"]
    environment:
      OMP_NUM_THREADS: !reset null

  decode:
    <<: *npu-engine
    container_name: ${COMPOSE_PROJECT_NAME}-decode
    devices: ["rebellions.ai/npu=${BATON_DECODE_NPU:-1}"]
    environment:
      OMP_NUM_THREADS: !reset null

  lmcache:
    image: *image

  # A second engine for each pool, and the pattern for more. The alias is what the proxy finds.
  prefill-2:
    <<: *npu-engine
    profiles: [prefill-2]
    extends: {file: compose.yaml, service: prefill}
    build: !reset null
    pull_policy: never
    container_name: ${COMPOSE_PROJECT_NAME}-prefill-2
    devices: ["rebellions.ai/npu=${BATON_PREFILL_2_NPU:-3}"]
    environment:
      OMP_NUM_THREADS: !reset null
    networks:
      default: {aliases: [prefill]}

  decode-2:
    <<: *npu-engine
    profiles: [decode-2]
    extends: {file: compose.yaml, service: decode}
    container_name: ${COMPOSE_PROJECT_NAME}-decode-2
    devices: ["rebellions.ai/npu=${BATON_DECODE_2_NPU:-2}"]
    environment:
      OMP_NUM_THREADS: !reset null
    networks:
      default: {aliases: [decode]}
