{{/*
The models, as a JSON list. Each has the values of `model`, its key, its served name, its `lora`,
and its `prefill` and `decode` values. The first model's key is empty.
*/}}
{{- define "kvrelay.models" -}}
{{- $values := .Values -}}
{{- $first := deepCopy $values.model -}}
{{- $_ := set $first "key" "" -}}
{{- range $name := list "lora" "prefill" "decode" -}}
{{- $_ := set $first $name (get $values $name | default dict) -}}
{{- end -}}
{{- $models := list $first -}}
{{- range $key, $given := $values.moreModels -}}
{{- if $given -}}
{{- $model := include "kvrelay.overlay" (list (pick $first "startupSeconds") $given) | fromJson -}}
{{- $_ := set $model "key" $key -}}
{{- $_ := set $model "cache" (include "kvrelay.overlay" (list $first.cache $given.cache) | fromJson) -}}
{{- $_ := set $model "lora" (include "kvrelay.overlay" (list (pick $first.lora "memory") $given.lora) | fromJson) -}}
{{- range $role := list "prefill" "decode" -}}
{{- $inherited := get $values $role -}}
{{- $changes := get $given $role | default dict -}}
{{- $own := include "kvrelay.overlay" (list (omit $inherited "env") $changes) | fromJson -}}
{{- $_ := set $own "autoscaling" (include "kvrelay.overlay" (list $inherited.autoscaling $changes.autoscaling) | fromJson) -}}
{{- $_ := set $model $role $own -}}
{{- end -}}
{{- $models = append $models $model -}}
{{- end -}}
{{- end -}}
{{- range $models -}}
{{- $_ := set . "served" (.servedName | default .name) -}}
{{- end -}}
{{ toJson $models }}
{{- end }}

{{/* Takes a list of maps, and gives one as JSON. Unlike `merge`, it lets 0, false and {} replace. */}}
{{- define "kvrelay.overlay" -}}
{{- $all := dict -}}
{{- range $map := . -}}
{{- range $name, $value := $map -}}
{{- $_ := set $all $name $value -}}
{{- end -}}
{{- end -}}
{{ toJson $all }}
{{- end }}

{{/*
The pools, as a JSON list. A pool is one model's workers of one role. It has:
  role, model, own   its role, its entry of kvrelay.models, and that entry's values for the role
  path               where the user gives those values
  component, name    its label, and the name of its objects
  ranks, ranksPerPod the processes in one worker, and in one pod
  firstRanks         the first rank in each of one worker's pods
Selectors cannot change, so only a component of their own keeps further models out of the first's.
*/}}
{{- define "kvrelay.pools" -}}
{{- $pools := list -}}
{{- range $model := include "kvrelay.models" . | fromJsonArray -}}
{{- range $role := list "prefill" "decode" -}}
{{- $own := get $model $role -}}
{{- $component := list $model.key $role | compact | join "-" -}}
{{- $ranks := mul $own.pipelineParallelSize $own.tensorParallelSize | int -}}
{{- $perPod := $own.ranksPerPod | default $own.tensorParallelSize | int -}}
{{- $pools = append $pools (dict
  "role" $role "model" $model "own" $own
  "path" (empty $model.key | ternary $role (printf "moreModels.%s.%s" $model.key $role))
  "component" $component "name" (printf "%s-%s" (include "kvrelay.name" $) $component)
  "ranks" $ranks "ranksPerPod" $perPod "firstRanks" (untilStep 0 $ranks $perPod)
) -}}
{{- end -}}
{{- end -}}
{{ toJson $pools }}
{{- end }}

{{/* The workers' StatefulSets, as a JSON list of pools with a rank, its name, and rank 0's as leader. */}}
{{- define "kvrelay.workerSets" -}}
{{- $sets := list -}}
{{- range $pool := include "kvrelay.pools" . | fromJsonArray -}}
{{- range $rank := $pool.firstRanks -}}
{{- $name := empty $rank | ternary $pool.name (printf "%s-rank%d" $pool.name (int $rank)) -}}
{{- $own := dict "rank" $rank "name" $name "leader" $pool.name -}}
{{- $sets = append $sets (include "kvrelay.overlay" (list $pool $own) | fromJson) -}}
{{- end -}}
{{- end -}}
{{ toJson $sets }}
{{- end }}
