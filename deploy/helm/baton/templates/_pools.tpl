{{/*
Takes (list model role layers), where each layer of settings changes those before it. Gives the
pool's settings as JSON, with its `role`, its `ranks`, its `servedNames` and whether it `offloads`.
*/}}
{{- define "baton.pool" -}}
{{- $model := index . 0 }}
{{- $role := index . 1 }}
{{- $whose := printf "%sthe %s pool's" $model.where $role }}
{{- $pool := dict "role" $role "vllmFlags" list "env" dict "connector" "baton" }}
{{- range $layer := last . }}
{{- range $key, $value := $layer }}
{{- if eq $key "vllmFlags" }}
{{- $_ := set $pool $key (concat $pool.vllmFlags $value | default list) }}
{{- else if eq $key "env" }}
{{- range $name, $text := $value }}
{{- $_ := set $pool.env $name $text }}
{{- end }}
{{- else }}
{{- $_ := set $pool $key $value }}
{{- end }}
{{- end }}
{{- end }}

{{- include "baton.refuse" (list (printf "%s vllmFlags" $whose) $pool.vllmFlags (dict
  "--host" "an engine listens on its pod's address"
  "--port" "the probes, the proxy and the NetworkPolicy expect 8000"
  "--model" "set model"
  "--api-key" "put it in the Secret, and set secret.engineKeyKey"
  "--shutdown-timeout" "set drainSecs"
  "--kv-transfer-config" "the chart sets up the connector; set engines.connector"
  "--kv-events-config" "set kvEvents"
)) }}
{{- include "baton.refuse" (list (printf "%s env" $whose) (keys $pool.env | sortAlpha) (dict
  "TZ" "both pools need the same one; set timeZone"
  "VLLM_HOST_IP" "it is the pod's address"
  "VLLM_API_KEY" "put it in the Secret, and set secret.engineKeyKey"
  "BATON_KV_SECRET" "put it in the Secret"
  "BATON_MODEL" "set model"
  "BATON_NPUS" "set npus"
  "BATON_CONNECTOR" "set engines.connector"
  "BATON_KV_PORT" "the NetworkPolicy expects 5600"
  "VLLM_NIXL_SIDE_CHANNEL_PORT" (ternary "the NetworkPolicy expects 5600" "" (eq $pool.connector "nixl"))
  "BATON_WEIGHTS_ID" (ternary "" "weightsId is set too" (empty $model.weightsId))
  "BATON_DRAIN_SECS" "set drainSecs"
  "BATON_OFFLOAD_GB" "set lmcache.memoryGb"
  "BATON_OFFLOAD_DIR" "set lmcache.disk"
  "BATON_OFFLOAD_DISK_GB" "set lmcache.disk.gb"
)) }}
{{- $hasOwnServer := hasKey $pool.env "BATON_OFFLOAD_SERVER" }}
{{- if and $hasOwnServer (or $model.lmcache.enabled (eq $role "decode")) }}
{{- fail (printf "%sBATON_OFFLOAD_SERVER belongs in prefill.env alone, or both.env, and without lmcache.enabled" $model.where) }}
{{- end }}
{{- if and (eq $pool.connector "nixl") (or $model.lmcache.enabled $hasOwnServer) }}
{{- fail (printf "%s connector is nixl, which cannot offload to LMCache; %s, or use the connector baton" $whose (ternary "leave out BATON_OFFLOAD_SERVER" "set lmcache.enabled to false" $hasOwnServer)) }}
{{- end }}
{{- if and (eq $pool.connector "nixl") (or $model.weightsId $pool.env.BATON_WEIGHTS_ID) }}
{{- fail (printf "%s connector is nixl, which takes no weightsId; it tells weights apart by `model` alone, so give new weights a new path" $whose) }}
{{- end }}
{{- $_ := set $pool "offloads" (and $model.lmcache.enabled (ne $role "decode")) }}

{{- $_ := set $pool "ranks" (include "baton.ranks" (list $whose $pool) | fromJson) }}
{{- /* `baton engine` drops the slashes at the end of a folder's name. */}}
{{- $name := regexReplaceAll "(.)/+$" $model.model "${1}" }}
{{- $_ := set $pool "servedNames" ((include "baton.vllmOptions" $pool.vllmFlags | fromJson).servedNames | default (list $name)) }}
{{- toJson $pool }}
{{- end }}

{{/*
Takes a pool. Gives it again as JSON, with what its NPUs and its network device add to its
resources, annotations and capabilities, and with the pod's `resourceClaims`.
*/}}
{{- define "baton.withDevices" -}}
{{- $pool := deepCopy . }}
{{- $limits := $pool.resources.limits | default dict }}
{{- $claims := list }}
{{- if $pool.npuClaimTemplate }}
{{- $claims = append $claims (dict "name" "npus" "resourceClaimTemplateName" $pool.npuClaimTemplate) }}
{{- else if $pool.npus }}
{{- $_ := set $limits $pool.npuResource (int $pool.npus) }}
{{- end }}
{{- /* One claim may have both kinds of device, which is how they get onto one NUMA node. */}}
{{- if and $pool.nicClaimTemplate (ne $pool.nicClaimTemplate $pool.npuClaimTemplate) }}
{{- $claims = append $claims (dict "name" "nic" "resourceClaimTemplateName" $pool.nicClaimTemplate) }}
{{- end }}
{{- if $pool.nicResource }}
{{- /* One, unless `resources` asks for more. */}}
{{- $asked := dig "requests" $pool.nicResource 1 $pool.resources }}
{{- $_ := set $limits $pool.nicResource (dig $pool.nicResource $asked $limits) }}
{{- end }}
{{- with $limits }}
{{- $_ := set $pool.resources "limits" . }}
{{- end }}
{{- range $claims }}
{{- $_ := set $pool.resources "claims" (append ($pool.resources.claims | default list) (pick . "name")) }}
{{- end }}
{{- $_ := set $pool "resourceClaims" $claims }}

{{- with $pool.nicNetwork }}
{{- $annotation := "k8s.v1.cni.cncf.io/networks" }}
{{- if hasKey $pool.podAnnotations $annotation }}
{{- fail (printf "nicNetwork and podAnnotations both set %s; name all networks in one of them" $annotation) }}
{{- end }}
{{- $_ := set $pool.podAnnotations $annotation . }}
{{- end }}

{{- /* RDMA pins the memory that it registers. A pod cannot raise its memlock limit, but this lifts it. */}}
{{- if and (or $pool.nicClaimTemplate $pool.nicResource $pool.nicNetwork) (dig "nicLocksMemory" true $pool) }}
{{- $added := append (dig "capabilities" "add" list ($pool.securityContext | default dict)) "IPC_LOCK" | uniq }}
{{- $_ := set $pool "securityContext" (merge (dict "capabilities" (dict "add" $added)) ($pool.securityContext | default dict)) }}
{{- end }}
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
