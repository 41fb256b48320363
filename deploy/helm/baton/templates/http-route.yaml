{{- with .Values.httpRoute }}
{{- if .enabled }}
{{- if not .parentRefs }}
{{- fail "httpRoute.enabled needs httpRoute.parentRefs, which name your Gateway" }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "baton.metadata" (list $ "") | nindent 2 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  parentRefs: {{- toYaml .parentRefs | nindent 4 }}
  {{- with .hostnames }}
  hostnames: {{- toYaml . | nindent 4 }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /}
      {{- /* It covers a whole stream. A Gateway's own default may be as short as 15 s. */}}
      {{- with dig "timeout" "0s" . }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
      backendRefs:
        - {name: {{ include "baton.name" $ }}, port: {{ int $.Values.service.port }}}
{{- end }}
{{- end }}
