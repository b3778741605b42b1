{{- define "kvrelay.peer" -}}
podSelector:
  matchLabels: {{- include "kvrelay.selector" . | nindent 4 }}
{{- end }}

{{- /* Who may reach each component's port. Nothing limits what goes out: the hub, DNS, a collector. */ -}}
{{- define "kvrelay.callers" -}}
router: {ports: [http, grpc], roles: [test]}
{{- range .workers }}
{{ . }}: {ports: [grpc], roles: [router]}
{{- end }}
store: {ports: [grpc], roles: {{ prepend .workers "router" | toJson }}}
{{- if not .root.Values.redis.externalSecret }}
redis: {ports: [redis], roles: {{ concat (list "router") .workers (list "store") | toJson }}}
{{- end }}
{{- end }}

{{- $policy := .Values.networkPolicy }}
{{- if $policy.enabled }}
{{- $pools := include "kvrelay.pools" . | fromJsonArray }}
{{- $workers := list }}
{{- range $pools }}
{{- $workers = append $workers .component }}
{{- end }}
{{- range $role, $callers := include "kvrelay.callers" (dict "root" . "workers" $workers) | fromYaml }}
{{- $who := dict "root" $ "role" $role "name" (printf "%s-%s" (include "kvrelay.name" $) $role) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  {{- include "kvrelay.peer" $who | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        {{- range $callers.ports }}
        - port: {{ . }}
        {{- end }}
      {{- if or (ne $role "router") $policy.clients }}
      from:
        {{- range $callers.roles }}
        - {{ include "kvrelay.peer" (dict "root" $ "role" .) | fromYaml | toJson }}
        {{- end }}
        {{- range eq $role "router" | ternary $policy.clients list }}
        - {{ toJson . }}
        {{- end }}
      {{- end }}
    {{- if and (eq $role "store") (eq (toString $.Values.kvTransport) "mooncake") }}
    {{- /* Mooncake's engine picks its own ports. */}}
    - from:
        {{- range $workers }}
        - {{ include "kvrelay.peer" (dict "root" $ "role" .) | fromYaml | toJson }}
        {{- end }}
    {{- end }}
    {{- if and (ne $role "redis") $policy.monitoring }}
    - ports: [{port: metrics}]
      from: {{ toJson $policy.monitoring }}
    {{- end }}
{{- end }}

{{- /* A worker's pods talk on ports that the system picks, and on GPUs without credentials. */ -}}
{{- range $pool := $pools }}
{{- $most := max $pool.own.replicas $pool.own.autoscaling.maxReplicas | int }}
{{- range $index := eq (len $pool.firstRanks) 1 | ternary 0 $most | until }}
{{- $who := dict "root" $ "component" $pool.component "name" (printf "%s-%d" $pool.name $index) }}
{{- $ranks := include "kvrelay.peer" $who | fromYaml }}
{{- $_ := set $ranks.podSelector.matchLabels "apps.kubernetes.io/pod-index" (toString $index) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  {{- toYaml $ranks | nindent 2 }}
  policyTypes: [Ingress]
  ingress:
    - from: [{{ toJson $ranks }}]
{{- end }}
{{- end }}
{{- end }}
