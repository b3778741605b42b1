{{- define "kvrelay.routerParts" -}}
{{- $delay := 5 -}}
graceSeconds: {{ add $delay .Values.router.drainSeconds 15 }}
env:
  KVRELAY_PORT: 8000
  KVRELAY_API_KEY: {secretKeyRef: {name: {{ include "kvrelay.secret" . | quote }}, key: api-key}}
  # Until every node has heard that the pod is leaving.
  KVRELAY_DRAIN_DELAY: {{ $delay }}
  # A Service picks a pod for each connection, so a new router gets only new connections.
  KVRELAY_MAX_CONNECTION_AGE: 30
  {{- with .Values.router.allowedOrigins }}
  KVRELAY_ALLOWED_ORIGINS: {{ join "," . | quote }}
  {{- end }}
  {{- with (.Values.lora).modules }}
  {{- $modules := list }}
  {{- range $name, $path := . }}
  {{- $modules = append $modules (printf "%s=%s" $name $path) }}
  {{- end }}
  KVRELAY_LORA_MODULES: {{ join "," $modules | quote }}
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
ports:
  - {name: http, containerPort: 8000}
mounts:
  - {name: cache, mountPath: /cache}
  {{- if .Values.auth.tenantsSecret }}
  - {name: tenants, mountPath: /etc/kvrelay/tenants, readOnly: true}
  {{- end }}
volumes:
  # It downloads only the tokenizer and the configuration.
  - {name: cache, emptyDir: {}}
  {{- with .Values.auth.tenantsSecret }}
  - {name: tenants, secret: {secretName: {{ . | quote }}}}
  {{- end }}
{{- end }}

{{- $name := include "kvrelay.name" . }}
{{- $who := dict "root" . "role" "router" "name" (printf "%s-router" $name) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  replicas: {{ .Values.router.replicas }}
  # A router is ready only once a decode worker is.
  progressDeadlineSeconds: {{ add .Values.model.startupSeconds 120 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "kvrelay.selector" $who | nindent 6 }}
  template: {{- include "kvrelay.pod" (merge (include "kvrelay.routerParts" . | fromYaml) $who) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrelay.metadata" (dict "root" . "role" "router" "name" $name) | nindent 2 }}
  {{- with .Values.router.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.router.service.type }}
  selector: {{- include "kvrelay.selector" $who | nindent 4 }}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc}
