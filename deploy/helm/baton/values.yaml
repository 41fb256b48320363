# These defaults run a small model on CPUs. For devices, add values-rbln.yaml or values-gpu.yaml,
# and for engines without fixed roles, values-two-way.yaml. docs/kubernetes.md is the manual.

# A model on the Hugging Face hub, or a folder under /models. With neither this nor `models`, the
# chart serves HuggingFaceTB/SmolLM2-135M-Instruct.
# model: Qwen/Qwen3-0.6B

# Names the weights of `model`, where Baton cannot tell them by commit or content, as in s3://.
weightsId: ""

# More models behind the same proxy, each under a short name. An entry takes model, weightsId, pools,
# targets, engines, prefill, decode, both, weights, compileCache, lmcache, autoscaling, drainSecs and
# timeZone, and inherits what it leaves out. `enabled: false` stops it.
models: {}

# A Secret that you create; the chart never does. An empty key turns its feature off.
secret:
  name: baton
  kvSecretKey: kv-secret     # signs tickets and encrypts KV; it is required
  apiKeyKey: api-key         # what clients must send
  # Links the proxy's replicas, and opens /workers and /status to other pods. If this is empty, a
  # proxy that starts takes the entry admin-key, if the Secret has one.
  adminKeyKey: ""
  engineKeyKey: ""           # what the proxy sends to the engines
  hubTokenKey: hub-token     # the only one named here that the Secret may lack

# How long requests may run on once their pod is told to stop. The preStop wait and the grace
# period follow from it.
drainSecs: 120

# Chat templates write the date into prompts, and KV crosses only if both pools write the same one.
timeZone: UTC

# Mounted at /models in every engine. With neither a claim nor a path, each pod downloads its own.
weights:
  claim: ""
  hostPath: ""
  readOnly: false

# Mounted at /cache. With neither a claim nor a path, each new pod compiles.
compileCache:
  claim: ""
  hostPath: ""

# Route by the engines' own reports of what they cache. The reports hold prompts.
kvEvents: false

# An OpenTelemetry collector for the proxy and the engines, such as http://collector:4317.
otlpTracesEndpoint: ""

imagePullPolicy: IfNotPresent
imagePullSecrets: []  # names

commonLabels: {}  # for every object and pod
extraObjects: []  # whole Kubernetes objects, installed with the release as they are

# The pools to run, of prefill, decode and both. An engine of `both` has no fixed role.
pools: [prefill, decode]

# In milliseconds; 0 is the proxy's default. Fixed pools follow the targets only if one is set.
targets:
  firstTokenMs: 0
  tokenGapMs: 0

# For every pool. `prefill`, `decode` and `both` take the same keys, and each that they set replaces
# the one here, except that their vllmFlags and env add to these.
engines:
  image: baton-engine:0.1.0
  replicas: 1
  connector: baton  # or nixl, which can use RDMA; the same in all pools of a model
  vllmFlags: []
  env: {}
  envFrom: []
  npus: 0  # that each engine reserves, and spreads its model over
  npuResource: rebellions.ai/npu
  npuClaimTemplate: ""  # a DRA ResourceClaimTemplate, asked for in place of npuResource
  # A network device for RDMA, in any of three ways.
  nicClaimTemplate: ""  # a DRA ResourceClaimTemplate; npuClaimTemplate again, if that has both
  nicResource: ""       # an extended resource, such as rdma/hca
  nicNetwork: ""        # a secondary network, by its NetworkAttachmentDefinition
  nicLocksMemory: true  # with such a device, the engine gets the capability IPC_LOCK
  resources:
    requests: {cpu: 2, memory: 6Gi}
  shmSize: 1Gi
  startupSecs: 7200  # to download and compile
  hungSecs: 300      # without progress, before a restart
  maxUnavailable: 1  # in a rollout on NPUs, and in a node drain
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""  # one that you create, such as for reading weights from a bucket
  initContainers: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
  volumes: []
  volumeMounts: []

prefill: {}
decode: {}
both: {}

proxy:
  image: baton-proxy:0.1.0
  replicas: 2    # with an admin key, they act as one proxy
  host: 0.0.0.0  # "::" where pods have IPv6 addresses
  flags: []      # more for `baton serve`
  # A settings file (docs/teams.md), as a mapping or by --set-file. A change needs no new pods.
  config: ""
  configSecret: ""  # a Secret that you create, whose keys are the files beside that one
  env: {}
  envFrom: []
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  maxUnavailable: 1  # in a node drain
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []  # by default, across nodes where it can
  priorityClassName: ""
  runtimeClassName: ""
  initContainers: []
  podLabels: {}
  podAnnotations: {}
  podSecurityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    seccompProfile: {type: RuntimeDefault}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
  volumes: []
  volumeMounts: []

service:
  type: ClusterIP
  port: 8000
  annotations: {}

# Keeps the KV of prompts in host memory, and in a folder if there is a claim or a path.
lmcache:
  enabled: false
  shared: true  # one server for the model; false: one in each prefill or two-way pod
  memoryGb: 8
  disk:
    claim: ""
    hostPath: ""
    gb: 0  # 0: half of the free space
  # The rest is for the shared server, which runs those engines' image.
  resources: {}  # by default, memoryGb and 2 GiB more
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  runtimeClassName: ""
  initContainers: []
  podLabels: {}
  podAnnotations: {}

networkPolicy:
  enabled: true
  clients: []  # peers that may call the proxy; empty: anyone
  # Peers that may read metrics; empty: no one. An engine serves them on the port that it infers on.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}

# Needs the Gateway API, 1.2 or later, and a Gateway.
httpRoute:
  enabled: false
  parentRefs: []  # such as [{name: public, namespace: gateways}]
  hostnames: []
  timeout: 0s     # for a whole answer; 0s is none, and "" leaves it to the Gateway
  annotations: {}

# Needs the Prometheus Operator.
podMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs KEDA, and a Prometheus that scrapes the proxy. A pool with maxReplicas is scaled, from its
# `replicas` up to that.
autoscaling:
  prometheusUrl: ""
  authenticationRef: ""  # a KEDA TriggerAuthentication
  authModes: bearer      # of that
  scaleDownSecs: 1800    # an engine takes long to come back
  startSecs: 300         # and to start, so traffic is expected to grow again as it did in this time
  both: {maxReplicas: 0}
  # Without `targets`, fixed pools are scaled by these figures instead of baton_engines_wanted.
  prefill: {maxReplicas: 0, targetBusy: 0.7, waitingPerEngine: 2}
  decode: {maxReplicas: 0, targetBusy: 0.8, waitingPerEngine: 8}
