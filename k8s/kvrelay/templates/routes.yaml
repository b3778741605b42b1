{{- /* The ways from outside the cluster to the routers' HTTP port. */ -}}
{{- $name := include "kvrelay.name" . }}
{{- $who := dict "root" . "role" "router" "name" $name }}

{{- $ingress := .Values.ingress | default dict }}
{{- if $ingress.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- include "kvrelay.metadata" (dict "root" . "role" "router" "name" $name "annotations" $ingress.annotations) | nindent 2 }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $ingress.tls }}
  tls: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $ingress.hosts }}
    - http:
        paths:
          {{- range .paths | default (list dict) }}
          - path: {{ .path | default "/" | quote }}
            pathType: {{ .pathType | default "Prefix" }}
            backend:
              service: {name: {{ $name | quote }}, port: {name: http}}
          {{- end }}
      {{- with .host }}
      host: {{ . | quote }}
      {{- end }}
    {{- end }}
{{- end }}

{{- $backend := dict "name" $name "port" 8000 }}
{{- $pool := .Values.inferencePool | default dict }}
{{- if $pool.enabled }}
{{- $backend = dict "group" "inference.networking.k8s.io" "kind" "InferencePool" "name" $name }}
{{- $picker := $pool.endpointPicker | default dict }}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "kvrelay.selector" $who | nindent 6 }}
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: {{ $picker.name | quote }}
    port: {number: {{ $picker.port | default 9002 }}}
    failureMode: {{ $picker.failureMode | default "FailOpen" }}
{{- end }}

{{- $route := .Values.httpRoute | default dict }}
{{- if $route.enabled }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata: {{- include "kvrelay.metadata" (dict "root" . "role" "router" "name" $name "annotations" $route.annotations) | nindent 2 }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    {{- range $route.rules | default (list dict) }}
    - {{ include "kvrelay.overlay" (list (dict "backendRefs" (list $backend)) .) }}
    {{- end }}
{{- end }}
