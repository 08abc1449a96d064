apiVersion: apps/v1
kind: Deployment
metadata:
  name: rewarm
  labels:
    app.kubernetes.io/name: rewarm
spec:
  # No `replicas`, so that applying this again does not overrule the autoscaler.
  selector:
    matchLabels:
      app.kubernetes.io/name: rewarm
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rewarm
    spec:
      automountServiceAccountToken: false
      # Services would otherwise become variables such as VLLM_PORT.
      enableServiceLinks: false
      # The preStop pause, then REWARM_GRACE_PERIOD, and some to spare.
      terminationGracePeriodSeconds: 140
      nodeSelector:
        rewarm/pool: gpu
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: vllm
          image: rewarm
          command: [rewarm, serve]
          args: ["$(MODEL)"]
          envFrom:
            - configMapRef: {name: rewarm}
            # HF_TOKEN, REWARM_REMOTE and its credentials.
            - secretRef: {name: rewarm}
          env:
            # Without it the pod waits, rather than serve with no key.
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: rewarm, key: VLLM_API_KEY}
            # It is the pod that goes away. The proxy is there to drain, probe and count.
            - {name: REWARM_IDLE_TIMEOUT, value: never}
            - {name: REWARM_GRACE_PERIOD, value: 120s}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            httpGet: {path: /startupz, port: http}
            periodSeconds: 1
            failureThreshold: 1800
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 2
          lifecycle:
            # Requests still arrive until every proxy has heard that the pod is leaving.
            preStop:
              sleep: {seconds: 10}
          resources:
            requests: {cpu: "3", memory: 24Gi}
            limits: {memory: 24Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: nvme, mountPath: /nvme}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: nvme
          hostPath: {path: /mnt/k8s-disks/0/rewarm, type: DirectoryOrCreate}
        # For vLLM's own processes. The DRAM tier does not use it.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
