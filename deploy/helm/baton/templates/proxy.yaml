{{- $proxy := deepCopy .Values.proxy }}
{{- $secret := .Values.secret }}
{{- $stopping := include "baton.stopping" . | fromYaml }}
{{- $selector := include "baton.selector" (list . "proxy") }}

{{- $reasons := dict }}
{{- range $flag, $reason := dict
  "host" "set proxy.host"
  "port" "set service.port"
  "admin-host" "the probes and Prometheus reach it on the pod's address"
  "admin-port" "the probes and the NetworkPolicy expect 9000"
  "api-key" "put it in the Secret, and set secret.apiKeyKey"
  "admin-key" "put it in the Secret, and set secret.adminKeyKey"
  "engine-api-key" "put it in the Secret, and set secret.engineKeyKey"
  "drain-secs" "set drainSecs"
  "shutdown-delay-secs" "it follows from drainSecs"
  "kv-events" "set kvEvents, so that the engines publish them"
  "ssl-certfile" "the probes speak HTTP; end TLS at the Ingress"
}}
{{- $_ := set $reasons (printf "--%s" $flag) $reason }}
{{- $_ := set $reasons (printf "BATON_%s" (replace "-" "_" $flag | upper)) $reason }}
{{- end }}
{{- include "baton.refuse" (list "proxy.flags" $proxy.flags $reasons) }}
{{- include "baton.refuse" (list "proxy.env" (keys $proxy.env | sortAlpha) $reasons) }}

{{- $config := $proxy.config }}
{{- $hasOwnPeers := hasKey $proxy.env "BATON_PEER" }}
{{- if $config }}
{{- $config = ternary $config (toYaml $config) (kindIs "string" $config) }}
{{- /* The proxy fills in ${NAME}, which is no YAML between braces. */}}
{{- $read := regexReplaceAllLiteral "\\$\\{\\w+\\}" $config "x" | fromYaml }}
{{- with $read.Error }}
{{- fail (printf "proxy.config is not a YAML mapping: %s" .) }}
{{- end }}
{{- range $name, $_ := $read }}
{{- include "baton.refuse" (list "proxy.config" (list (printf "--%s" (lower $name))) $reasons) }}
{{- $hasOwnPeers = or $hasOwnPeers (eq (lower $name | trimPrefix "--") "peer") }}
{{- end }}
{{- else if $proxy.configSecret }}
{{- fail "proxy.configSecret holds the files that proxy.config names; set that too" }}
{{- end }}

{{- /*
Keys are files, since the proxy reads those again. Variables name them and the admin port, so that
`baton check` finds both under `kubectl exec`.
*/}}
{{- $keys := dict }}
{{- $env := set $proxy.env "BATON_ADMIN_PORT" 9000 }}
{{- if $config }}
{{- $_ := set $env "BATON_CONFIG" "/etc/baton/baton.yaml" }}
{{- end }}
{{- range $flag, $key := dict "api-key" $secret.apiKeyKey "admin-key" $secret.adminKeyKey "engine-api-key" $secret.engineKeyKey }}
{{- if $key }}
{{- $_ := set $keys $flag $key }}
{{- $_ := set $env (printf "BATON_%s_FILE" (replace "-" "_" $flag | upper)) (printf "/run/secrets/baton/%s" $flag) }}
{{- end }}
{{- end }}

{{- /* A Secret may lack an entry that no value names. A key file must exist, and a variable need not. */}}
{{- if not $secret.adminKeyKey }}
{{- $_ := set $env "BATON_ADMIN_KEY" (dict "secretKeyRef" (dict "name" $secret.name "key" "admin-key" "optional" true)) }}
{{- end }}

{{- /*
A single replica has a peer too, in a rollout, but is spared the warning if it may have no key. This
is a variable, so that --peer in proxy.flags replaces it and an older image ignores it. The name has
no domain, since clusters differ in theirs, and the first that a pod searches is its namespace's.
*/}}
{{- if and (not $hasOwnPeers) (or $secret.adminKeyKey (ne (int $proxy.replicas) 1)) }}
{{- $_ := set $env "BATON_PEER" (printf "http://%s-peers:9000" (include "baton.name" .)) }}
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
  {{- /* A proxy is not ready before an engine is. */}}
  progressDeadlineSeconds: {{ add (include "baton.pool" (list . (include "baton.roles" $ | fromJsonArray | last)) | fromJson).startupSecs $stopping.grace 600 }}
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
            - {{ printf "--host=%s" $proxy.host | quote }}
            - --port=8000
            {{- /* On the admin port alone. Prometheus then needs no key that could add engines. */}}
            - --public-metrics
            - --service-discovery
            {{- range $role := include "baton.roles" $ | fromJsonArray }}
            {{- $terms := list }}
            {{- range $label, $value := include "baton.selector" (list $ $role) | fromYaml }}
            {{- $terms = append $terms (printf "%s=%s" $label $value) }}
            {{- end }}
            - --{{ ternary "" (printf "%s-" $role) (eq $role "both") }}selector={{ join "," $terms }}
            {{- end }}
            {{- with (.Values.targets).firstTokenMs }}
            - --first-token-target-ms={{ int . }}
            {{- end }}
            {{- with (.Values.targets).tokenGapMs }}
            - --token-gap-target-ms={{ int . }}
            {{- end }}
            - --shutdown-delay-secs={{ int $stopping.notice }}
            - --drain-secs={{ int $stopping.drain }}
            {{- if .Values.kvEvents }}
            - --kv-events
            {{- end }}
            {{- with .Values.otlpTracesEndpoint }}
            - {{ include "baton.text" (printf "--otlp-traces-endpoint=%s" .) }}
            {{- end }}
            {{- range $proxy.flags }}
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
