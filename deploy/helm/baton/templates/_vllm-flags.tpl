{{/*
Takes a list of vLLM's flags. Gives, as JSON, the words that follow each flag that the chart depends
on. As for vLLM, `_` stands for `-`, a flag may be abbreviated, and the last of two wins.
*/}}
{{- define "baton.vllmOptions" -}}
{{- $known := dict
  "--tensor-parallel-size" "tensor" "-tp" "tensor"
  "--pipeline-parallel-size" "pipeline" "-pp" "pipeline"
  "--prefill-context-parallel-size" "context" "-pcp" "context"
  "--data-parallel-size" "data" "-dp" "data"
  "--data-parallel-size-local" "local" "-dpl" "local"
  "--data-parallel-multi-port-external-lb" "multiPort" "-dpm" "multiPort"
  "--data-parallel-supervisor-port" "supervisorPort"
  "--served-model-name" "servedNames"
}}
{{- $found := dict }}
{{- $option := "" }}
{{- range . }}
{{- $word := ternary (toString .) (toJson .) (kindIs "string" .) }}
{{- if regexMatch "^-[^0-9]" $word }}
{{- $parts := regexSplit "=" $word 2 }}
{{- $flag := first $parts | replace "_" "-" }}
{{- $longer := list }}
{{- range $spelling, $name := $known }}
{{- if hasPrefix $flag $spelling }}
{{- $longer = append $longer $name }}
{{- end }}
{{- end }}
{{- $option = get $known $flag | default (ternary (first $longer) "" (eq (len $longer) 1)) }}
{{- if $option }}
{{- $_ := set $found $option (rest $parts) }}
{{- end }}
{{- else if $option }}
{{- $_ := set $found $option (append (get $found $option) $word) }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/*
Takes (list whose pool). Gives, as JSON, how one engine of the pool is laid out:

  dataParallel    its data-parallel ranks
  worldSizes      the numbers of workers that each of those may have
  httpPorts       one port for all of them, or one for each
  supervisorPort  with a port for each, where vLLM says whether all of them answer
  flags           what vLLM needs for that, and vllmFlags leave out
*/}}
{{- define "baton.ranks" -}}
{{- $whose := first . }}
{{- $pool := last . }}
{{- $options := include "baton.vllmOptions" $pool.vllmFlags | fromJson }}
{{- $sizes := dict "tensor" 1 "pipeline" 1 "context" 1 "data" 1 "local" 0 "supervisorPort" 9256 }}
{{- range $name, $words := omit $options "multiPort" "servedNames" }}
{{- $text := join " " $words | trim }}
{{- if not (regexMatch (ternary "^\\+?[0-9]{1,5}$" "^\\+?0*[1-9][0-9]{0,4}$" (eq $name "local")) $text) }}
{{- fail (printf "%s vllmFlags give %q as a parallel size or a port; write a positive whole number" $whose $text) }}
{{- end }}
{{- $_ := set $sizes $name (atoi $text) }}
{{- end }}
{{- $local := $sizes.local | default $sizes.data }}
{{- $world := mul $sizes.tensor $sizes.pipeline $sizes.context }}
{{- $needed := mul $world $local }}
{{- if and $pool.npus (not $pool.npuClaimTemplate) (lt (int $pool.npus) $needed) }}
{{- fail (printf "%s vllmFlags ask for %d ranks, and its npus is %d; each rank needs an NPU" $whose $needed (int $pool.npus)) }}
{{- end }}

{{- /* On REBEL or a GPU, an engine makes a rank of each device, unless it is given a tensor-parallel size. */}}
{{- $worlds := list $world }}
{{- if not (hasKey $options "tensor") }}
{{- $worlds = append $worlds (mul $world (max 1 (div $pool.npus $needed))) | uniq }}
{{- end }}
{{- $ranks := dict "dataParallel" (max $sizes.data $local) "worldSizes" $worlds "httpPorts" (list 8000) }}

{{- if hasKey $options "multiPort" }}
{{- if or (lt $local 2) (ne (mod $sizes.data $local) 0) }}
{{- fail (printf "%s vllmFlags ask for a port for each rank, with a --data-parallel-size of %d and %d in the pod; vLLM needs at least 2 in the pod, and a size that is a multiple of that" $whose $sizes.data $local) }}
{{- end }}
{{- $_ := set $ranks "httpPorts" (untilStep 8000 (add 8000 $local | int) 1) }}
{{- $_ := set $ranks "supervisorPort" $sizes.supervisorPort }}
{{- if not $sizes.local }}
{{- $_ := set $ranks "flags" (list (printf "--data-parallel-size-local=%d" $local)) }}
{{- end }}
{{- end }}
{{- toJson $ranks }}
{{- end }}

{{/* Takes one of an engine's HTTP ports. */}}
{{- define "baton.portName" -}}
engine{{ with sub . 8000 }}-{{ . }}{{ end }}
{{- end }}
