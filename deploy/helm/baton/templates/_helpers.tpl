{{/* Short enough that a pod's name keeps its component, which the autoscaler's queries match. */}}
{{- define "baton.name" -}}
{{- $name := ternary .Release.Name (printf "%s-baton" .Release.Name) (contains "baton" .Release.Name) -}}
{{- if not (regexMatch "^[a-z][a-z0-9-]*$" $name) -}}
{{- fail (printf "the release's name %q also names a Service, so it must begin with a letter and have no dot" .Release.Name) -}}
{{- end -}}
{{- if gt (len $name) 38 -}}
{{- printf "%s-%s" (trunc 31 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end }}

{{/*
The templates below take (list $ component), or (list $ component key) for a part of a model. An
empty component stands for the whole release, and an empty key for the top-level model.
*/}}
{{- define "baton.objectName" -}}
{{- rest . | reverse | compact | concat (list (include "baton.name" (first .))) | join "-" -}}
{{- end }}

{{/*
The top-level model's selectors name no model, and a Deployment's selector cannot change. The pods
of the other models therefore have another application name, which those selectors do not match.
*/}}
{{- define "baton.selector" -}}
{{- $key := index (append . "") 2 -}}
app.kubernetes.io/name: {{ ternary "baton" "baton-model" (empty $key) }}
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with index . 1 }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- with $key }}
baton/model: {{ quote . }}
{{- end }}
{{- end }}

{{- define "baton.metadata" -}}
{{- $root := first . -}}
name: {{ include "baton.objectName" . | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "baton.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  helm.sh/chart: {{ printf "%s-%s" $root.Chart.Name $root.Chart.Version | replace "+" "_" }}
  {{- range $label, $value := $root.Values.commonLabels }}
  {{- if regexMatch "^(app.kubernetes.io/(name|instance|component|version|managed-by)|helm.sh/chart|baton/model)$" $label }}
  {{- fail (printf "commonLabels cannot set %s, which the chart sets itself" $label) }}
  {{- end }}
  {{ quote $label }}: {{ quote $value }}
  {{- end }}
{{- end }}

{{/* Takes the pod's settings too, last. No chart version, or each new chart would restart engines. */}}
{{- define "baton.podMetadata" -}}
{{- $settings := last . -}}
{{- $selector := include "baton.selector" (initial .) -}}
{{- range $label, $_ := fromYaml $selector }}
{{- if hasKey $settings.podLabels $label }}
{{- fail (printf "podLabels cannot set %s, which the chart finds its pods by" $label) }}
{{- end }}
{{- end -}}
labels:
  {{- $selector | nindent 2 }}
  {{- with mergeOverwrite dict ((first .).Values.commonLabels | default dict) $settings.podLabels }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $settings.podAnnotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes (list $ settings): what every pod's spec has. */}}
{{- define "baton.podSpec" -}}
{{- $settings := last . -}}
{{- /* Or a Service named baton would set BATON_PORT, and one named vllm VLLM_PORT. */ -}}
enableServiceLinks: false
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- with $settings.podSecurityContext }}
securityContext: {{- toYaml . | nindent 2 }}
{{- end }}
{{- range $key := list "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" "resourceClaims" "initContainers" }}
{{- with get $settings $key }}
{{ toYaml (dict $key .) }}
{{- end }}
{{- end }}
{{- end }}

{{/*
A value as a container should see it. The kubelet would expand $(NAME) and halve $$, and toString
would write 1000000 as 1e+06.
*/}}
{{- define "baton.text" -}}
{{- ternary (toString .) (toJson .) (kindIs "string" .) | replace "$" "$$" | toJson -}}
{{- end }}

{{/* A map of variables as a container's `env`. A map among its values is a `valueFrom`. */}}
{{- define "baton.env" -}}
{{- range $name, $value := . }}
- name: {{ quote $name }}
  {{- if kindIs "map" $value }}
  valueFrom: {{- toYaml $value | nindent 4 }}
  {{- else }}
  value: {{ include "baton.text" $value }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "baton.volumeSource" -}}
{{- if .claim -}}
persistentVolumeClaim: {claimName: {{ quote .claim }}}
{{- else if .hostPath -}}
hostPath: {path: {{ quote .hostPath }}, type: {{ ternary "Directory" "DirectoryOrCreate" (eq (toString .readOnly) "true") }}}
{{- else -}}
emptyDir: {}
{{- end -}}
{{- end }}

{{/* Takes (list where given reasons), and fails if a flag or variable in `given` has a reason. */}}
{{- define "baton.refuse" -}}
{{- range $word := index . 1 }}
{{- $name := toString $word | splitList "=" | first }}
{{- if regexMatch "^-.*\\s" $name }}
{{- fail (printf "%s has %q as one word; write a flag and its value as two items, or join them with =" (first $) $word) }}
{{- end }}
{{- with get (last $) (ternary (replace "_" "-" $name) $name (hasPrefix "-" $name)) }}
{{- fail (printf "%s cannot set %s: %s" (first $) $name .) }}
{{- end }}
{{- end }}
{{- end }}

{{/*
Takes values or a model: the steps of stopping a pod, from drainSecs. For `notice` it still takes
requests: until every proxy or Service has seen it go, and a decode engine has got those whose
prefill was under way.
*/}}
{{- define "baton.stopping" -}}
{{- $drain := int .drainSecs -}}
{{- $notice := div $drain 4 | max 5 | min 30 -}}
drain: {{ $drain }}
notice: {{ $notice }}
grace: {{ add $notice $drain 15 }}
{{- end }}
