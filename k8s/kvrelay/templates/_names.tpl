{{- define "kvrelay.name" -}}
{{- $usual := ternary .Release.Name (printf "%s-kvrelay" .Release.Name) (contains "kvrelay" .Release.Name) -}}
{{ .Values.fullnameOverride | default $usual }}
{{- end }}

{{/* The headless Service that names every pod, and that Prometheus finds them by. */}}
{{- define "kvrelay.podsService" -}}
{{ include "kvrelay.name" . }}-pods
{{- end }}

{{- define "kvrelay.secret" -}}
{{ .Values.auth.existingSecret | default (include "kvrelay.name" .) }}
{{- end }}

{{/* Empty for the namespace's default. */}}
{{- define "kvrelay.serviceAccount" -}}
{{- $account := .Values.serviceAccount | default dict -}}
{{ $account.name | default .Values.serviceAccountName | default (empty $account.create | ternary "" (include "kvrelay.name" .)) }}
{{- end }}

{{/* Takes root, and a role or a pool if it is for one. Redis and the test are not kvrelay's own services. */}}
{{- define "kvrelay.selector" -}}
app.kubernetes.io/name: kvrelay{{ if has .role (list "redis" "test") }}-{{ .role }}{{ end }}
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
{{- with .component | default .role }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- if hasKey . "rank" }}
kvrelay/rank: {{ int .rank | quote }}
{{- end }}
{{- end }}

{{/* Takes what kvrelay.selector does, a name, and any more labels and annotations. */}}
{{- define "kvrelay.metadata" -}}
{{- $about := dict "app.kubernetes.io/version" .root.Chart.AppVersion "app.kubernetes.io/managed-by" .root.Release.Service -}}
{{- $selector := include "kvrelay.selector" . | fromYaml -}}
name: {{ .name | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels: {{- include "kvrelay.overlay" (list $about .root.Values.commonLabels .labels $selector) | fromJson | toYaml | nindent 2 }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* This release's series, as the ServiceMonitor labels them. */}}
{{- define "kvrelay.series" -}}
namespace="{{ .Release.Namespace }}", job="{{ .Release.Name }}"
{{- end }}

{{/* Empty for a quantity that is not a whole number of Mi, Gi or Ti. */}}
{{- define "kvrelay.mebibytes" -}}
{{- $text := toString . -}}
{{- if regexMatch "^[0-9]+[MGT]i$" $text -}}
{{ mul (regexFind "[0-9]+" $text | atoi) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 $text)) }}
{{- end -}}
{{- end }}
