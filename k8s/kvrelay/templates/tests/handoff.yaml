{{- $name := include "kvrelay.name" . }}
{{- /* The first model's name is left out, since `env` may have changed it. */}}
{{- $models := list }}
{{- range include "kvrelay.models" . | fromJsonArray }}
{{- $served := empty .key | ternary "" (splitList "," .served | first | trim) }}
{{- $models = append $models (dict "model" $served "split" (or .prefill.replicas .prefill.autoscaling.enabled | empty | not)) }}
{{- end }}
{{- $own := pick .Values.router "priorityClassName" "runtimeClassName" "nodeSelector" "tolerations" }}
{{- $who := dict "root" . "role" "test" "own" $own "name" (printf "%s-test" $name) }}
{{- $pod := include "kvrelay.podMetadata" $who | fromYaml }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
{{- $_ := set (set $who "labels" $pod.labels) "annotations" (merge $hook ($pod.annotations | default dict)) }}
{{- $key := dict "secretKeyRef" (dict "name" (include "kvrelay.secret" .) "key" "api-key") }}
apiVersion: v1
kind: Pod
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  {{- include "kvrelay.podBasics" $who | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: test
      {{- include "kvrelay.image" $who | nindent 6 }}
      command: [python, -c]
      args:
        - {{ .Files.Get "files/check_handoff.py" | quote }}
        - {{ $name }}:50051
        - {{ toJson $models | quote }}
      env: {{- merge (deepCopy .Values.env) (dict "KVRELAY_API_KEY" $key) | include "kvrelay.envList" | nindent 8 }}
      {{- with .Values.envFrom }}
      envFrom: {{ toJson . }}
      {{- end }}
      resources:
        requests: {cpu: 100m, memory: 128Mi}
        limits: {memory: 256Mi}
      {{- include "kvrelay.containerSecurity" . | nindent 6 }}
      volumeMounts: {{ toJson .Values.extraVolumeMounts }}
  volumes: {{ toJson .Values.extraVolumes }}
