{{/* A container's `env`, from a map. KVRELAY_ names come last, so they may say $(ANOTHER). */}}
{{- define "kvrelay.envList" -}}
{{- $list := list -}}
{{- range $last := list false true -}}
{{- range $name, $value := $ -}}
{{- if and (eq $last (hasPrefix "KVRELAY_" $name)) (not (kindIs "invalid" $value)) -}}
{{- if kindIs "map" $value -}}
{{- $list = append $list (dict "name" $name "valueFrom" $value) -}}
{{- else -}}
{{/* YAML's numbers are floats here, and a large one would be written as 1e+06. */}}
{{- $text := ternary (int64 $value) $value (kindIs "float64" $value) | toString -}}
{{- $list = append $list (dict "name" $name "value" $text) -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{ toYaml $list }}
{{- end }}

{{/* Takes root, role, own and env. The user's variables replace the chart's. */}}
{{- define "kvrelay.serviceEnv" -}}
{{- $env := include "kvrelay.sharedEnv" . | fromYaml -}}
{{- range list .env .root.Values.env .own.env -}}
{{- range $name, $value := . -}}
{{- $_ := set $env $name $value -}}
{{- end -}}
{{- end -}}
{{ include "kvrelay.envList" $env }}
{{- end }}

{{- define "kvrelay.sharedEnv" -}}
{{- $values := .root.Values -}}
{{- $secret := include "kvrelay.secret" .root | quote -}}
HOME: /tmp
# Every address of the pod, IPv4 or IPv6.
KVRELAY_HOST: "::"
KVRELAY_GRPC_PORT: 50051
KVRELAY_METRICS_PORT: 9400
# Routers dial each pod itself, as soon as Redis lists it.
KVRELAY_ADVERTISE_HOST: {fieldRef: {fieldPath: status.podIP}}
KVRELAY_LOG_FORMAT: json
KVRELAY_DRAIN_TIMEOUT: {{ int .own.drainSeconds }}
KVRELAY_CLUSTER_TOKEN: {secretKeyRef: {name: {{ $secret }}, key: cluster-token}}
{{- if $values.auth.clusterTlsSecret }}
KVRELAY_CLUSTER_CERTFILE: /etc/kvrelay/cluster-tls/tls.crt
KVRELAY_CLUSTER_KEYFILE: /etc/kvrelay/cluster-tls/tls.key
KVRELAY_CLUSTER_CA_CERTS: /etc/kvrelay/cluster-tls/ca.crt
{{- end }}
{{- if $values.redis.externalSecret }}
KVRELAY_REDIS_URL: {secretKeyRef: {name: {{ $values.redis.externalSecret | quote }}, key: url}}
{{- else }}
REDIS_PASSWORD: {secretKeyRef: {name: {{ $secret }}, key: redis-password}}
KVRELAY_REDIS_URL: "redis://:$(REDIS_PASSWORD)@{{ include "kvrelay.name" .root }}-redis:6379"
{{- end }}
{{- with $values.redis.prefix }}
KVRELAY_REDIS_PREFIX: {{ . | quote }}
{{- end }}
{{- if ne .role "router" }}
KVRELAY_KV_TRANSPORT: {{ $values.kvTransport | default "grpc" }}
{{- end }}
{{- if and (has .role (list "prefill" "decode")) ($values.lora).memory }}
KVRELAY_LORA_MEMORY: {{ $values.lora.memory | quote }}
{{- end }}
{{- if ne .role "store" }}
KVRELAY_MODEL: {{ $values.model.name | quote }}
{{- if not (hasPrefix "/" $values.model.name) }}
KVRELAY_REVISION: {{ $values.model.revision | quote }}
{{- end }}
{{- with $values.model.tokenizer }}
KVRELAY_TOKENIZER: {{ . | quote }}
{{- end }}
{{- with $values.model.quantization }}
KVRELAY_QUANTIZATION: {{ . | quote }}
{{- end }}
{{- range $task, $encoder := dict "EMBEDDING" $values.embeddingModel "RERANK" $values.rerankModel }}
{{- if ($encoder).name }}
KVRELAY_{{ $task }}_MODEL: {{ $encoder.name | quote }}
{{- with $encoder.revision }}
KVRELAY_{{ $task }}_REVISION: {{ . | quote }}
{{- end }}
{{- end }}
{{- end }}
HF_HOME: /cache/hub
HF_HUB_DISABLE_PROGRESS_BARS: 1
{{- with $values.model.tokenSecret }}
HF_TOKEN: {secretKeyRef: {name: {{ . | quote }}, key: token}}
{{- end }}
{{- end }}
{{- end }}
