{{- if .Values.podMonitor.enabled }}
{{- $metadata := include "baton.metadata" (list . "") | fromYaml }}
{{- $_ := set $metadata "labels" (merge (deepCopy .Values.podMonitor.labels) $metadata.labels) }}
{{- $selector := include "baton.selector" (list . "") | fromYaml }}
{{- $hasNamedModels := false }}
{{- $ports := list "admin" }}
{{- range $model := include "baton.models" $ | fromJsonArray }}
{{- $hasNamedModels = or $hasNamedModels $model.key }}
{{- range $model.pools }}
{{- range .ranks.httpPorts }}
{{- $ports = append $ports (include "baton.portName" .) | uniq }}
{{- end }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    {{- if $hasNamedModels }}
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [baton, baton-model]}
    {{- $_ := unset $selector "app.kubernetes.io/name" }}
    {{- end }}
    matchLabels: {{- toYaml $selector | nindent 6 }}
  podMetricsEndpoints:
    {{- range $port := $ports }}
    - port: {{ $port }}
      path: /metrics
      interval: {{ quote $.Values.podMonitor.interval }}
      {{- /* The proxy's series about a pool have a `role` of their own, which must stay. */}}
      honorLabels: true
      relabelings:
        - action: replace
          sourceLabels: [__meta_kubernetes_pod_label_app_kubernetes_io_component]
          targetLabel: role
    {{- end }}
{{- end }}
