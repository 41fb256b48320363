{{- $budgets := list (list $ "proxy" "" .Values.proxy) }}
{{- range $model := include "baton.models" $ | fromJsonArray }}
{{- range $model.pools }}
{{- $budgets = append $budgets (list $ .role $model.key .) }}
{{- end }}
{{- end }}
{{- range $budgets }}
{{- $part := initial . }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: {{ toJson (last .).maxUnavailable }}
  {{- /* Or an engine that is compiling, or cannot start, would hold up its node's drain. */}}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
{{- end }}
