# Generated from deploy/helm/baton by deploy/kubernetes/generate.py. Do not edit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-proxy
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: proxy
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 2
  progressDeadlineSeconds: 7965
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: baton
        app.kubernetes.io/component: proxy
    spec:
      enableServiceLinks: false
      securityContext:
        runAsGroup: 10001
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: proxy
            app.kubernetes.io/instance: baton
            app.kubernetes.io/name: baton
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      serviceAccountName: baton-proxy
      terminationGracePeriodSeconds: 165
      containers:
      - name: proxy
        image: baton-proxy:0.1.0
        imagePullPolicy: IfNotPresent
        args:
        - serve
        - --host=0.0.0.0
        - --port=8000
        - --public-metrics
        - --service-discovery
        - --prefill-selector=app.kubernetes.io/component=prefill,app.kubernetes.io/instance=baton,app.kubernetes.io/name=baton
        - --decode-selector=app.kubernetes.io/component=decode,app.kubernetes.io/instance=baton,app.kubernetes.io/name=baton
        - --shutdown-delay-secs=30
        - --drain-secs=120
        env:
        - name: BATON_ADMIN_KEY
          valueFrom:
            secretKeyRef:
              key: admin-key
              name: baton
              optional: true
        - name: BATON_ADMIN_PORT
          value: '9000'
        - name: BATON_API_KEY_FILE
          value: /run/secrets/baton/api-key
        - name: BATON_PEER
          value: http://baton-peers:9000
        ports:
        - name: http
          containerPort: 8000
        - name: admin
          containerPort: 9000
        startupProbe:
          httpGet:
            path: /health
            port: admin
          periodSeconds: 2
          failureThreshold: 60
        readinessProbe:
          httpGet:
            path: /readiness
            port: admin
          periodSeconds: 5
          timeoutSeconds: 5
          failureThreshold: 3
        livenessProbe:
          httpGet:
            path: /health
            port: admin
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 6
          terminationGracePeriodSeconds: 5
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          limits:
            memory: 2Gi
          requests:
            cpu: 500m
            memory: 256Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: secrets
          mountPath: /run/secrets/baton
          readOnly: true
      volumes:
      - name: secrets
        secret:
          secretName: baton
          items:
          - key: api-key
            path: api-key
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-decode
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: decode
    app.kubernetes.io/version: 0.1.0
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: decode
  policyTypes:
  - Ingress
  ingress:
  - ports:
    - protocol: TCP
      port: 5600
    - protocol: TCP
      port: 5601
    from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: decode
          app.kubernetes.io/instance: baton
          app.kubernetes.io/name: baton
  - ports:
    - protocol: TCP
      port: 8000
    from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  - ports:
    - protocol: TCP
      port: 5600
    - protocol: TCP
      port: 5601
    from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: prefill
          app.kubernetes.io/instance: baton
          app.kubernetes.io/name: baton
  - ports:
    - protocol: TCP
      port: 8000
    - protocol: TCP
      port: 5600
    from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: proxy
          app.kubernetes.io/instance: baton
          app.kubernetes.io/name: baton
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-prefill
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: prefill
    app.kubernetes.io/version: 0.1.0
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: prefill
  policyTypes:
  - Ingress
  ingress:
  - ports:
    - protocol: TCP
      port: 5600
    - protocol: TCP
      port: 5601
    from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: decode
          app.kubernetes.io/instance: baton
          app.kubernetes.io/name: baton
  - ports:
    - protocol: TCP
      port: 8000
    from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  - ports:
    - protocol: TCP
      port: 5600
    - protocol: TCP
      port: 5601
    from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: prefill
          app.kubernetes.io/instance: baton
          app.kubernetes.io/name: baton
  - ports:
    - protocol: TCP
      port: 8000
    - protocol: TCP
      port: 5600
    from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: proxy
          app.kubernetes.io/instance: baton
          app.kubernetes.io/name: baton
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: baton-proxy
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: proxy
    app.kubernetes.io/version: 0.1.0
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: proxy
  policyTypes:
  - Ingress
  ingress:
  - ports:
    - protocol: TCP
      port: 8000
  - ports:
    - protocol: TCP
      port: 9000
    from:
    - namespaceSelector:
        matchLabels:
          kubernetes.io/metadata.name: monitoring
  - ports:
    - protocol: TCP
      port: 9000
    from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/component: proxy
          app.kubernetes.io/instance: baton
          app.kubernetes.io/name: baton
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-decode
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: decode
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: decode
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-prefill
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: prefill
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: prefill
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: baton-proxy
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: proxy
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: proxy
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: baton-proxy
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: proxy
    app.kubernetes.io/version: 0.1.0
rules:
- apiGroups:
  - ''
  resources:
  - pods
  verbs:
  - list
  - watch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: baton-proxy
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: proxy
    app.kubernetes.io/version: 0.1.0
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: baton-proxy
subjects:
- kind: ServiceAccount
  name: baton-proxy
---
apiVersion: v1
kind: Service
metadata:
  name: baton
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/version: 0.1.0
spec:
  type: ClusterIP
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: proxy
  ports:
  - name: http
    port: 8000
    targetPort: http
---
apiVersion: v1
kind: Service
metadata:
  name: baton-peers
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: peers
    app.kubernetes.io/version: 0.1.0
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: proxy
  ports:
  - name: peers
    port: 9000
    targetPort: admin
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: baton-proxy
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: proxy
    app.kubernetes.io/version: 0.1.0
