{{- if .Values.networkPolicy.enabled }}
{{- $peers := dict "clients" .Values.networkPolicy.clients "monitoring" .Values.networkPolicy.monitoring }}
{{- $roles := include "baton.roles" $ | fromJsonArray }}
{{- range $component := prepend $roles "proxy" }}
{{- $labels := include "baton.selector" (list $ $component) | fromYaml }}
{{- $_ := set $peers $component (list (dict "podSelector" (dict "matchLabels" $labels))) }}
{{- end }}

{{- /* For each component, who may reach which of its ports. */}}
{{- $http := dict "proxy" (list 8000 | concat (ternary (list 5557) list .Values.kvEvents)) "monitoring" (list 8000) }}
{{- $doors := dict "proxy" (dict "clients" (list 8000) "monitoring" (list 9000) "proxy" (list 9000)) }}
{{- $offloaders := dict }}
{{- range $role := $roles }}
{{- /*
Each data-parallel copy has a control port, and then a port for each rank. They are listed one by
one, since some network plug-ins ignore the end of a range.
*/}}
{{- $pool := include "baton.pool" (list $ $role) | fromJson }}
{{- $control := list }}
{{- $data := list }}
{{- range $ranks := $pool.layouts }}
{{- range $copy := until (int $pool.copies) }}
{{- $port := add 5600 (mul $copy (add1 $ranks)) }}
{{- $control = append $control $port | uniq }}
{{- range $rank := until (int $ranks) }}
{{- $data = append $data (add $port 1 $rank) }}
{{- end }}
{{- end }}
{{- end }}
{{- $callers := dict "proxy" (concat $http.proxy $control) "monitoring" $http.monitoring }}
{{- /* Any engine may fetch a prefix from any other. */}}
{{- range $roles }}
{{- $_ := set $callers . (concat $control $data | uniq) }}
{{- end }}
{{- $_ := set $doors $role $callers }}
{{- if ne $role "decode" }}
{{- $_ := set $offloaders $role (list 5555) }}
{{- end }}
{{- end }}
{{- if and .Values.lmcache.enabled .Values.lmcache.shared }}
{{- $_ := set $doors "lmcache" $offloaders }}
{{- end }}

{{- range $component, $callers := $doors }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "baton.selector" (list $ $component) | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $caller, $ports := $callers }}
    {{- /* A rule that names no peer admits anyone, which is meant only for clients. */}}
    {{- if or (get $peers $caller) (eq $caller "clients") }}
    - ports:
        {{- range $ports }}
        - {protocol: TCP, port: {{ . }}}
        {{- end }}
      {{- with get $peers $caller }}
      from: {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- end }}
    {{- end }}
{{- end }}
{{- end }}
