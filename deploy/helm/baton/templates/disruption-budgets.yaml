{{- range $component := prepend (include "baton.roles" $ | fromJsonArray) "proxy" }}
{{- $settings := $.Values.proxy }}
{{- if ne $component "proxy" }}
{{- $settings = include "baton.pool" (list $ $component) | fromJson }}
{{- end }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" (list $ $component) | nindent 2 }}
spec:
  maxUnavailable: {{ toJson $settings.maxUnavailable }}
  {{- /* Or an engine that is compiling, or cannot start, would hold up its node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "baton.selector" (list $ $component) | nindent 6 }}
{{- end }}
