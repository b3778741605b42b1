{{- $hasMoreModels := gt (include "kvrelay.models" . | fromJsonArray | len) 1 }}
{{- range $who := include "kvrelay.workerSets" . | fromJsonArray }}
{{- $_ := set $who "root" $ }}
{{- $scaling := $who.own.autoscaling }}
{{- if $scaling.enabled }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ $who.name }}}
  minReplicaCount: {{ $scaling.minReplicas }}
  maxReplicaCount: {{ $scaling.maxReplicas }}
  {{- if $who.rank }}
  # Without its rank 0 it can do nothing, so it goes at once.
  advanced:
    horizontalPodAutoscalerConfig: {behavior: {scaleDown: {stabilizationWindowSeconds: 0}}}
  {{- end }}
  triggers:
    {{- if $who.rank }}
    # As many as there are of rank 0, counting one that still drains.
    - type: kubernetes-workload
      metadata:
        podSelector: app.kubernetes.io/name=kvrelay,app.kubernetes.io/instance={{ $.Release.Name }},app.kubernetes.io/component={{ $who.component }},kvrelay/rank=0
        value: "1"
    {{- else }}
    {{- $isPrefill := eq $who.role "prefill" }}
    {{- $metric := ternary "kvrelay_queued_tokens" "kvrelay_kv_usage_ratio" $isPrefill }}
    {{- $series := printf "%s, role=%q" (include "kvrelay.series" $) $who.role }}
    {{- if $hasMoreModels }}
    {{- $series = printf "%s, pod=~\"%s-[0-9]+\"" $series $who.name }}
    {{- end }}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ $.Values.monitoring.prometheusUrl | quote }}
        # A minute's mean of the sum, in which a worker that was replaced is not counted twice.
        query: {{ printf "avg_over_time(sum(%s{%s})[1m:10s])" $metric $series | quote }}
        threshold: {{ ternary (int $scaling.targetQueuedTokens) $scaling.targetKvUsage $isPrefill | quote }}
        # With no data it holds still, rather than take the cluster for idle.
        ignoreNullValues: "false"
    {{- end }}
{{- end }}
{{- end }}

{{- $scaling := .Values.router.autoscaling | default dict }}
{{- if $scaling.enabled }}
{{- $who := dict "root" . "role" "router" "name" (printf "%s-router" (include "kvrelay.name" .)) }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $who.name }}}
  minReplicas: {{ $scaling.minReplicas }}
  maxReplicas: {{ $scaling.maxReplicas }}
  metrics:
    {{- range $resource, $target := dict "cpu" $scaling.targetCPUUtilizationPercentage "memory" $scaling.targetMemoryUtilizationPercentage }}
    {{- if $target }}
    - type: Resource
      resource:
        name: {{ $resource }}
        target: {type: Utilization, averageUtilization: {{ $target }}}
    {{- end }}
    {{- end }}
  {{- with $scaling.behavior }}
  behavior: {{ toJson . }}
  {{- end }}
{{- end }}
