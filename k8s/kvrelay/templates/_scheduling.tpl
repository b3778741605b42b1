{{/* Where a pod runs. Takes what kvrelay.selector does, and a role's values as `own`. */}}
{{- define "kvrelay.scheduling" -}}
{{- $spec := dict -}}
{{- range $key := list "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" -}}
{{- with get $.own $key | default (get $.root.Values $key) -}}
{{- $_ := set $spec $key (deepCopy .) -}}
{{- end -}}
{{- end -}}
{{- range $spec.topologySpreadConstraints -}}
{{- if not (hasKey . "labelSelector") -}}
{{- $_ := set . "labelSelector" (dict "matchLabels" (include "kvrelay.selector" $ | fromYaml)) -}}
{{- end -}}
{{- end -}}
{{- if and (gt (len (.firstRanks | default list)) 1) (not ($spec.affinity).podAffinity) -}}
{{- $affinity := $spec.affinity | default dict -}}
{{- $_ := set $spec "affinity" (set $affinity "podAffinity" (include "kvrelay.workerAffinity" . | fromYaml)) -}}
{{- end -}}
{{- with $spec }}{{ toYaml . }}{{ end -}}
{{- end }}

{{/*
Draws one worker's pods to one node, or else to one zone. Before Kubernetes 1.31 a term cannot say
"with my own index", so it can only draw the whole pool to one zone.
*/}}
{{- define "kvrelay.workerAffinity" -}}
{{- $byWorker := semverCompare ">=1.31.0-0" .root.Capabilities.KubeVersion.Version -}}
preferredDuringSchedulingIgnoredDuringExecution:
  {{- range list ($byWorker | ternary "kubernetes.io/hostname" "") "topology.kubernetes.io/zone" | compact }}
  - weight: 100
    podAffinityTerm:
      topologyKey: {{ . }}
      labelSelector:
        matchLabels: {{- include "kvrelay.selector" (omit $ "rank") | nindent 10 }}
      {{- if $byWorker }}
      matchLabelKeys: [apps.kubernetes.io/pod-index]
      {{- end }}
  {{- end }}
{{- end }}
