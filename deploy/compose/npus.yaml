# Each engine's NPUs, for each value of BATON_NPUS. The RBLN files extend these services.
# An engine's NPUs must be a group of their own (docs/deployment.md).

x-npus:
  - &n0 rebellions.ai/npu=0
  - &n1 rebellions.ai/npu=1
  - &n2 rebellions.ai/npu=2
  - &n3 rebellions.ai/npu=3
  - &n4 rebellions.ai/npu=4
  - &n5 rebellions.ai/npu=5
  - &n6 rebellions.ai/npu=6
  - &n7 rebellions.ai/npu=7
  - &n8 rebellions.ai/npu=8
  - &n9 rebellions.ai/npu=9
  - &n10 rebellions.ai/npu=10
  - &n11 rebellions.ai/npu=11
  - &n12 rebellions.ai/npu=12
  - &n13 rebellions.ai/npu=13
  - &n14 rebellions.ai/npu=14
  - &n15 rebellions.ai/npu=15

x-bases:
  - &prefill {file: compose.yaml, service: prefill}
  - &decode {file: compose.yaml, service: decode}
  - &engine {file: compose.two-way.yaml, service: engine}

services:
  prefill-on-1-npus: {devices: ["rebellions.ai/npu=${BATON_PREFILL_NPU:-0}"]}
  decode-on-1-npus: {devices: ["rebellions.ai/npu=${BATON_DECODE_NPU:-1}"]}
  decode-2-on-1-npus: {extends: *decode, devices: ["rebellions.ai/npu=${BATON_DECODE_2_NPU:-2}"]}
  prefill-2-on-1-npus: {extends: *prefill, devices: ["rebellions.ai/npu=${BATON_PREFILL_2_NPU:-3}"]}
  engine-on-1-npus: {devices: ["rebellions.ai/npu=${BATON_ENGINE_NPU:-0}"]}
  engine-2-on-1-npus: {extends: *engine, devices: ["rebellions.ai/npu=${BATON_ENGINE_2_NPU:-1}"]}

  prefill-on-2-npus: {devices: [*n0, *n1]}
  decode-on-2-npus: {devices: [*n2, *n3]}
  decode-2-on-2-npus: {extends: *decode, devices: [*n4, *n5]}
  prefill-2-on-2-npus: {extends: *prefill, devices: [*n6, *n7]}
  engine-on-2-npus: {devices: [*n0, *n1]}
  engine-2-on-2-npus: {extends: *engine, devices: [*n2, *n3]}

  prefill-on-4-npus: {devices: [*n0, *n1, *n2, *n3]}
  decode-on-4-npus: {devices: [*n4, *n5, *n6, *n7]}
  decode-2-on-4-npus: {extends: *decode, devices: [*n8, *n9, *n10, *n11]}
  prefill-2-on-4-npus: {extends: *prefill, devices: [*n12, *n13, *n14, *n15]}
  engine-on-4-npus: {devices: [*n0, *n1, *n2, *n3]}
  engine-2-on-4-npus: {extends: *engine, devices: [*n4, *n5, *n6, *n7]}
