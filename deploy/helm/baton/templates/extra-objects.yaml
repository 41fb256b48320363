{{- /* They are not templates, so that the braces of a Prometheus rule or a chat template stay as they are. */}}
{{- range deepCopy (.Values.extraObjects | default list) }}
{{- $metadata := .metadata }}
{{- with mergeOverwrite dict ($.Values.commonLabels | default dict) ($metadata.labels | default dict) }}
{{- $_ := set $metadata "labels" . }}
{{- end }}
---
{{ toYaml . }}
{{- end }}
