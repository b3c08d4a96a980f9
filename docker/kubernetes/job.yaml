# torchrun across two nodes. Each rank maps what the servers on its node hold (servers.yaml or parts.yaml).
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2  # with parallelism and --nnodes, the number of nodes
  parallelism: 2
  backoffLimit: 0  # one pod cannot rejoin the others
  template:
    metadata:
      labels: {app.kubernetes.io/name: trainer}
    spec:
      subdomain: trainer
      restartPolicy: Never
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: {app.kubernetes.io/name: trainer}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: registry.example.com/batchwell:gpu
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=1  # as many as GPUs
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=trainer-0.trainer
            - --master-port=29500
            - /opt/batchwell/share/trainer.py
          env:
            - name: BATCHWELL_ADDRESS
              valueFrom:
                configMapKeyRef: {name: batchwell, key: address}
            - name: BATCHWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: batchwell-token, key: token}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: sockets, mountPath: /run/batchwell, readOnly: true}
            - {name: nccl, mountPath: /dev/shm}
      volumes:
        - name: sockets
          hostPath: {path: /run/batchwell, type: DirectoryOrCreate}
        - {name: nccl, emptyDir: {medium: Memory}}  # Batchwell itself does not use /dev/shm
---
# Gives the pods their names: trainer-0.trainer, trainer-1.trainer...
apiVersion: v1
kind: Service
metadata:
  name: trainer
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: trainer}
