{{- $values := .Values }}
{{- range $model := include "baton.models" $ | fromJsonArray }}
{{- $stopping := include "baton.stopping" $model | fromYaml }}
{{- range $model.pools }}
{{- $pool := include "baton.withDevices" . | fromJson }}
{{- $part := list $ $pool.role $model.key }}
{{- $hasNpus := or $pool.npus $pool.npuClaimTemplate }}
{{- $hasFolder := and $pool.offloads (not $model.lmcache.shared) (or $model.lmcache.disk.claim $model.lmcache.disk.hostPath) }}
{{- if and $values.kvEvents (gt (int $pool.ranks.dataParallel) 43) }}
{{- fail (printf "%sthe %s pool has more than 43 data-parallel ranks, whose KV events would take the connector's port 5600; set kvEvents to false" $model.where $pool.role) }}
{{- end }}

{{- $env := dict
  "BATON_MODEL" $model.model
  "BATON_KV_SECRET_FILE" "/run/secrets/baton/kv-secret"
  "TZ" $model.timeZone
  "VLLM_HOST_IP" (dict "fieldRef" (dict "fieldPath" "status.podIP"))
  "VLLM_ENGINE_READY_TIMEOUT_S" $pool.startupSecs
  "VLLM_NO_USAGE_STATS" "1"
  "VLLM_CACHE_ROOT" "/cache/vllm"
  "HF_HOME" "/cache/huggingface"
  "HF_HUB_CACHE" "/models/hub"
}}
{{- if gt (int $pool.npus) 1 }}
{{- $_ := set $env "BATON_NPUS" (int $pool.npus) }}
{{- end }}
{{- with $model.weightsId }}
{{- $_ := set $env "BATON_WEIGHTS_ID" . }}
{{- end }}
{{- if $model.weights.readOnly }}
{{- $_ := set $env "HF_HUB_OFFLINE" "1" }}
{{- end }}
{{- if regexMatch "://[^/]+/." $values.otlpTracesEndpoint }}
{{- /* The proxy takes a path to mean OTLP over HTTP. vLLM has to be told. */}}
{{- $_ := set $env "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL" "http/protobuf" }}
{{- end }}
{{- with $values.secret.hubTokenKey }}
{{- $_ := set $env "HF_TOKEN" (dict "secretKeyRef" (dict "name" $values.secret.name "key" . "optional" true)) }}
{{- end }}
{{- with $values.secret.engineKeyKey }}
{{- $_ := set $env "VLLM_API_KEY" (dict "secretKeyRef" (dict "name" $values.secret.name "key" .)) }}
{{- end }}
{{- if and (not $hasNpus) (dig "requests" "cpu" "" $pool.resources) }}
{{- /* Or it would start a thread for each of the node's cores. */}}
{{- $_ := set $env "OMP_NUM_THREADS" (dict "resourceFieldRef" (dict "resource" "requests.cpu")) }}
{{- end }}
{{- range $name, $value := $pool.env }}
{{- $_ := set $env $name $value }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  {{- if not (dig $pool.role "maxReplicas" 0 $model.autoscaling) }}
  replicas: {{ int $pool.replicas }}
  {{- else }}
  {{- /* Left out of an upgrade, the field would fall back to 1 before the autoscaler had a say. */}}
  {{- with lookup "apps/v1" "Deployment" $.Release.Namespace (include "baton.objectName" $part) }}
  replicas: {{ max .spec.replicas $pool.replicas }}
  {{- end }}
  {{- end }}
  {{- if $hasNpus }}
  {{- /* The proxies must have taken a new engine in before the next old one goes. */}}
  minReadySeconds: 30
  {{- end }}
  progressDeadlineSeconds: {{ add $pool.startupSecs $stopping.grace 600 }}
  strategy:
    type: RollingUpdate
    {{- if $hasNpus }}
    {{- /* A surge pod would wait for ever for the NPUs that the old one holds. */}}
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $pool.maxUnavailable }}}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" (append $part $pool) | nindent 6 }}
    spec:
      {{- include "baton.podSpec" (list $ $pool) | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ int $stopping.grace }}
      containers:
        - name: engine
          image: {{ quote $pool.image }}
          imagePullPolicy: {{ $values.imagePullPolicy }}
          args:
            - engine
            - --role={{ $pool.role }}
            - --drain-secs={{ int $stopping.drain }}
            - --kv-port=5600
            {{- if ne $pool.connector "baton" }}
            - --connector={{ $pool.connector }}
            {{- end }}
            {{- if and $pool.offloads $model.lmcache.shared }}
            - --offload-server={{ include "baton.objectName" (list $ "lmcache" $model.key) }}:5555
            {{- else if $pool.offloads }}
            {{- include "baton.offloadFlags" $model.lmcache | nindent 12 }}
            {{- end }}
            - --
            - --host=$(VLLM_HOST_IP)
            - --port=8000
            {{- if $values.kvEvents }}
            - '--kv-events-config={"enable_kv_cache_events": true, "endpoint": "tcp://*:5557"}'
            {{- end }}
            {{- with $values.otlpTracesEndpoint }}
            - {{ include "baton.text" (printf "--otlp-traces-endpoint=%s" .) }}
            {{- end }}
            {{- range concat $pool.vllmFlags ($pool.ranks.flags | default list) }}
            - {{ include "baton.text" . }}
            {{- end }}
          env: {{- include "baton.env" $env | trim | nindent 12 }}
          {{- with $pool.envFrom }}
          envFrom: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- /* The proxy takes each port that follows 8000 without a gap for a rank, so no other belongs here. */}}
          ports:
            {{- range $pool.ranks.httpPorts }}
            - {name: {{ include "baton.portName" . }}, containerPort: {{ int . }}}
            {{- end }}
          {{- $healthPort := $pool.ranks.supervisorPort | default "engine" }}
          startupProbe:
            httpGet: {path: /health, port: {{ $healthPort }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: {{ div (add $pool.startupSecs 9) 10 }}
          readinessProbe:
            httpGet: {path: /health, port: {{ $healthPort }}}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          {{- /* /health passes a frozen core. Failing probes run back to back, so three cover hungSecs. */}}
          {{- $patience := div (add $pool.hungSecs 2) 3 }}
          livenessProbe:
            exec:
              command:
                - baton
                - probe
                - --patience-secs={{ $patience }}
                {{- if $pool.ranks.supervisorPort }}
                - --ports={{ len $pool.ranks.httpPorts }}
                {{- end }}
            periodSeconds: {{ min 30 $patience }}
            timeoutSeconds: {{ add $patience 30 }}
            failureThreshold: 3
            {{- /* A hung engine has nothing to drain. */}}
            terminationGracePeriodSeconds: 5
          lifecycle:
            preStop:
              exec:
                command: [sleep, {{ int $stopping.notice | quote }}]
          terminationMessagePolicy: FallbackToLogsOnError
          resources: {{- toYaml $pool.resources | nindent 12 }}
          {{- with $pool.securityContext }}
          securityContext: {{- toYaml . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: secrets, mountPath: /run/secrets/baton, readOnly: true}
            - {name: weights, mountPath: /models, readOnly: {{ $model.weights.readOnly }}}
            - {name: compile-cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            {{- if $hasFolder }}
            - {name: kv, mountPath: /kv}
            {{- end }}
            {{- with $pool.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        {{- /* A file, since engines read it again when the secret is rotated. */}}
        - name: secrets
          secret:
            secretName: {{ quote $values.secret.name }}
            items:
              - {key: {{ quote $values.secret.kvSecretKey }}, path: kv-secret}
        - name: weights
          {{ include "baton.volumeSource" $model.weights }}
        - name: compile-cache
          {{ include "baton.volumeSource" $model.compileCache }}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: {{ quote $pool.shmSize }}}
        {{- if $hasFolder }}
        - name: kv
          {{ include "baton.volumeSource" $model.lmcache.disk }}
        {{- end }}
        {{- with $pool.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
