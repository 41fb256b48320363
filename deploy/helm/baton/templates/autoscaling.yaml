{{- $settings := .Values.autoscaling }}
{{- range $role := include "baton.roles" $ | fromJsonArray }}
{{- $scaling := get $settings $role | default dict }}
{{- if $scaling.maxReplicas }}
{{- $least := int (include "baton.pool" (list $ $role) | fromJson).replicas }}
{{- if or (lt $least 1) (gt $least (int $scaling.maxReplicas)) }}
{{- fail (printf "the %s pool's replicas is %d, and must be from 1 to autoscaling.%s.maxReplicas, which is %d" $role $least $role (int $scaling.maxReplicas)) }}
{{- end }}
{{- $name := include "baton.name" $ }}
{{- $series := printf "{namespace=%q, pod=~\"%s-proxy-[^-]+-[^-]+\", role=%q}" $.Release.Namespace $name $role }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "baton.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}-{{ $role }}}
  minReplicaCount: {{ $least }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: {{ int $settings.scaleDownSecs }}
          policies:
            - {type: Pods, value: 1, periodSeconds: 300}
  triggers:
    {{- /*
    The query is a number of engines. With targets, it is those that the proxies want, and as many
    more as that has grown by in the time that an engine takes to start. Without, it is those that
    today's work keeps busy, and more for the queue. By the queue alone, a pool that had caught up
    would shrink. An engine's own queue says little, as the proxy holds requests back.
    */}}
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: {{ required "autoscaling needs autoscaling.prometheusUrl" $settings.prometheusUrl | quote }}
        threshold: "1"
        {{- /* No data is an error, which keeps the pool as it is. */}}
        ignoreNullValues: "false"
        {{- if or (has "both" ($.Values.pools | default list)) ($.Values.targets).firstTokenMs ($.Values.targets).tokenGapMs }}
        {{- $wanted := printf "baton_engines_wanted%s" $series }}
        query: >-
          max(2 * avg_over_time({{ $wanted }}[1m])
          - avg_over_time({{ $wanted }}[1m] offset {{ int ($settings.startSecs | default 300) }}s)
          > avg_over_time({{ $wanted }}[1m])
          or avg_over_time({{ $wanted }}[1m]))
        {{- else }}
        query: >-
          max(avg_over_time(baton_pool_busy_ratio{{ $series }}[2m])
          * baton_pool_engines{{ $series }}) / {{ toJson $scaling.targetBusy }}
          + max(avg_over_time(baton_pool_waiting_requests{{ $series }}[2m]))
          / {{ toJson $scaling.waitingPerEngine }}
        {{- end }}
        {{- if $settings.authenticationRef }}
        authModes: {{ quote $settings.authModes }}
      authenticationRef: {name: {{ quote $settings.authenticationRef }}}
        {{- end }}
{{- end }}
{{- end }}
