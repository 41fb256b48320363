# Engines without fixed roles, in place of the two pools:
#   docker compose -f compose.yaml -f compose.two-way.yaml up --wait
# For more than two, add --scale engine=N.

services:
  proxy:
    command: serve --host 0.0.0.0 --port 8000 --engine http://engine:8000 ${BATON_PROXY_FLAGS:-}
    environment:
      BATON_FIRST_TOKEN_TARGET_MS: ${BATON_FIRST_TOKEN_TARGET_MS:-}
      BATON_TOKEN_GAP_TARGET_MS: ${BATON_TOKEN_GAP_TARGET_MS:-}
    depends_on: !override [engine]

  engine:
    extends: {file: compose.yaml, service: prefill}
    command: engine --role both --kv-port 5600 -- --host 0.0.0.0 --port 8000 ${BATON_VLLM_FLAGS:-}
    scale: 2

  prefill: !reset null
  decode: !reset null
