# For NVIDIA GPUs, on top of values.yaml. It has not run. Size the memory to your model.
engines:
  image: baton-engine:0.1.0-gpu
  npus: 1  # GPUs, here
  npuResource: nvidia.com/gpu
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  resources:
    requests: {cpu: 4, memory: 32Gi}
  shmSize: 8Gi
