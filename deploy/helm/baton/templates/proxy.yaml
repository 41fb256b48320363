{{- $proxy := deepCopy .Values.proxy }}
{{- $secret := .Values.secret }}
{{- $stopping := include "baton.stopping" .Values | fromYaml }}
{{- $selector := include "baton.selector" (list . "proxy") }}
{{- $models := include "baton.models" . | fromJsonArray }}

{{- $config := $proxy.config }}
{{- if $config }}
{{- $config = ternary $config (toYaml $config) (kindIs "string" $config) }}
{{- else if $proxy.configSecret }}
{{- fail "proxy.configSecret holds the files that proxy.config names; set that too" }}
{{- end }}
{{- $settings := include "baton.proxySettings" (list . $models $config) | fromJson }}
{{- $env := mergeOverwrite $proxy.env $settings.env }}
{{- $keys := $settings.keys }}

{{- /* A proxy is not ready before an engine is. */}}
{{- $startupSecs := 0 }}
{{- range $models }}
{{- $startupSecs = max $startupSecs (last .pools).startupSecs }}
{{- end }}

{{- if not $proxy.topologySpreadConstraints }}
{{- $_ := set $proxy "topologySpreadConstraints" (list (dict
  "maxSkew" 1
  "topologyKey" "kubernetes.io/hostname"
  "whenUnsatisfiable" "ScheduleAnyway"
  "labelSelector" (dict "matchLabels" (fromYaml $selector))
)) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" (list . "proxy") | nindent 2 }}
spec:
  replicas: {{ int $proxy.replicas }}
  progressDeadlineSeconds: {{ add $startupSecs $stopping.grace 600 }}
  strategy:
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" (list . "proxy" $proxy) | nindent 6 }}
    spec:
      {{- include "baton.podSpec" (list . $proxy) | nindent 6 }}
      serviceAccountName: {{ include "baton.name" . }}-proxy
      terminationGracePeriodSeconds: {{ int $stopping.grace }}
      containers:
        - name: proxy
          image: {{ quote $proxy.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - serve
            {{- range concat $settings.flags $proxy.flags }}
            - {{ include "baton.text" . }}
            {{- end }}
          env: {{- include "baton.env" $env | trim | nindent 12 }}
          {{- with $proxy.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: admin, containerPort: 9000}
          startupProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /readiness, port: admin}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 3
          livenessProbe:
            httpGet: {path: /health, port: admin}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
            terminationGracePeriodSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $proxy.resources | nindent 12 }}
          {{- with $proxy.securityContext }}
          securityContext: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- if or $keys $config $proxy.volumeMounts }}
          volumeMounts:
            {{- if $config }}
            - {name: baton-config, mountPath: /etc/baton, readOnly: true}
            {{- end }}
            {{- if $keys }}
            - {name: secrets, mountPath: /run/secrets/baton, readOnly: true}
            {{- end }}
            {{- with $proxy.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
      {{- if or $keys $config $proxy.volumes }}
      volumes:
        {{- if $config }}
        - name: baton-config
          projected:
            sources:
              - configMap: {name: {{ include "baton.name" . }}-proxy}
              {{- with $proxy.configSecret }}
              - secret: {name: {{ quote . }}}
              {{- end }}
        {{- end }}
        {{- if $keys }}
        - name: secrets
          secret:
            secretName: {{ quote $secret.name }}
            items:
              {{- range $flag, $key := $keys }}
              - {key: {{ quote $key }}, path: {{ $flag }}}
              {{- end }}
        {{- end }}
        {{- with $proxy.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- end }}
{{- if $config }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "baton.metadata" (list . "proxy") | nindent 2 }}
data:
  baton.yaml: {{ toJson $config }}
{{- end }}
