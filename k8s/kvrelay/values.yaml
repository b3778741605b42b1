# docs/deployment.md explains these.

# What the objects' names begin with. Default: the release's name, and -kvrelay unless it has that.
fullnameOverride: ""
# For every object and every pod.
commonLabels: {}

image:
  # Build it from k8s/Dockerfile, and push it where your cluster can pull it.
  repository: kvrelay
  # Default: the chart's appVersion.
  tag: ""
  # sha256:..., to use instead of the tag. Workers with GPUs have an image of their own.
  digest: ""
  cudaDigest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

model:
  # A hub id, REPO:Q4_K_M, or the absolute path of a folder or a .gguf file in one of extraVolumes.
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  # A hub model's commit, so that pods started months apart load the same weights.
  revision: 12fd25f77366fa6b3b4b768ec3050bf629380bac
  # What requests give as their `model`, then any aliases, with commas. Default: the name.
  servedName: ""
  # The most tokens in a prompt and its reply. 0 is the model's own limit.
  maxModelLen: 0
  # A hub id, or the absolute path of a folder, whose tokenizer and chat template to use instead.
  tokenizer: ""
  # The absolute path of a Jinja file in one of extraVolumes, to use instead of the chat template.
  chatTemplate: ""
  # q8_0 or q4_0, to quantise a float checkpoint's weights at load.
  quantization: ""
  # A Secret whose `token` opens gated or private models, those of moreModels too.
  tokenSecret: ""
  # How long a pod may take to download and load it.
  startupSeconds: 1800
  # Each worker pod's own volume, for the download and the packed weights: twice the model's size.
  cache:
    size: 5Gi
    # If false, an emptyDir.
    persistent: true
    storageClass: ""
    # A ReadWriteMany claim of yours, which all workers and routers then share instead.
    existingClaim: ""

# Further models behind the same routers and stores. Each has prefill and decode workers of its own,
# which are named after its key, and which start from the values of `prefill` and `decode` below.
#   coder:
#     name: OWNER/NAME
#     revision: COMMIT
#     # Optional, as in `model`: servedName, maxModelLen, tokenizer, chatTemplate, quantization,
#     # startupSeconds and cache.
#     lora: {modules: {}, memory: ""}
#     # Also minPrefillTokens, ttftTargetMs, roles and routing. Default: the routers' own flags.
#     router: {maxQueuedRequests: 256, queueTimeout: 10}
#     prefill: {replicas: 0}
#     decode: {replicas: 2, gpus: 1}
moreModels: {}

# BERT-style models for /v1/embeddings, /v1/rerank and corpora. Each name is a hub id, or the
# absolute path of a folder in one of extraVolumes. Give a hub model's commit as its revision.
embeddingModel: {name: "", revision: ""}
rerankModel: {name: "", revision: ""}

lora:
  # Adapters to serve from the start, as NAME: PATH. PATH is OWNER/NAME@COMMIT on the hub, or the
  # absolute path of a folder in one of extraVolumes.
  modules: {}
  # Where an admin may load more from: such folders, hf:OWNER or hf:OWNER/NAME.
  allowedPaths: []
  # Each worker's memory for adapters, such as 2Gi. Default: 1Gi.
  memory: ""

auth:
  # A Secret with `api-key`, `cluster-token` and, for the bundled Redis, a URL-safe
  # `redis-password`. Default: one with random values, kept across upgrades.
  existingSecret: ""
  # A Secret whose `keys` has lines of `KEY TENANT [admin]`. Routers reload it when it changes.
  tenantsSecret: ""
  # A Secret with `tls.crt`, `tls.key` and `ca.crt`, for the DNS name `kvrelay`: mutual TLS inside.
  clusterTlsSecret: ""

# How KV moves between workers and stores: grpc, or mooncake, which has no authentication and needs
# an image with that extra. Pods cannot share memory, so auto and shm end up on grpc too.
kvTransport: grpc

# Variables for every kvrelay container; each role has its own `env` too. Every flag is
# KVRELAY_<FLAG>. A value is text, a whole number, a boolean, or the map under a `valueFrom`.
env: {}
# These four are for routers, workers and stores. Each of those roles may add its own.
envFrom: []
initContainers: []
extraVolumes: []
extraVolumeMounts: []

# These two are for every pod. Each role may add its own.
podLabels: {}
podAnnotations: {}

# These six are for every pod too, but a role's own replaces them unless it is empty.
priorityClassName: ""
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# One with no labelSelector counts the pods of the same Deployment or StatefulSet.
topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}

serviceAccount:
  create: false
  # Default: the objects' name if it is created, or else the namespace's default account.
  name: ""
  annotations: {}
  # kvrelay itself never calls the Kubernetes API.
  automount: false
# The same as serviceAccount.name.
serviceAccountName: ""
# On OpenShift, set the three ids to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}

router:
  replicas: 2
  # A HorizontalPodAutoscaler. The targets are shares of the pods' requests; 0 is none.
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    targetCPUUtilizationPercentage: 80
    targetMemoryUtilizationPercentage: 0
    behavior: {}
  # Workers and stores have this value too.
  podDisruptionBudget: {enabled: true, maxUnavailable: 1}
  service: {type: ClusterIP, annotations: {}}
  # Origins whose pages may call the HTTP API, such as https://app.example.com.
  allowedOrigins: []
  # Narrows where `kvrelay update` may read weights from: folders, hf:OWNER or hf:OWNER/NAME.
  allowedModelPaths: []
  # How long replies may go on once a pod is told to stop. The grace period follows from it.
  drainSeconds: 120
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 2Gi}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

prefill:
  # Workers. 0 is colocated serving.
  replicas: 1
  # A worker has the product of these two as its ranks.
  pipelineParallelSize: 1
  tensorParallelSize: 1
  # 0 is tensorParallelSize, which makes a pod of each pipeline stage.
  ranksPerPod: 0
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    # For each worker: about two seconds of its work. Routers hold back what exceeds five.
    targetQueuedTokens: 2000
  # Above 0, a pod gets this many nvidia.com/gpu, and at least one for each of its ranks. The
  # image's tag then gets `-cuda`.
  gpus: 0
  # /dev/shm, through which NCCL's ranks talk in one pod.
  shmSize: 256Mi
  drainSeconds: 60
  # For one pod, with all its ranks. They run as many threads as its CPU limit.
  resources:
    requests: {cpu: 1, memory: 3Gi}
    limits: {cpu: 2, memory: 3Gi}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

decode:
  # Pods are replaced one at a time, so with 1 an upgrade is an outage.
  replicas: 2
  pipelineParallelSize: 1
  tensorParallelSize: 1
  ranksPerPod: 0
  autoscaling:
    enabled: false
    minReplicas: 2
    maxReplicas: 8
    # The share of each worker's pages that are in use.
    targetKvUsage: 0.7
  gpus: 0
  shmSize: 256Mi
  drainSeconds: 120
  resources:
    requests: {cpu: 1, memory: 3Gi}
    limits: {cpu: 2, memory: 3Gi}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

store:
  replicas: 1
  # For KV. The container needs an eighth more, and 256Mi.
  memory: 2Gi
  # For KV that is evicted from memory or saved at a stop; 0 is none. At most 85% of the volume.
  disk: 8Gi
  # Each pod's own, for that and for corpora. It outlives the pod and the release.
  volume: {size: 20Gi, storageClass: ""}
  drainSeconds: 30
  resources:
    requests: {cpu: 500m, memory: 3Gi}
    limits: {memory: 3Gi}
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

redis:
  # A Secret whose `url` names your own Redis or Valkey. Default: one pod of the bundled one,
  # which has no volume. Past two thirds of its memory limit, it drops idle stored responses.
  externalSecret: ""
  # What the keys begin with. Releases that share a Redis each need their own. Default: kvrelay.
  prefix: ""
  image: redis:7.4-alpine
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# For the routers' HTTP port.
ingress:
  enabled: false
  className: ""
  annotations: {}
  # Each is {host, paths: [{path, pathType}]}. Default paths: all.
  hosts: []
  # Each is {secretName, hosts}.
  tls: []

# The same, for the Gateway API.
httpRoute:
  enabled: false
  annotations: {}
  parentRefs: []
  hostnames: []
  # The chart adds their backendRefs. A stream may last longer than a gateway would wait.
  rules:
    - matches: [{path: {type: PathPrefix, value: /}}]
      timeouts: {request: 0s}

# The routers as an InferencePool, which httpRoute then leads to. Run the picker yourself.
inferencePool:
  enabled: false
  endpointPicker: {name: "", port: 9002, failureMode: FailOpen}

networkPolicy:
  enabled: true
  # Who may reach the routers, as a NetworkPolicy's `from`. Default: anyone.
  clients: []
  # Who may read metrics. Default: any pod.
  monitoring:
    - namespaceSelector: {}

monitoring:
  # These two need the Prometheus Operator.
  serviceMonitor: false
  alerts: false
  # What your Prometheus selects them by, such as `release: kube-prometheus-stack`.
  labels: {}
  # A ConfigMap for Grafana's sidecar.
  dashboard: false
  # Tokens by tenant. It shows the tenants' names to all of networkPolicy.monitoring.
  tenants: false
  # Where KEDA asks, for autoscaling.
  prometheusUrl: ""
