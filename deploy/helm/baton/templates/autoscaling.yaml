{{- $models := include "baton.models" $ | fromJsonArray }}
{{- range $model := $models }}
{{- $settings := $model.autoscaling }}
{{- $followsTargets := false }}
{{- range list $model.targets $.Values.targets | compact }}
{{- $followsTargets = or $followsTargets .firstTokenMs .tokenGapMs }}
{{- end }}
{{- range $model.pools }}
{{- $followsTargets = or $followsTargets (eq .role "both") }}
{{- end }}
{{- range $pool := $model.pools }}
{{- $role := $pool.role }}
{{- $scaling := get $settings $role | default dict }}
{{- if $scaling.maxReplicas }}
{{- $least := int $pool.replicas }}
{{- if or (lt $least 1) (gt $least (int $scaling.maxReplicas)) }}
{{- fail (printf "%sthe %s pool's replicas is %d, and must be from 1 to autoscaling.%s.maxReplicas, which is %d" $model.where $role $least $role (int $scaling.maxReplicas)) }}
{{- end }}
{{- $part := list $ $role $model.key }}
{{- $name := include "baton.objectName" $part }}
{{- $labels := printf "namespace=%q, pod=~\"%s-proxy-[^-]+-[^-]+\", role=%q" $.Release.Namespace (include "baton.name" $) $role }}
{{- /* A single model is not named, since it may get its name where the chart cannot see it. */}}
{{- if gt (len $models) 1 }}
{{- $labels = printf "%s, model=%q" $labels (first $pool.servedNames) }}
{{- end }}
{{- $series := printf "{%s}" $labels }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "baton.metadata" $part | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $name }}}
  minReplicaCount: {{ $least }}
  maxReplicaCount: {{ int $scaling.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig:
      {{- /* KEDA would put keda-hpa- before the name, and refuses more than 63 characters. */}}
      {{- if gt (len $name) 54 }}
      name: {{ $name }}
      {{- end }}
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
        {{- if $followsTargets }}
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
{{- end }}
