# Rebellions' reference deployment, on top of values.yaml alone: MiniMax-M2.7 on two pods of four
# REBEL NPUs, with KV crossing by RDMA. It has not run on NPUs. docs/reference-deployment.md explains it.
model: MiniMaxAI/MiniMax-M2.7

engines:
  image: baton-engine:0.1.0-rbln
  connector: nixl
  npus: 4
  # One claim has both, so that they are on one NUMA node.
  npuClaimTemplate: baton-devices
  nicClaimTemplate: baton-devices
  vllmFlags:
    # NIXL pairs only engines that agree on the KV's type.
    - --kv-cache-dtype=fp8
    - --block-size=4096
    - --max-num-batched-tokens=512
    - --max-num-seqs=4
    - --prefix-caching-hash-algo=sha256_cbor
    - --safetensors-load-strategy=prefetch
    # A prefill engine answers by itself while no decode engine is ready, so it needs these too.
    - --enable-auto-tool-choice
    - --tool-call-parser=minimax_m2
    - --reasoning-parser=minimax_m2
    - --structured-outputs-config.backend=xgrammar
    - --structured-outputs-config.disable_any_whitespace=true
    - --structured-outputs-config.enable_in_reasoning=true
  # The vendor's switches for vllm-rbln 0.11.3a1, without those that `baton engine` sets.
  env:
    RBLN_FORCE_CCL_ASYNC: 1
    RBLN_WEIGHT_FREE: 1
    VLLM_RBLN_BATCH_ATTN_OPT: 1
    VLLM_RBLN_COMPILE_STRICT_MODE: 1
    VLLM_RBLN_DISABLE_OFFLOAD: 1
    VLLM_RBLN_SORT_BATCH: 1
    VLLM_RBLN_SUB_BLOCK_CACHE: 0
  # Most of the memory is for the page cache of the weights.
  resources:
    requests: {cpu: 40, memory: 460Gi}
    limits: {cpu: 40, memory: 460Gi}
  shmSize: 20Gi

prefill:
  vllmFlags:
    - --pipeline-parallel-size=4
    - --num-gpu-blocks-override=201  # 50 for each of the four slots, and vLLM's null block
  env:
    RBLN_DEVICES: 0,1,2,3

decode:
  vllmFlags:
    - --data-parallel-size=4
    - --data-parallel-size-local=4
    - --data-parallel-multi-port-external-lb
    - --enable-expert-parallel

compileCache:
  hostPath: /var/cache/baton

extraObjects:
  - apiVersion: resource.k8s.io/v1
    kind: ResourceClaimTemplate
    metadata: {name: baton-devices}
    spec:
      spec:
        devices:
          requests:
            - name: rebels
              exactly:
                deviceClassName: npu.rebellions.ai  # which has ATOMs too
                count: 4
                selectors:
                  - cel: {expression: 'device.attributes["npu.rebellions.ai"].productName.startsWith("RBLN-CR")'}
            - name: roce
              exactly:
                deviceClassName: dranet
                selectors:
                  - cel: {expression: 'device.attributes["dra.net"].rdma'}
          constraints:
            - matchAttribute: resource.kubernetes.io/numaNode
