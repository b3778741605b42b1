# One NVIDIA GPU for each worker, sized for a model of about 8B parameters. Routers and stores stay
# on the CPU image. Set model.name and model.revision beside this file.

model:
  cache: {size: 60Gi}

prefill: &worker
  gpus: 1
  shmSize: 2Gi
  resources:
    requests: {cpu: 4, memory: 32Gi}
    limits: {cpu: 4, memory: 32Gi}
  # Not `auto`, with which a pod that cannot see its GPU would serve on its CPUs. To share KV
  # and replies with workers on CPUs, add `KVRELAY_GPU_NUMERICS: cpu`.
  env: {KVRELAY_BACKEND: cuda}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

decode: *worker

store:
  replicas: 2
  memory: 24Gi
  disk: 100Gi
  volume: {size: 150Gi}
  resources:
    requests: {cpu: 2, memory: 28Gi}
    limits: {memory: 28Gi}
