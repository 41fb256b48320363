# For Rebellions NPUs, on top of values.yaml. Size the memory to your model.
engines:
  image: baton-engine:0.1.0-rbln
  npus: 1
  vllmFlags: [--max-model-len, 4096]
  resources:
    requests: {cpu: 8, memory: 32Gi}
  shmSize: 8Gi

compileCache:
  hostPath: /var/cache/baton
