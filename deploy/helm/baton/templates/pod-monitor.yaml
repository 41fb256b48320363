{{- if .Values.podMonitor.enabled }}
{{- $metadata := include "baton.metadata" (list . "") | fromYaml }}
{{- $_ := set $metadata "labels" (merge (deepCopy .Values.podMonitor.labels) $metadata.labels) }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- toYaml $metadata | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "baton.selector" (list . "") | nindent 6 }}
  podMetricsEndpoints:
    {{- range $port := list "admin" "engine" }}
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
