{{/*
The models that run, as a JSON list. Each has its values, filled in from the top level, and:

  key      its name in `models`; empty for the top-level model, whose objects have the short names
  title    what an error calls it
  where    how an error about its values begins
  pools    its pools, as "baton.pool" gives them, with those that lend KV first
  targets  only its own, since the proxy has the top level's

`helm upgrade --reuse-values` brings no new defaults, so no template may count on a value that the
schema does not require.
*/}}
{{- define "baton.models" -}}
{{- $top := .Values }}
{{- $models := list }}
{{- $topEntry := "" }}
{{- range $key, $own := $top.models }}
{{- include "baton.checkModelKey" (list $ $key) }}
{{- if not (or $own.model $top.model) }}
{{- fail (printf "models.%s needs a model, since the top level has none to inherit" $key) }}
{{- end }}
{{- $isEnabled := dig "enabled" true $own }}
{{- /* Or a misspelt --set models.NAME.enabled=false would delete the top-level model's engines. */}}
{{- if not (or $isEnabled $own.model) }}
{{- fail (printf "models.%s is disabled and names no model; check its name, or to stop the top-level model, give it the model %q" $key $top.model) }}
{{- end }}
{{- $flags := list }}
{{- range list "engines" "prefill" "both" "decode" }}
{{- $flags = concat $flags (dig . "vllmFlags" list $own) }}
{{- end }}
{{- $isRenamed := hasKey (include "baton.vllmOptions" $flags | fromJson) "servedNames" }}
{{- $isTop := or (not $own.model) (and (eq $own.model ($top.model | default "")) (not $isRenamed)) }}
{{- if and $isTop $topEntry }}
{{- fail (printf "models.%s and models.%s both stand for the top-level model, %q; give one of them another model, or that model and a --served-model-name" $topEntry $key $top.model) }}
{{- else if $isTop }}
{{- $topEntry = $key }}
{{- end }}
{{- if $isEnabled }}
{{- $models = append $models (include "baton.model" (list $top $own (ternary "" $key $isTop) $key) | fromJson) }}
{{- end }}
{{- end }}
{{- if and (not $topEntry) (or $top.model (not $top.models)) }}
{{- $models = prepend $models (include "baton.model" (list $top dict "" "") | fromJson) }}
{{- end }}
{{- if and $top.weightsId $top.models (not $top.model) }}
{{- fail "weightsId names the weights of the top-level model, and there is none; move it into an entry of models" }}
{{- end }}
{{- if not $models }}
{{- fail "no entry of models is enabled, so nothing would be served" }}
{{- end }}
{{- include "baton.checkModels" (list $top $models) }}
{{- toJson $models }}
{{- end }}

{{/* Takes (list top own key entry), where `entry` is the name of `own` in `models`, if it has one. */}}
{{- define "baton.model" -}}
{{- $top := index . 0 }}
{{- $own := index . 1 }}
{{- $entry := index . 3 }}
{{- $model := dict
  "key" (index . 2)
  "title" (ternary "the top-level model" (printf "models.%s" $entry) (empty $entry))
  "where" (ternary "" (printf "in models.%s, " $entry) (empty $entry))
  "model" ($own.model | default $top.model | default "HuggingFaceTB/SmolLM2-135M-Instruct")
  "targets" ($own.targets | default dict)
}}
{{- /* An id is inherited only with the weights that it names. */}}
{{- $hasTopWeights := has $own.model (list nil $top.model) }}
{{- $_ := set $model "weightsId" (dig "weightsId" (ternary $top.weightsId "" $hasTopWeights) $own) }}
{{- range list "drainSecs" "timeZone" }}
{{- $_ := set $model . (get $own . | default (get $top .)) }}
{{- end }}
{{- range list "weights" "compileCache" "lmcache" "autoscaling" }}
{{- $_ := set $model . (include "baton.overlay" (list (get $top .) (get $own . | default dict)) | fromJson) }}
{{- end }}
{{- if and $model.weights.readOnly (not (or $model.weights.claim $model.weights.hostPath)) }}
{{- fail (printf "%sweights.readOnly needs weights.claim or weights.hostPath" $model.where) }}
{{- end }}

{{- $roles := $own.pools | default $top.pools | default (list "prefill" "decode") }}
{{- if not (or (has "both" $roles) (eq (len $roles) 2)) }}
{{- fail (printf "%spools must have both, or else prefill and decode" $model.where) }}
{{- end }}
{{- $pools := list }}
{{- range $role := list "prefill" "both" "decode" }}
{{- if has $role $roles }}
{{- $layers := list $top.engines (get $top $role) $own.engines (get $own $role) | compact }}
{{- $pools = append $pools (include "baton.pool" (list $model $role $layers) | fromJson) }}
{{- else if dig "autoscaling" $role "maxReplicas" 0 $own }}
{{- fail (printf "%sautoscaling.%s has maxReplicas, but pools lacks %s" $model.where $role $role) }}
{{- end }}
{{- end }}
{{- $first := first $pools }}
{{- range $pools }}
{{- if ne .connector $first.connector }}
{{- fail (printf "%sthe %s pool's connector is %s and the %s pool's is %s, so no KV could cross; set it once, in engines.connector" $model.where $first.role $first.connector .role .connector) }}
{{- end }}
{{- end }}
{{- toJson (set $model "pools" $pools) }}
{{- end }}

{{/* Takes (list inherited own), of one value such as `lmcache`. Gives the first, changed by the second. */}}
{{- define "baton.overlay" -}}
{{- $result := deepCopy (first .) }}
{{- if or (last .).claim (last .).hostPath }}
{{- /* Or an inherited claim would win over the model's own path. */}}
{{- $_ := set (set $result "claim" "") "hostPath" "" }}
{{- end }}
{{- range $key, $value := last . }}
{{- if has $key (list "disk" "prefill" "decode" "both") }}
{{- $value = include "baton.overlay" (list (get $result $key | default dict) $value) | fromJson }}
{{- end }}
{{- $_ := set $result $key $value }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{/* Takes (list $ key). The key is a label's value, and a part of a Service's name. */}}
{{- define "baton.checkModelKey" -}}
{{- $key := last . }}
{{- if not (regexMatch "^[a-z0-9]([a-z0-9-]*[a-z0-9])?$" $key) }}
{{- fail (printf "the name %q in models also names Kubernetes objects, so it may have only lower-case letters, digits and dashes between them; the model's own name goes in its `model`" $key) }}
{{- end }}
{{- $room := sub 63 (len (printf "%s--prefill" (include "baton.name" (first .)))) }}
{{- if gt (len $key) $room }}
{{- fail (printf "the name %q in models is too long: it has %d characters, and this release's name leaves room for %d" $key (len $key) $room) }}
{{- end }}
{{- end }}

{{/* Takes (list top models), and fails on what no single model shows. */}}
{{- define "baton.checkModels" -}}
{{- $servers := dict }}
{{- $named := dict }}
{{- $roles := list }}
{{- range $model := last . }}
{{- range $pool := $model.pools }}
{{- $roles = append $roles $pool.role }}
{{- /* The proxy ignores a name's case. */}}
{{- range $pool.servedNames }}
{{- $other := get $servers (lower .) | default $model.title }}
{{- if ne $other $model.title }}
{{- fail (printf "%s and %s both serve the name %q, by which clients choose a model; give each a --served-model-name of its own in its vllmFlags" $other $model.title .) }}
{{- end }}
{{- $_ := set $servers (lower .) $model.title }}
{{- end }}
{{- with $model.weightsId | default $pool.env.BATON_WEIGHTS_ID }}
{{- $other := get $named (toJson .) | default $model }}
{{- if ne $other.model $model.model }}
{{- fail (printf "%s and %s have the same weights id, %s, so the KV of one could be taken for the other's; give each its own weightsId" $other.title $model.title (toJson .)) }}
{{- end }}
{{- $_ := set $named (toJson .) $model }}
{{- end }}
{{- end }}
{{- end }}
{{- range $role := list "prefill" "both" "decode" }}
{{- if and (not (has $role $roles)) (dig $role "maxReplicas" 0 (first $).autoscaling) }}
{{- fail (printf "autoscaling.%s has maxReplicas, but pools lacks %s" $role $role) }}
{{- end }}
{{- end }}
{{- end }}
