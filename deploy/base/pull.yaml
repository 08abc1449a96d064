# Pulls the weights onto each node as it joins. A DaemonSet, since a Job would run on one node only.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: rewarm-pull
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: rewarm-pull
  template:
    metadata:
      labels:
        app.kubernetes.io/name: rewarm-pull
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 1
      nodeSelector:
        rewarm/pool: gpu
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      initContainers:
        - name: pull
          image: rewarm
          command: [rewarm, pull, "$(MODEL)", --pin, --dram, "0"]
          envFrom:
            - configMapRef: {name: rewarm}
            - secretRef: {name: rewarm}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: nvme, mountPath: /nvme}
      containers:
        - name: done
          image: rewarm
          command: [sleep, infinity]
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources:
            requests: {cpu: 1m, memory: 16Mi}
            limits: {memory: 32Mi}
          securityContext:
            allowPrivilegeEscalation: false
      volumes:
        - name: nvme
          hostPath: {path: /mnt/k8s-disks/0/rewarm, type: DirectoryOrCreate}
