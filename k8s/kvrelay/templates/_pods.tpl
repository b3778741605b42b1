{{/* A pod's labels and annotations. Takes what kvrelay.selector does, and a role's values as `own`. */}}
{{- define "kvrelay.podMetadata" -}}
{{- $values := .root.Values -}}
{{- $labels := list $values.commonLabels $values.podLabels .own.podLabels (include "kvrelay.selector" . | fromYaml) -}}
labels: {{- include "kvrelay.overlay" $labels | fromJson | toYaml | nindent 2 }}
{{- with include "kvrelay.overlay" (list $values.podAnnotations .own.podAnnotations) | fromJson }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* What every pod's spec has. Takes the same. */}}
{{- define "kvrelay.podBasics" -}}
automountServiceAccountToken: {{ (.root.Values.serviceAccount).automount | default false }}
enableServiceLinks: false
{{- with include "kvrelay.serviceAccount" .root }}
serviceAccountName: {{ . | quote }}
{{- end }}
securityContext: {{- toYaml .root.Values.podSecurityContext | nindent 2 }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
{{ include "kvrelay.scheduling" . }}
{{- end }}

{{- define "kvrelay.containerSecurity" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Takes root, and a role's values as `own`. */}}
{{- define "kvrelay.image" -}}
{{- $image := .root.Values.image -}}
{{- $onGpu := gt (int .own.gpus) 0 -}}
{{- $tag := printf ":%s%s" ($image.tag | default .root.Chart.AppVersion) (ternary "-cuda" "" $onGpu) -}}
{{- $digest := ternary $image.cudaDigest $image.digest $onGpu -}}
image: {{ print $image.repository (empty $digest | ternary $tag (print "@" $digest)) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{/* Takes a role's values as `own`, and a pool's ranksPerPod. The values are those of one rank. */}}
{{- define "kvrelay.resources" -}}
{{- $resources := deepCopy .own.resources -}}
{{- $ranks := int (.ranksPerPod | default 1) -}}
{{- range $quantities := values (pick $resources "requests" "limits") -}}
{{- range $name, $quantity := ternary $quantities dict (gt $ranks 1) -}}
{{- $number := regexFind "^[0-9.]+" (toString $quantity) -}}
{{- $unit := trimPrefix $number (toString $quantity) -}}
{{- $_ := set $quantities $name (print (mulf $number $ranks | toJson) $unit) -}}
{{- end -}}
{{- end -}}
{{- if .own.gpus -}}
{{- $_ := merge $resources (dict "limits" (dict "nvidia.com/gpu" (max .own.gpus .ranksPerPod))) -}}
{{- end -}}
resources: {{- toYaml $resources | nindent 2 }}
{{- end }}

{{/* Takes a size and a storageClass. A claim is one pod's own, so any storage will do. */}}
{{- define "kvrelay.claim" -}}
accessModes: [ReadWriteOnce]
{{- with .storageClass }}
storageClassName: {{ . | quote }}
{{- end }}
resources:
  requests: {storage: {{ .size }}}
{{- end }}

{{/*
The pod template of a router, worker or store. Takes root, a role and its values as `own` or else a
pool, and as `parts` what is the role's alone: graceSeconds, startupSeconds, env, ports, mounts and
volumes.
*/}}
{{- define "kvrelay.pod" -}}
{{- $values := .root.Values -}}
{{- $added := dict -}}
{{- range $key := list "initContainers" "envFrom" "extraVolumes" "extraVolumeMounts" -}}
{{- $_ := set $added $key (concat (get $values $key | default list) (get $.own $key | default list)) -}}
{{- end -}}
metadata: {{- include "kvrelay.podMetadata" . | nindent 2 }}
spec:
  {{- include "kvrelay.podBasics" . | nindent 2 }}
  # As PID 1 it would ignore a SIGTERM that came while it was starting.
  shareProcessNamespace: true
  terminationGracePeriodSeconds: {{ int .parts.graceSeconds }}
  {{- with $added.initContainers }}
  initContainers:
    {{- /* The `restricted` level would refuse one with no securityContext. */}}
    {{- $restricted := dict "allowPrivilegeEscalation" false "capabilities" (dict "drop" (list "ALL")) }}
    {{- range . }}
    - {{ include "kvrelay.overlay" (list (dict "securityContext" $restricted) .) }}
    {{- end }}
  {{- end }}
  containers:
    - name: {{ .role }}
      {{- include "kvrelay.image" . | nindent 6 }}
      command: [kvrelay]
      args: [{{ .role }}]
      env: {{- include "kvrelay.serviceEnv" . | nindent 8 }}
      {{- with $added.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      ports:
        - {name: grpc, containerPort: 50051}
        - {name: metrics, containerPort: 9400}
        {{- range .parts.ports }}
        - {{ toJson . }}
        {{- end }}
      {{- /* A router has started even while it has no worker to be ready with. */}}
      startupProbe:
        httpGet: {path: {{ eq .role "router" | ternary "/health" "/ready" }}, port: metrics}
        periodSeconds: 2
        timeoutSeconds: 5
        failureThreshold: {{ div .parts.startupSeconds 2 }}
      readinessProbe:
        httpGet: {path: /ready, port: metrics}
        periodSeconds: 2
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {path: /health, port: metrics}
        periodSeconds: 10
        timeoutSeconds: 5
        failureThreshold: 4
      # So that `kubectl describe` shows why it could not start.
      terminationMessagePolicy: FallbackToLogsOnError
      {{- include "kvrelay.resources" . | nindent 6 }}
      {{- include "kvrelay.containerSecurity" . | nindent 6 }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        {{- if $values.auth.clusterTlsSecret }}
        - {name: cluster-tls, mountPath: /etc/kvrelay/cluster-tls, readOnly: true}
        {{- end }}
        {{- range concat .parts.mounts $added.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with $values.auth.clusterTlsSecret }}
    - {name: cluster-tls, secret: {secretName: {{ . | quote }}}}
    {{- end }}
    {{- range concat .parts.volumes $added.extraVolumes }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
