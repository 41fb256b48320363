{{- /* It lacks the admin port, so that no load balancer or Ingress can expose that. */ -}}
apiVersion: v1
kind: Service
metadata:
  {{- include "baton.metadata" (list . "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "baton.selector" (list . "proxy") | nindent 4 }}
  ports:
    - {name: http, port: {{ int .Values.service.port }}, targetPort: http}
