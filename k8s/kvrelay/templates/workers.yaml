{{- /*
A StatefulSet for each of a worker's pods, with a pod for each worker: worker N is pod N of every one
of them. So they all replace worker N's pods at once, and wait until it is ready before the next.
*/ -}}

{{- define "kvrelay.workerParts" -}}
{{- $own := .own -}}
{{- $cache := .model.cache -}}
graceSeconds: {{ add $own.drainSeconds 15 }}
startupSeconds: {{ int .model.startupSeconds }}
env:
  {{- include "kvrelay.modelEnv" . | nindent 2 }}
  KVRELAY_CACHE_DIR: /cache/kvrelay
  {{- with .model.lora.memory }}
  KVRELAY_LORA_MEMORY: {{ . | quote }}
  {{- end }}
  {{- if gt (int .ranks) 1 }}
  KVRELAY_PIPELINE_PARALLEL_SIZE: {{ $own.pipelineParallelSize }}
  KVRELAY_TENSOR_PARALLEL_SIZE: {{ $own.tensorParallelSize }}
  KVRELAY_GROUP_TIMEOUT: {{ int .model.startupSeconds }}
  {{- if gt (int .ranksPerPod) 1 }}
  KVRELAY_LOCAL_RANKS: {{ .ranksPerPod }}
  {{- end }}
  {{- if gt (len .firstRanks) 1 }}
  WORKER_INDEX: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
  KVRELAY_RANK: {{ .rank }}
  KVRELAY_GROUP_ADDRESS: "{{ .leader }}-$(WORKER_INDEX).{{ include "kvrelay.podsService" .root }}:50051"
  {{- end }}
  {{- if and $own.gpus .root.Values.networkPolicy.enabled }}
  # NCCL checks no credentials, so the network policy guards its ports. gRPC still needs the token.
  KVRELAY_INSECURE: true
  {{- end }}
  {{- end }}
mounts:
  - {name: cache, mountPath: /cache}
  - {name: shm, mountPath: /dev/shm}
volumes:
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $own.shmSize }}}}
  {{- if $cache.existingClaim }}
  - {name: cache, persistentVolumeClaim: {claimName: {{ $cache.existingClaim | quote }}}}
  {{- else if not $cache.persistent }}
  - {name: cache, emptyDir: {sizeLimit: {{ $cache.size }}}}
  {{- end }}
{{- end }}

{{- range $who := include "kvrelay.workerSets" . | fromJsonArray }}
{{- $_ := set $who "root" $ }}
{{- $_ := set $who "parts" (include "kvrelay.workerParts" $who | fromYaml) }}
{{- $cache := $who.model.cache }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  {{- if not $who.own.autoscaling.enabled }}
  replicas: {{ $who.own.replicas }}
  {{- end }}
  serviceName: {{ include "kvrelay.podsService" $ }}
  podManagementPolicy: Parallel
  # Before the next worker goes, routers must find the new one, and its rank 0 must warm up.
  minReadySeconds: {{ eq (len $who.firstRanks) 1 | ternary 5 20 }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  selector:
    matchLabels: {{- include "kvrelay.selector" $who | nindent 6 }}
  template: {{- include "kvrelay.pod" $who | nindent 4 }}
  {{- if and $cache.persistent (not $cache.existingClaim) }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {{- include "kvrelay.claim" $cache | nindent 8 }}
  {{- end }}
{{- end }}
