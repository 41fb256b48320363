{{- if .Values.networkPolicy.enabled }}
{{- $proxy := list (dict "podSelector" (dict "matchLabels" (include "baton.selector" (list $ "proxy") | fromYaml))) }}
{{- $others := dict "clients" .Values.networkPolicy.clients "monitoring" .Values.networkPolicy.monitoring "proxy" $proxy }}

{{- /* For each part, who may reach which of its ports. */}}
{{- $doors := dict "clients" (list 8000) "monitoring" (list 9000) "proxy" (list 9000) }}
{{- $policies := list (dict "part" (list $ "proxy") "peers" $others "doors" $doors) }}
{{- range $model := include "baton.models" $ | fromJsonArray }}
{{- $peers := deepCopy $others }}
{{- $offloaders := dict }}
{{- range $pool := $model.pools }}
{{- $labels := include "baton.selector" (list $ $pool.role $model.key) | fromYaml }}
{{- $_ := set $peers $pool.role (list (dict "podSelector" (dict "matchLabels" $labels))) }}
{{- if $pool.offloads }}
{{- $_ := set $offloaders $pool.role (list 5555) }}
{{- end }}

{{- /* Ports are listed one by one where they can be, since some network plug-ins ignore the end of a range. */}}
{{- $events := list }}
{{- $control := list }}
{{- $data := list }}
{{- range $rank := until (int $pool.ranks.dataParallel) }}
{{- if $.Values.kvEvents }}
{{- $events = append $events (add 5557 $rank) }}
{{- end }}
{{- if eq $pool.connector "nixl" }}
{{- $data = append $data (add 5600 $rank) }}
{{- else }}
{{- /* A control port, and then a port for each worker. */}}
{{- range $workers := $pool.ranks.worldSizes }}
{{- $port := add 5600 (mul $rank (add1 $workers)) }}
{{- $control = append $control $port | uniq }}
{{- range $worker := until (int $workers) }}
{{- $data = append $data (add $port 1 $worker) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if eq $pool.connector "nixl" }}
{{- /* Over TCP, UCX listens on both sides, on any of Linux's ephemeral ports. */}}
{{- $data = append $data (list 32768 60999) }}
{{- end }}

{{- $doors := dict "proxy" (concat $events $pool.ranks.httpPorts $control) "monitoring" $pool.ranks.httpPorts }}
{{- /* Any engine may fetch a prefix from any other of its model. */}}
{{- range $model.pools }}
{{- $_ := set $doors .role (concat $control $data | uniq) }}
{{- end }}
{{- $policies = append $policies (dict "part" (list $ $pool.role $model.key) "peers" $peers "doors" $doors) }}
{{- end }}
{{- if and $offloaders $model.lmcache.shared }}
{{- $policies = append $policies (dict "part" (list $ "lmcache" $model.key) "peers" $peers "doors" $offloaders) }}
{{- end }}
{{- end }}

{{- range $policy := $policies }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" $policy.part | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" $policy.part | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $caller, $ports := $policy.doors }}
    {{- /* A rule that names no peer admits anyone, which is meant only for clients. */}}
    {{- if or (get $policy.peers $caller) (eq $caller "clients") }}
    - ports:
        {{- range $ports }}
        {{- if kindIs "slice" . }}
        - {protocol: TCP, port: {{ first . }}, endPort: {{ last . }}}
        {{- else }}
        - {protocol: TCP, port: {{ int . }}}
        {{- end }}
        {{- end }}
      {{- with get $policy.peers $caller }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
