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

{{/* Takes what kvrelay.pod does. The user's variables replace the chart's. */}}
{{- define "kvrelay.serviceEnv" -}}
{{- $general := .root.Values.env -}}
{{- if (.model).key -}}
{{- $general = include "kvrelay.inheritedEnv" . | fromJson -}}
{{- end -}}
{{- $layers := list (include "kvrelay.sharedEnv" . | fromYaml) .parts.env $general .own.env -}}
{{ include "kvrelay.overlay" $layers | fromJson | include "kvrelay.envList" }}
{{- end }}

{{/* The user's variables for the first model's workers, but for those that fit only that model. */}}
{{- define "kvrelay.inheritedEnv" -}}
{{- $values := .root.Values -}}
{{- $env := include "kvrelay.overlay" (list $values.env (get $values .role).env) | fromJson -}}
{{- $ofTheModel := "^KVRELAY_((EMBEDDING_|RERANK_)?(MODEL|REVISION)|SERVED_.*_NAME|TOKENIZER|QUANTIZATION|PLAN)$" -}}
{{- range $name := keys $env -}}
{{- if regexMatch $ofTheModel $name -}}
{{- $_ := unset $env $name -}}
{{- end -}}
{{- end -}}
{{- if not (has $env.KVRELAY_SPECULATE (list "off" "ngram")) -}}
{{- $_ := unset $env "KVRELAY_SPECULATE" -}}
{{- end -}}
{{- if .model.maxModelLen -}}
{{- $_ := unset $env "KVRELAY_MAX_MODEL_LEN" -}}
{{- end -}}
{{ toJson $env }}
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
{{- end }}

{{/* Takes root and a model: a worker's own, or the first for a router. */}}
{{- define "kvrelay.modelEnv" -}}
{{- $values := .root.Values -}}
KVRELAY_MODEL: {{ .model.name | quote }}
{{- if not (hasPrefix "/" .model.name) }}
KVRELAY_REVISION: {{ .model.revision | quote }}
{{- end }}
{{- with .model.servedName }}
KVRELAY_SERVED_MODEL_NAME: {{ . | quote }}
{{- end }}
{{- with .model.maxModelLen }}
KVRELAY_MAX_MODEL_LEN: {{ int . }}
{{- end }}
{{- with .model.tokenizer }}
KVRELAY_TOKENIZER: {{ . | quote }}
{{- end }}
{{- with .model.quantization }}
KVRELAY_QUANTIZATION: {{ . | quote }}
{{- end }}
{{- if not .model.key }}
{{- range $task, $encoder := dict "EMBEDDING" $values.embeddingModel "RERANK" $values.rerankModel }}
{{- if ($encoder).name }}
KVRELAY_{{ $task }}_MODEL: {{ $encoder.name | quote }}
{{- with $encoder.revision }}
KVRELAY_{{ $task }}_REVISION: {{ . | quote }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
HF_HOME: /cache/hub
HF_HUB_DISABLE_PROGRESS_BARS: 1
{{- with $values.model.tokenSecret }}
HF_TOKEN: {secretKeyRef: {name: {{ . | quote }}, key: token}}
{{- end }}
{{- end }}

{{/* Takes a model, and gives its adapters as --lora-modules takes them. */}}
{{- define "kvrelay.loraModules" -}}
{{- $modules := list -}}
{{- range $name, $path := .lora.modules -}}
{{- $modules = append $modules (printf "%s=%s" $name $path) -}}
{{- end -}}
{{ join "," $modules }}
{{- end }}

{{/* Takes all the models, and gives --more-models. */}}
{{- define "kvrelay.moreModels" -}}
{{- $entries := list -}}
{{- range $model := rest . -}}
{{- $entry := dict "model" $model.name -}}
{{- /* A router would give it the first model's limit, which its workers do not have. */ -}}
{{- if (first $).maxModelLen }}{{ $_ := set $entry "max_model_len" nil }}{{ end -}}
{{- $flags := dict
  "revision" (hasPrefix "/" $model.name | ternary "" $model.revision)
  "served_model_name" $model.servedName
  "tokenizer" $model.tokenizer
  "chat_template" $model.chatTemplate
  "max_model_len" $model.maxModelLen
  "lora_modules" (include "kvrelay.loraModules" $model)
-}}
{{- range $flag, $value := $flags -}}
{{- if $value }}{{ $_ := set $entry $flag $value }}{{ end -}}
{{- end -}}
{{- range $name, $value := $model.router -}}
{{- $_ := set $entry (snakecase $name) $value -}}
{{- end -}}
{{- $entries = append $entries $entry -}}
{{- end -}}
{{ toJson $entries }}
{{- end }}
