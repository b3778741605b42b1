{{- /*
A StatefulSet for each rank, with a pod for each worker: worker N is pod N of every one of them.
So they all replace worker N's pods at once, and wait until it is ready before they touch the next.
*/ -}}

{{- define "kvrelay.workerParts" -}}
{{- $own := get .root.Values .role -}}
{{- $cache := .root.Values.model.cache -}}
graceSeconds: {{ add $own.drainSeconds 15 }}
env:
  KVRELAY_CACHE_DIR: /cache/kvrelay
  {{- if gt (include "kvrelay.ranks" $own | int) 1 }}
  WORKER_INDEX: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
  KVRELAY_PIPELINE_PARALLEL_SIZE: {{ $own.pipelineParallelSize }}
  KVRELAY_TENSOR_PARALLEL_SIZE: {{ $own.tensorParallelSize }}
  KVRELAY_RANK: {{ .rank }}
  KVRELAY_GROUP_ADDRESS: "{{ include "kvrelay.workerName" (omit . "rank") }}-$(WORKER_INDEX).{{ include "kvrelay.podsService" .root }}:50051"
  KVRELAY_GROUP_TIMEOUT: {{ int .root.Values.model.startupSeconds }}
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
  {{- if not $cache.persistent }}
  - {name: cache, emptyDir: {sizeLimit: {{ $cache.size }}}}
  {{- end }}
{{- end }}

{{- range $role := list "prefill" "decode" }}
{{- $own := get $.Values $role }}
{{- range $rank := until (include "kvrelay.ranks" $own | int) }}
{{- $who := dict "root" $ "role" $role "rank" $rank }}
{{- $_ := set $who "name" (include "kvrelay.workerName" $who) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  serviceName: {{ include "kvrelay.podsService" $ }}
  podManagementPolicy: Parallel
  # Before the next worker goes, routers must find the new one, and its rank 0 must warm up.
  minReadySeconds: {{ eq (include "kvrelay.ranks" $own) "1" | ternary 5 20 }}
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Delete, whenScaled: Retain}
  selector:
    matchLabels: {{- include "kvrelay.selector" $who | nindent 6 }}
  template: {{- include "kvrelay.pod" (merge (include "kvrelay.workerParts" $who | fromYaml) $who) | nindent 4 }}
  {{- if $.Values.model.cache.persistent }}
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {{- include "kvrelay.claim" $.Values.model.cache | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}
