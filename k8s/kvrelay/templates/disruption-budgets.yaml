{{- $groups := include "kvrelay.pools" . | fromJsonArray }}
{{- range $role := list "router" "store" }}
{{- $groups = append $groups (dict "role" $role "own" (get $.Values $role) "name" (printf "%s-%s" (include "kvrelay.name" $) $role)) }}
{{- end }}
{{- range $who := $groups }}
{{- $_ := set $who "root" $ }}
{{- $budget := $who.own.podDisruptionBudget | default dict }}
{{- if dig "enabled" true $budget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  # One budget covers all ranks, so at 1 no second worker is touched until the first is whole again.
  maxUnavailable: {{ dig "maxUnavailable" 1 $budget | toJson }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "kvrelay.selector" $who | nindent 6 }}
{{- end }}
{{- end }}
