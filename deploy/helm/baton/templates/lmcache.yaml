{{- range $model := include "baton.models" $ | fromJsonArray }}
{{- if and $model.lmcache.enabled $model.lmcache.shared }}
{{- $part := list $ "lmcache" $model.key }}
{{- $reader := first $model.pools }}
{{- $lmcache := set $model.lmcache "podSecurityContext" $reader.podSecurityContext }}
{{- $hasFolder := or $lmcache.disk.claim $lmcache.disk.hostPath }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  {{- /* Never two at once: an engine's lookup and its load must reach the same server. */}}
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "baton.selector" $part | nindent 6 }}
  template:
    metadata: {{- include "baton.podMetadata" (append $part $lmcache) | nindent 6 }}
    spec:
      {{- include "baton.podSpec" (list $ $lmcache) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: lmcache
          image: {{ quote $reader.image }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          args:
            - offload-server
            - --host=0.0.0.0
            - --port=5555
            {{- include "baton.offloadFlags" $lmcache | nindent 12 }}
          ports:
            - {name: lmcache, containerPort: 5555}
          {{- /* No liveness probe: the command starts its server again by itself. */}}
          readinessProbe:
            tcpSocket: {port: lmcache}
            periodSeconds: 5
          terminationMessagePolicy: FallbackToLogsOnError
          {{- $memory := printf "%dGi" (addf $lmcache.memoryGb 2 | ceil | int) }}
          resources: {{- $lmcache.resources | default (dict "requests" (dict "cpu" 1 "memory" $memory)) | toYaml | nindent 12 }}
          {{- with $reader.securityContext }}
          securityContext: {{- toYaml . | nindent 12 }}
          {{- end }}
          {{- if $hasFolder }}
          volumeMounts:
            - {name: kv, mountPath: /kv}
      volumes:
        - name: kv
          {{ include "baton.volumeSource" $lmcache.disk }}
          {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  selector: {{- include "baton.selector" $part | nindent 4 }}
  ports:
    - {name: lmcache, port: 5555, targetPort: lmcache}
{{- end }}
{{- end }}
