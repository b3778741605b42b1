{{- /* What values.schema.json cannot say, or could not say clearly. */ -}}
{{- $values := .Values -}}
{{- $name := include "kvrelay.name" . -}}

{{- if not (regexMatch "^[a-z][-a-z0-9]{0,34}$" $name) -}}
{{- fail (printf "the release's name makes %q, which must begin with a letter, have no dot, and have at most 35 characters" $name) -}}
{{- end -}}

{{- if not (hasPrefix "/" $values.model.name) -}}
{{- if regexMatch "^([.~].*|[^/]*[.]gguf)$" $values.model.name -}}
{{- fail (printf "model.name is %q; a file or a folder needs its absolute path in one of extraVolumeMounts" $values.model.name) -}}
{{- end -}}
{{- if not (regexMatch "^[0-9a-f]{40}$" $values.model.revision) -}}
{{- fail (printf "model.revision is %q, but must be a commit of 40 hex digits, so that every pod loads the same weights" $values.model.revision) -}}
{{- end -}}
{{- $hasDefaultCommit := eq $values.model.revision "12fd25f77366fa6b3b4b768ec3050bf629380bac" -}}
{{- if and $hasDefaultCommit (ne $values.model.name "HuggingFaceTB/SmolLM2-135M-Instruct") -}}
{{- fail (printf "model.revision is still the default model's; set it to a commit of %s" (splitList ":" $values.model.name | first)) -}}
{{- end -}}
{{- end -}}

{{- if and (not $values.store.replicas) (or $values.prefill.replicas $values.prefill.autoscaling.enabled) -}}
{{- fail "prefill workers need a store; raise store.replicas, or set prefill.replicas to 0" -}}
{{- end -}}

{{- $memory := include "kvrelay.mebibytes" $values.store.memory | int -}}
{{- $needed := add $memory (div $memory 8) 256 -}}
{{- with dig "limits" "memory" "" $values.store.resources | include "kvrelay.mebibytes" -}}
{{- if lt (int .) $needed -}}
{{- fail (printf "store.memory of %s needs a store.resources.limits.memory of at least %dMi" $values.store.memory $needed) -}}
{{- end -}}
{{- end -}}

{{- $room := div (include "kvrelay.mebibytes" $values.store.volume.size | int | mul 85) 100 -}}
{{- if gt (include "kvrelay.mebibytes" $values.store.disk | int) $room -}}
{{- fail (printf "store.disk of %s exceeds 85%% of store.volume.size, which is %dMi; lower the first, or raise the second" $values.store.disk $room) -}}
{{- end -}}

{{- range $role := list "prefill" "decode" -}}
{{- $own := get $values $role -}}
{{- if and $own.gpus (gt (include "kvrelay.ranks" $own | int) 1) (not $values.networkPolicy.enabled) -}}
{{- if not (or (hasKey $own.env "KVRELAY_INSECURE") (hasKey $values.env "KVRELAY_INSECURE")) -}}
{{- fail (printf "the ranks of a %s worker on GPUs talk by NCCL, which checks no credentials; set networkPolicy.enabled, or guard them yourself and set %s.env.KVRELAY_INSECURE to true" $role $role) -}}
{{- end -}}
{{- end -}}
{{- $scaling := $own.autoscaling -}}
{{- if $scaling.enabled -}}
{{- if not $values.monitoring.prometheusUrl -}}
{{- fail (printf "%s.autoscaling needs monitoring.prometheusUrl, a Prometheus that scrapes these pods" $role) -}}
{{- end -}}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) -}}
{{- fail (printf "%s.autoscaling.minReplicas is above its maxReplicas" $role) -}}
{{- end -}}
{{- if and (gt (include "kvrelay.ranks" $own | int) 1) (gt (int $scaling.maxReplicas) 9) -}}
{{- fail (printf "%s.autoscaling.maxReplicas may be at most 9 for sharded workers: an autoscaler ignores changes of 10%%, so the other ranks would not follow rank 0" $role) -}}
{{- end -}}
{{- end -}}
{{- end -}}
