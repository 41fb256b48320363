# Generated from deploy/helm/baton by deploy/kubernetes/generate.py. Do not edit.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-decode
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: decode
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 1
  minReadySeconds: 30
  progressDeadlineSeconds: 7965
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: decode
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: baton
        app.kubernetes.io/component: decode
    spec:
      enableServiceLinks: false
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 165
      containers:
      - name: engine
        image: baton-engine:0.1.0-rbln
        imagePullPolicy: IfNotPresent
        args:
        - engine
        - --role=decode
        - --drain-secs=120
        - --kv-port=5600
        - --
        - --host=$(VLLM_HOST_IP)
        - --port=8000
        - --max-model-len
        - '4096'
        env:
        - name: BATON_KV_SECRET_FILE
          value: /run/secrets/baton/kv-secret
        - name: BATON_MODEL
          value: HuggingFaceTB/SmolLM2-135M-Instruct
        - name: HF_HOME
          value: /cache/huggingface
        - name: HF_HUB_CACHE
          value: /models/hub
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              key: hub-token
              name: baton
              optional: true
        - name: TZ
          value: UTC
        - name: VLLM_CACHE_ROOT
          value: /cache/vllm
        - name: VLLM_ENGINE_READY_TIMEOUT_S
          value: '7200'
        - name: VLLM_HOST_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: VLLM_NO_USAGE_STATS
          value: '1'
        ports:
        - name: engine
          containerPort: 8000
        startupProbe:
          httpGet:
            path: /health
            port: engine
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 720
        readinessProbe:
          httpGet:
            path: /health
            port: engine
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 3
        livenessProbe:
          exec:
            command:
            - baton
            - probe
            - --patience-secs=100
          periodSeconds: 30
          timeoutSeconds: 130
          failureThreshold: 3
          terminationGracePeriodSeconds: 5
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - '30'
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          limits:
            rebellions.ai/npu: 1
          requests:
            cpu: 8
            memory: 32Gi
        securityContext:
          allowPrivilegeEscalation: false
        volumeMounts:
        - name: secrets
          mountPath: /run/secrets/baton
          readOnly: true
        - name: weights
          mountPath: /models
          readOnly: false
        - name: compile-cache
          mountPath: /cache
        - name: shm
          mountPath: /dev/shm
      volumes:
      - name: secrets
        secret:
          secretName: baton
          items:
          - key: kv-secret
            path: kv-secret
      - name: weights
        emptyDir: {}
      - name: compile-cache
        hostPath:
          path: /var/cache/baton
          type: DirectoryOrCreate
      - name: shm
        emptyDir:
          medium: Memory
          sizeLimit: 8Gi
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: baton-prefill
  labels:
    app.kubernetes.io/name: baton
    app.kubernetes.io/instance: baton
    app.kubernetes.io/component: prefill
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 1
  minReadySeconds: 30
  progressDeadlineSeconds: 7965
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: baton
      app.kubernetes.io/instance: baton
      app.kubernetes.io/component: prefill
  template:
    metadata:
      labels:
        app.kubernetes.io/name: baton
        app.kubernetes.io/instance: baton
        app.kubernetes.io/component: prefill
    spec:
      enableServiceLinks: false
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 165
      containers:
      - name: engine
        image: baton-engine:0.1.0-rbln
        imagePullPolicy: IfNotPresent
        args:
        - engine
        - --role=prefill
        - --drain-secs=120
        - --kv-port=5600
        - --
        - --host=$(VLLM_HOST_IP)
        - --port=8000
        - --max-model-len
        - '4096'
        env:
        - name: BATON_KV_SECRET_FILE
          value: /run/secrets/baton/kv-secret
        - name: BATON_MODEL
          value: HuggingFaceTB/SmolLM2-135M-Instruct
        - name: HF_HOME
          value: /cache/huggingface
        - name: HF_HUB_CACHE
          value: /models/hub
        - name: HF_TOKEN
          valueFrom:
            secretKeyRef:
              key: hub-token
              name: baton
              optional: true
        - name: TZ
          value: UTC
        - name: VLLM_CACHE_ROOT
          value: /cache/vllm
        - name: VLLM_ENGINE_READY_TIMEOUT_S
          value: '7200'
        - name: VLLM_HOST_IP
          valueFrom:
            fieldRef:
              fieldPath: status.podIP
        - name: VLLM_NO_USAGE_STATS
          value: '1'
        ports:
        - name: engine
          containerPort: 8000
        startupProbe:
          httpGet:
            path: /health
            port: engine
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 720
        readinessProbe:
          httpGet:
            path: /health
            port: engine
          periodSeconds: 10
          timeoutSeconds: 5
          failureThreshold: 3
        livenessProbe:
          exec:
            command:
            - baton
            - probe
            - --patience-secs=100
          periodSeconds: 30
          timeoutSeconds: 130
          failureThreshold: 3
          terminationGracePeriodSeconds: 5
        lifecycle:
          preStop:
            exec:
              command:
              - sleep
              - '30'
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          limits:
            rebellions.ai/npu: 1
          requests:
            cpu: 8
            memory: 32Gi
        securityContext:
          allowPrivilegeEscalation: false
        volumeMounts:
        - name: secrets
          mountPath: /run/secrets/baton
          readOnly: true
        - name: weights
          mountPath: /models
          readOnly: false
        - name: compile-cache
          mountPath: /cache
        - name: shm
          mountPath: /dev/shm
      volumes:
      - name: secrets
        secret:
          secretName: baton
          items:
          - key: kv-secret
            path: kv-secret
      - name: weights
        emptyDir: {}
      - name: compile-cache
        hostPath:
          path: /var/cache/baton
          type: DirectoryOrCreate
      - name: shm
        emptyDir:
          medium: Memory
          sizeLimit: 8Gi
