{{/*
The pools that run, as a JSON list with the engines that lend KV first. `helm upgrade --reuse-values`
brings no new defaults, so none of the values about two-way engines may be counted on.
*/}}
{{- define "baton.roles" -}}
{{- $given := .Values.pools | default (list "prefill" "decode") }}
{{- if not (or (has "both" $given) (eq (len $given) 2)) }}
{{- fail "pools must have both, or else prefill and decode" }}
{{- end }}
{{- $roles := list }}
{{- range list "prefill" "both" "decode" }}
{{- if has . $given }}
{{- $roles = append $roles . }}
{{- else if dig . "maxReplicas" 0 $.Values.autoscaling }}
{{- fail (printf "autoscaling.%s has maxReplicas, but pools lacks %s" . .) }}
{{- end }}
{{- end }}
{{- toJson $roles }}
{{- end }}

{{/* Takes (list $ role): the pool's settings as JSON, with `copies` and its possible `layouts` of ranks. */}}
{{- define "baton.pool" -}}
{{- $values := (first .).Values -}}
{{- $role := last . -}}
{{- $pool := deepCopy $values.engines -}}
{{- range $key, $value := get $values $role | default dict }}
{{- if eq $key "vllmFlags" }}
{{- $_ := set $pool $key (concat $pool.vllmFlags $value) }}
{{- else if eq $key "env" }}
{{- range $name, $text := $value }}
{{- $_ := set $pool.env $name $text }}
{{- end }}
{{- else }}
{{- $_ := set $pool $key $value }}
{{- end }}
{{- end }}

{{- include "baton.refuse" (list (printf "the %s pool's vllmFlags" $role) $pool.vllmFlags (dict
  "--host" "an engine listens on its pod's address"
  "--port" "the probes, the proxy and the NetworkPolicy expect 8000"
  "--model" "set model"
  "--api-key" "put it in the Secret, and set secret.engineKeyKey"
  "--shutdown-timeout" "set drainSecs"
  "--kv-transfer-config" "it would replace Baton's connector"
  "--kv-events-config" "set kvEvents"
)) }}
{{- include "baton.refuse" (list (printf "the %s pool's env" $role) (keys $pool.env | sortAlpha) (dict
  "TZ" "both pools need the same one; set timeZone"
  "VLLM_HOST_IP" "it is the pod's address"
  "VLLM_API_KEY" "put it in the Secret, and set secret.engineKeyKey"
  "BATON_KV_SECRET" "put it in the Secret"
  "BATON_MODEL" "set model"
  "BATON_NPUS" "set npus"
  "BATON_KV_PORT" "the NetworkPolicy expects 5600"
  "BATON_DRAIN_SECS" "set drainSecs"
  "BATON_OFFLOAD_GB" "set lmcache.memoryGb"
  "BATON_OFFLOAD_DIR" "set lmcache.disk"
  "BATON_OFFLOAD_DISK_GB" "set lmcache.disk.gb"
)) }}
{{- if and (hasKey $pool.env "BATON_OFFLOAD_SERVER") (or $values.lmcache.enabled (eq $role "decode")) }}
{{- fail "BATON_OFFLOAD_SERVER belongs in prefill.env alone, or both.env, and without lmcache.enabled" }}
{{- end }}

{{- $sizes := dict }}
{{- range $kind := list "tensor" "pipeline" "data" }}
{{- $pattern := printf " (--%s[-_]parallel[-_]size|-%sp)[ =][0-9]+" $kind (trunc 1 $kind) }}
{{- $found := regexFindAll $pattern (printf " %s" (join " " $pool.vllmFlags)) -1 }}
{{- $_ := set $sizes $kind (last $found | default "1" | regexFind "[0-9]+$" | atoi) }}
{{- end }}
{{- $_ := set $pool "ranks" (mul $sizes.tensor $sizes.pipeline) }}
{{- $_ := set $pool "copies" $sizes.data }}
{{- $needed := mul $pool.ranks $pool.copies }}
{{- if and $pool.npus (not $pool.npuClaimTemplate) (lt (int $pool.npus) $needed) }}
{{- fail (printf "the %s pool's vllmFlags ask for %d ranks, and its npus is %d; each rank needs an NPU" $role $needed (int $pool.npus)) }}
{{- end }}
{{- /* On REBEL or a GPU, an engine makes a rank of each device, unless it is given a tensor-parallel size. */}}
{{- $layouts := list $pool.ranks }}
{{- if not (regexMatch " (--tensor[-_]parallel[-_]size|-tp)[ =]" (printf " %s" (join " " $pool.vllmFlags))) }}
{{- $layouts = append $layouts (mul $pool.ranks (max 1 (div $pool.npus $needed))) }}
{{- end }}
{{- $_ := set $pool "layouts" (uniq $layouts) }}
{{- toJson $pool }}
{{- end }}

{{/* LMCache's size and folder, as `baton engine` and `baton offload-server` both take them. */}}
{{- define "baton.offloadFlags" -}}
- --offload-gb={{ toJson .memoryGb }}
{{- if or .disk.claim .disk.hostPath }}
- --offload-dir=/kv
{{- with .disk.gb }}
- --offload-disk-gb={{ toJson . }}
{{- end }}
{{- else if .disk.gb }}
{{- fail "lmcache.disk.gb limits a folder; set lmcache.disk.claim or lmcache.disk.hostPath" }}
{{- end }}
{{- end }}
