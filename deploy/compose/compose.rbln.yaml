# Gives each engine BATON_NPUS NPUs of its own:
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
    extends: {file: npus.yaml, service: "prefill-on-${BATON_NPUS:-1}-npus"}
    build:
      args:
        BASE_IMAGE: ${BATON_BASE_IMAGE:-ghcr.io/rbln-sw/rbln-serve:0.11.3a1}
    container_name: ${COMPOSE_PROJECT_NAME}-prefill
    environment:
      OMP_NUM_THREADS: !reset null
      BATON_NPUS: ${BATON_NPUS:-}

  decode:
    <<: *npu-engine
    extends: {file: npus.yaml, service: "decode-on-${BATON_NPUS:-1}-npus"}
    container_name: ${COMPOSE_PROJECT_NAME}-decode
    environment:
      OMP_NUM_THREADS: !reset null
      BATON_NPUS: ${BATON_NPUS:-}

  lmcache:
    image: *image

  # A second engine for each pool, and the pattern for more. The alias is what the proxy finds.
  prefill-2:
    <<: *npu-engine
    extends: {file: npus.yaml, service: "prefill-2-on-${BATON_NPUS:-1}-npus"}
    profiles: [prefill-2]
    build: !reset null
    pull_policy: never
    container_name: ${COMPOSE_PROJECT_NAME}-prefill-2
    environment:
      OMP_NUM_THREADS: !reset null
      BATON_NPUS: ${BATON_NPUS:-}
    networks:
      default: {aliases: [prefill]}

  decode-2:
    <<: *npu-engine
    extends: {file: npus.yaml, service: "decode-2-on-${BATON_NPUS:-1}-npus"}
    profiles: [decode-2]
    container_name: ${COMPOSE_PROJECT_NAME}-decode-2
    environment:
      OMP_NUM_THREADS: !reset null
      BATON_NPUS: ${BATON_NPUS:-}
    networks:
      default: {aliases: [decode]}
