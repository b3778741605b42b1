{{- define "kvrelay.storeParts" -}}
# It has drainSeconds for its requests, and as long again to save its memory.
graceSeconds: {{ add (mul 2 .store.drainSeconds) 15 }}
startupSeconds: {{ int .model.startupSeconds }}
env:
  KVRELAY_STORE_MEMORY: {{ .store.memory }}
  KVRELAY_STORE_DISK: {{ .store.disk | quote }}
  KVRELAY_DATA_DIR: /data/kvrelay
mounts: [{name: data, mountPath: /data}]
volumes: []
{{- end }}

{{- $own := .Values.store }}
{{- $who := dict "root" . "role" "store" "own" $own "name" (printf "%s-store" (include "kvrelay.name" .)) }}
{{- $_ := set $who "parts" (include "kvrelay.storeParts" .Values | fromYaml) }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  replicas: {{ $own.replicas }}
  serviceName: {{ include "kvrelay.podsService" . }}
  podManagementPolicy: Parallel
  minReadySeconds: 5
  # Unlike a worker's, this volume may have what cannot be rebuilt.
  persistentVolumeClaimRetentionPolicy: {whenDeleted: Retain, whenScaled: Retain}
  selector:
    matchLabels: {{- include "kvrelay.selector" $who | nindent 6 }}
  template: {{- include "kvrelay.pod" $who | nindent 4 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {{- include "kvrelay.claim" $own.volume | nindent 8 }}
