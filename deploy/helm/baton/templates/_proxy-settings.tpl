{{/*
Takes (list $ models config). Gives, as JSON, the `flags` and the `env` that the chart passes to the
proxy, and the Secret's `keys` that it mounts.

The proxy prefers a flag to a variable, and both to its file, so what the chart passes would hide
the user's own setting. The chart therefore leaves out what is only its default, and fails on any
other difference.
*/}}
{{- define "baton.proxySettings" -}}
{{- $root := index . 0 }}
{{- $models := index . 1 }}
{{- $values := $root.Values }}
{{- $secret := $values.secret }}
{{- $stopping := include "baton.stopping" $values | fromYaml }}

{{- /* Each has a name and a value, and either a `reason` that the user cannot change it, or none. */}}
{{- $wanted := list
  (dict "name" "host" "value" $values.proxy.host)
  (dict "name" "port" "value" 8000)
}}
{{- /* Prometheus then needs no key that could add engines. */}}
{{- $wanted = append $wanted (dict "name" "public-metrics" "value" true) }}
{{- $wanted = append $wanted (dict "name" "service-discovery" "value" true "reason" "it is how the proxy finds the chart's engines") }}

{{- $roles := list }}
{{- $application := "=baton" }}
{{- $modelTargets := list }}
{{- $servedNames := list }}
{{- range $model := $models }}
{{- if $model.key }}
{{- $application = " in (baton,baton-model)" }}
{{- end }}
{{- $targets := list }}
{{- range list $model.targets.firstTokenMs $model.targets.tokenGapMs }}
{{- $targets = append $targets (ternary "" (toJson .) (empty .)) }}
{{- end }}
{{- range $model.pools }}
{{- $roles = append $roles .role }}
{{- $servedNames = concat $servedNames .servedNames }}
{{- if compact $targets }}
{{- $modelTargets = append $modelTargets (printf "%s=%s" (first .servedNames) (join ":" $targets)) | uniq }}
{{- end }}
{{- end }}
{{- end }}
{{- range $role := uniq $roles }}
{{- $wanted = append $wanted (dict
  "name" (ternary "selector" (printf "%s-selector" $role) (eq $role "both"))
  "value" (printf "app.kubernetes.io/component=%s,app.kubernetes.io/instance=%s,app.kubernetes.io/name%s" $role $root.Release.Name $application)
  "reason" "it is how the proxy finds the chart's engines"
) }}
{{- end }}

{{- /* A target that is the proxy's own default, as those of values-two-way.yaml are, gives way. */}}
{{- range list (list "firstTokenMs" "first-token-target-ms" 2000) (list "tokenGapMs" "token-gap-target-ms" 250) }}
{{- $ms := dig (first .) 0 ($values.targets | default dict) | int }}
{{- $reason := printf "targets.%s is %d; set the target in only one of the two" (first .) $ms }}
{{- $wanted = append $wanted (dict "name" (index . 1) "value" $ms "reason" (ternary "" $reason (eq $ms (last .)))) }}
{{- end }}
{{- range $modelTargets }}
{{- $wanted = append $wanted (dict "name" "model-targets" "value" . "reason" "an entry of models has targets; set all models' targets there") }}
{{- end }}

{{- /* Or another model's engine would answer 404 while none of this one's is ready. */}}
{{- range ternary (uniq $servedNames) list (gt (len $models) 1) }}
{{- $wanted = append $wanted (dict "name" "expect-model" "value" .) }}
{{- end }}

{{- $wanted = concat $wanted (list
  (dict "name" "shutdown-delay-secs" "value" $stopping.notice)
  (dict "name" "drain-secs" "value" $stopping.drain)
  (dict "name" "kv-events" "value" $values.kvEvents)
  (dict "name" "otlp-traces-endpoint" "value" $values.otlpTracesEndpoint "reason" "otlpTracesEndpoint names another collector")
) }}

{{- /*
Keys are files, since the proxy reads those again. Variables name them and the admin port, so that
`baton check` finds both under `kubectl exec`.
*/}}
{{- $variables := list (dict "name" "admin-port" "value" 9000) }}
{{- if last . }}
{{- $variables = append $variables (dict "name" "config" "value" "/etc/baton/baton.yaml" "reason" "proxy.config is the settings file") }}
{{- end }}
{{- $keys := dict }}
{{- range $flag, $value := dict "api-key" "apiKeyKey" "admin-key" "adminKeyKey" "engine-api-key" "engineKeyKey" }}
{{- with get $secret $value }}
{{- $_ := set $keys $flag . }}
{{- $variables = append $variables (dict
  "name" (printf "%s-file" $flag)
  "value" (printf "/run/secrets/baton/%s" $flag)
  "reason" (printf "that key comes from the Secret, unless secret.%s is empty" $value)
) }}
{{- end }}
{{- end }}

{{- /* A Secret may lack an entry that no value names. A key file must exist, and a variable need not. */}}
{{- if not $secret.adminKeyKey }}
{{- $variables = append $variables (dict "name" "admin-key" "value" (dict "secretKeyRef" (dict "name" $secret.name "key" "admin-key" "optional" true))) }}
{{- end }}

{{- /*
A single replica has a peer too, in a rollout, but is spared the warning if it may have no key. This
is a variable, so that --peer in proxy.flags replaces it and an older image ignores it. The name has
no domain, since clusters differ in theirs, and the first that a pod searches is its namespace's.
*/}}
{{- if or $secret.adminKeyKey (ne (int $values.proxy.replicas) 1) }}
{{- $variables = append $variables (dict "name" "peer" "value" (printf "http://%s-peers:9000" (include "baton.name" $root))) }}
{{- end }}

{{- $own := include "baton.ownProxySettings" (list $values.proxy (last .)) | fromJson }}
{{- $result := dict "flags" list "env" dict "keys" $keys }}
{{- range $setting := concat $wanted $variables }}
{{- $text := toJson $setting.value | trimAll "\"" }}
{{- $clashes := get $own $setting.name | default list }}
{{- if not $setting.value }}
{{- else if $clashes }}
{{- range $clashes }}
{{- if and $setting.reason (ne (toJson .value | trimAll "\"") $text) }}
{{- fail (printf "%s cannot set %s: %s" .where .spelling $setting.reason) }}
{{- end }}
{{- end }}
{{- else if has $setting $variables }}
{{- $_ := set $result.env (printf "BATON_%s" (replace "-" "_" $setting.name | upper)) $setting.value }}
{{- else }}
{{- $flag := ternary $setting.name (printf "%s=%v" $setting.name $setting.value) (kindIs "bool" $setting.value) }}
{{- $_ := set $result "flags" (append $result.flags (printf "--%s" $flag)) }}
{{- end }}
{{- end }}
{{- toJson $result }}
{{- end }}

{{/*
Takes (list proxy config). Gives, as JSON, what proxy.env and proxy.config set: for each setting's
name, a list of its `where`, `spelling` and `value`. Fails on those that users may never set.
*/}}
{{- define "baton.ownProxySettings" -}}
{{- $proxy := first . }}
{{- $reasons := dict }}
{{- range $flag, $reason := dict
  "host" "set proxy.host"
  "port" "set service.port"
  "admin-host" "the probes and Prometheus reach it on the pod's address"
  "admin-port" "the probes and the NetworkPolicy expect 9000"
  "api-key" "put it in the Secret, and set secret.apiKeyKey"
  "admin-key" "put it in the Secret, and set secret.adminKeyKey"
  "engine-api-key" "put it in the Secret, and set secret.engineKeyKey"
  "drain-secs" "set drainSecs"
  "shutdown-delay-secs" "it follows from drainSecs"
  "kv-events" "set kvEvents, so that the engines publish them"
  "ssl-certfile" "the probes speak HTTP; end TLS at the Ingress or the Gateway"
}}
{{- $_ := set $reasons (printf "--%s" $flag) $reason }}
{{- $_ := set $reasons (printf "BATON_%s" (replace "-" "_" $flag | upper)) $reason }}
{{- end }}
{{- include "baton.refuse" (list "proxy.flags" $proxy.flags $reasons) }}
{{- include "baton.refuse" (list "proxy.env" (keys $proxy.env | sortAlpha) $reasons) }}

{{- $own := dict }}
{{- range $variable, $value := $proxy.env }}
{{- if regexMatch "^BATON_[A-Z_]+$" $variable }}
{{- $name := trimPrefix "BATON_" $variable | lower | replace "_" "-" }}
{{- $_ := set $own $name (list (dict "where" "proxy.env" "spelling" $variable "value" $value)) }}
{{- end }}
{{- end }}
{{- /* The proxy fills in ${NAME}, which is no YAML between braces. */}}
{{- $read := regexReplaceAllLiteral "\\$\\{\\w+\\}" (last . | default "") "x" | fromYaml }}
{{- with $read.Error }}
{{- fail (printf "proxy.config is not a YAML mapping: %s" .) }}
{{- end }}
{{- range $key, $value := $read }}
{{- $name := trim $key | lower | trimPrefix "--" | replace "_" "-" }}
{{- include "baton.refuse" (list "proxy.config" (list (printf "--%s" $name)) $reasons) }}
{{- $_ := set $own $name (append (get $own $name | default list) (dict "where" "proxy.config" "spelling" $name "value" $value)) }}
{{- end }}
{{- toJson $own }}
{{- end }}
