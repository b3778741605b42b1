{{- /* What values.schema.json cannot say, or could not say clearly. */ -}}
{{- $values := .Values -}}
{{- $name := include "kvrelay.name" . -}}
{{- $pools := include "kvrelay.pools" . | fromJsonArray -}}

{{- if not (regexMatch "^[a-z][-a-z0-9]{0,34}$" $name) -}}
{{- fail (printf "fullnameOverride or the release's name makes %q, which must begin with a letter, have no dot, and have at most 35 characters" $name) -}}
{{- end -}}

{{- $servedBy := dict -}}
{{- range $model := include "kvrelay.models" . | fromJsonArray -}}
{{- $path := empty $model.key | ternary "model" (print "moreModels." $model.key) -}}
{{- $revision := $model.revision | default "" -}}
{{- if not (hasPrefix "/" $model.name) -}}
{{- if regexMatch "^([.~].*|[^/]*[.]gguf)$" $model.name -}}
{{- fail (printf "%s.name is %q; a file or a folder needs its absolute path in one of extraVolumeMounts" $path $model.name) -}}
{{- end -}}
{{- if not (regexMatch "^[0-9a-f]{40}$" $revision) -}}
{{- fail (printf "%s.revision is %q, but must be a commit of 40 hex digits, so that every pod loads the same weights" $path $revision) -}}
{{- end -}}
{{- $hasDefaultCommit := eq $revision "12fd25f77366fa6b3b4b768ec3050bf629380bac" -}}
{{- if and $hasDefaultCommit (ne $model.name "HuggingFaceTB/SmolLM2-135M-Instruct") -}}
{{- fail (printf "%s.revision is still the default model's; set it to a commit of %s" $path (splitList ":" $model.name | first)) -}}
{{- end -}}
{{- end -}}
{{- range $served := concat (splitList "," $model.served) (keys ($model.lora.modules | default dict)) -}}
{{- if hasKey $servedBy (trim $served) -}}
{{- fail (printf "%s and %s both serve the name %q; give one of them another servedName, or rename the adapter" (get $servedBy (trim $served)) $path $served) -}}
{{- end -}}
{{- $_ := set $servedBy (trim $served) $path -}}
{{- end -}}
{{- end -}}

{{- $labelled := dict "commonLabels" $values.commonLabels "podLabels" $values.podLabels -}}
{{- range $role := list "router" "store" "redis" -}}
{{- $_ := set $labelled (print $role ".podLabels") (get $values $role).podLabels -}}
{{- end -}}
{{- range $pools -}}
{{- $_ := set $labelled (print .path ".podLabels") .own.podLabels -}}
{{- end -}}
{{- range $path, $labels := $labelled -}}
{{- range $label, $_ := $labels -}}
{{- if regexMatch "^(app[.]kubernetes[.]io/(name|instance|component)|kvrelay/.*)$" $label -}}
{{- fail (printf "%s may not have %s, which the chart selects its pods by" $path $label) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- $account := ($values.serviceAccount).name -}}
{{- if and $account $values.serviceAccountName (ne $account $values.serviceAccountName) -}}
{{- fail "serviceAccount.name and serviceAccountName differ; set only one of them" -}}
{{- end -}}

{{- if and ($values.ingress).enabled (not $values.ingress.hosts) -}}
{{- fail "ingress.enabled needs ingress.hosts, such as [{host: llm.example.com}]" -}}
{{- end -}}
{{- if and ($values.httpRoute).enabled (not $values.httpRoute.parentRefs) -}}
{{- fail "httpRoute.enabled needs httpRoute.parentRefs, such as [{name: my-gateway}]" -}}
{{- end -}}
{{- if and ($values.inferencePool).enabled (not ($values.inferencePool.endpointPicker).name) -}}
{{- fail "inferencePool.enabled needs inferencePool.endpointPicker.name, the Service of your picker" -}}
{{- end -}}

{{- with $scaling := $values.router.autoscaling -}}
{{- if $scaling.enabled -}}
{{- if or (not $scaling.minReplicas) (gt (int $scaling.minReplicas) (int $scaling.maxReplicas)) -}}
{{- fail "router.autoscaling needs a minReplicas that is not above its maxReplicas" -}}
{{- end -}}
{{- range $resource, $target := dict "cpu" $scaling.targetCPUUtilizationPercentage "memory" $scaling.targetMemoryUtilizationPercentage -}}
{{- $resources := $values.router.resources -}}
{{- if and $target (not (or (dig "requests" $resource "" $resources) (dig "limits" $resource "" $resources))) -}}
{{- fail (printf "router.autoscaling's target is a share of router.resources.requests.%s; set that" $resource) -}}
{{- end -}}
{{- end -}}
{{- end -}}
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

{{- range $pool := $pools -}}
{{- $own := $pool.own -}}
{{- $path := $pool.path -}}
{{- $scaling := $own.autoscaling -}}
{{- if and (eq $pool.role "prefill") (not $values.store.replicas) (or $own.replicas $scaling.enabled) -}}
{{- fail (printf "prefill workers need a store; raise store.replicas, or set %s.replicas to 0" $path) -}}
{{- end -}}
{{- if mod $pool.ranks $pool.ranksPerPod -}}
{{- fail (printf "%s.ranksPerPod of %d does not divide the %d ranks of a worker" $path (int $pool.ranksPerPod) (int $pool.ranks)) -}}
{{- end -}}
{{- if and $own.gpus $values.image.digest (not $values.image.cudaDigest) -}}
{{- fail (printf "image.digest pins only the CPU image; with %s.gpus, set image.cudaDigest too" $path) -}}
{{- end -}}
{{- if and $own.gpus (gt (int $pool.ranks) 1) (not $values.networkPolicy.enabled) -}}
{{- $env := include "kvrelay.overlay" (list $values.env (get $values $pool.role).env $own.env) | fromJson -}}
{{- if not (hasKey $env "KVRELAY_INSECURE") -}}
{{- fail (printf "the ranks of a %s worker on GPUs talk by NCCL, which checks no credentials; set networkPolicy.enabled, or guard them yourself and set %s.env.KVRELAY_INSECURE to true" $pool.role $path) -}}
{{- end -}}
{{- end -}}
{{- if $scaling.enabled -}}
{{- if not $values.monitoring.prometheusUrl -}}
{{- fail (printf "%s.autoscaling needs monitoring.prometheusUrl, a Prometheus that scrapes these pods" $path) -}}
{{- end -}}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) -}}
{{- fail (printf "%s.autoscaling.minReplicas is above its maxReplicas" $path) -}}
{{- end -}}
{{- if and (gt (len $pool.firstRanks) 1) (gt (int $scaling.maxReplicas) 9) -}}
{{- fail (printf "%s.autoscaling.maxReplicas may be at most 9 for workers of several pods: an autoscaler ignores changes of 10%%, so the other pods would not follow the first" $path) -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{- /* Kubernetes adds 11 characters to a StatefulSet's name to make a label, which may have 63. */ -}}
{{- range include "kvrelay.workerSets" . | fromJsonArray -}}
{{- if gt (len .name) 52 -}}
{{- fail (printf "the name %q has more than 52 characters; shorten the key of moreModels.%s, or set fullnameOverride" .name .model.key) -}}
{{- end -}}
{{- end -}}
