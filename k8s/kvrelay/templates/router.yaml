{{- define "kvrelay.routerParts" -}}
{{- $delay := 5 -}}
{{- $models := include "kvrelay.models" . | fromJsonArray -}}
graceSeconds: {{ add $delay .Values.router.drainSeconds 15 }}
startupSeconds: {{ int .Values.model.startupSeconds }}
env:
  {{- include "kvrelay.modelEnv" (dict "root" . "model" (first $models)) | nindent 2 }}
  {{- if rest $models }}
  KVRELAY_MORE_MODELS: {{ include "kvrelay.moreModels" $models | quote }}
  {{- end }}
  KVRELAY_PORT: 8000
  KVRELAY_API_KEY: {secretKeyRef: {name: {{ include "kvrelay.secret" . | quote }}, key: api-key}}
  # Until every node has heard that the pod is leaving.
  KVRELAY_DRAIN_DELAY: {{ $delay }}
  # A Service picks a pod for each connection, so a new router gets only new connections.
  KVRELAY_MAX_CONNECTION_AGE: 30
  {{- with .Values.router.allowedOrigins }}
  KVRELAY_ALLOWED_ORIGINS: {{ join "," . | quote }}
  {{- end }}
  {{- with .Values.router.allowedModelPaths }}
  KVRELAY_ALLOWED_MODEL_PATHS: {{ join "," . | quote }}
  {{- end }}
  {{- with include "kvrelay.loraModules" (first $models) }}
  KVRELAY_LORA_MODULES: {{ . | quote }}
  {{- end }}
  {{- with (.Values.lora).allowedPaths }}
  KVRELAY_ALLOWED_LORA_PATHS: {{ join "," . | quote }}
  {{- end }}
  {{- with .Values.model.chatTemplate }}
  KVRELAY_CHAT_TEMPLATE: {{ . | quote }}
  {{- end }}
  {{- if .Values.auth.tenantsSecret }}
  KVRELAY_API_KEYS_FILE: /etc/kvrelay/tenants/keys
  {{- end }}
  {{- if .Values.monitoring.tenants }}
  KVRELAY_OPEN_TENANT_METRICS: true
  {{- end }}
ports:
  - {name: http, containerPort: 8000}
mounts:
  - {name: cache, mountPath: /cache}
  {{- if .Values.auth.tenantsSecret }}
  - {name: tenants, mountPath: /etc/kvrelay/tenants, readOnly: true}
  {{- end }}
volumes:
  {{- with .Values.model.cache.existingClaim }}
  - {name: cache, persistentVolumeClaim: {claimName: {{ . | quote }}}}
  {{- else }}
  # It downloads only the tokenizer and the configuration.
  - {name: cache, emptyDir: {}}
  {{- end }}
  {{- with .Values.auth.tenantsSecret }}
  - {name: tenants, secret: {secretName: {{ . | quote }}}}
  {{- end }}
{{- end }}

{{- $name := include "kvrelay.name" . }}
{{- $who := dict "root" . "role" "router" "own" .Values.router "name" (printf "%s-router" $name) }}
{{- $_ := set $who "parts" (include "kvrelay.routerParts" . | fromYaml) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  {{- if not (.Values.router.autoscaling).enabled }}
  replicas: {{ .Values.router.replicas }}
  {{- end }}
  # A router is ready only once a decode worker is.
  progressDeadlineSeconds: {{ add .Values.model.startupSeconds 120 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kvrelay.selector" $who | nindent 6 }}
  template: {{- include "kvrelay.pod" $who | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" (dict "root" . "role" "router" "name" $name "annotations" .Values.router.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.router.service.type }}
  selector: {{- include "kvrelay.selector" $who | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
