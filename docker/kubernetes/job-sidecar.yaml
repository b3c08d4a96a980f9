# In place of servers.yaml and job.yaml, to keep the data on the GPUs: each pod has its own server, and both of its
# containers name one claim to the same GPUs. Needs Kubernetes 1.34 and NVIDIA's driver for Dynamic Resource Allocation.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: trainer-gpus
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly: {deviceClassName: gpu.nvidia.com, allocationMode: ExactCount, count: 1}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: trainer
spec:
  completionMode: Indexed
  completions: 2  # with parallelism and --nnodes, the number of pods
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
      resourceClaims:
        - {name: gpus, resourceClaimTemplateName: trainer-gpus}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: server
          restartPolicy: Always  # a sidecar: the trainer starts once it serves, and it ends with the trainer
          image: registry.example.com/batchwell:gpu
          args: [serve, train.npz, --log-format=json]
          env:
            - &token
              name: BATCHWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: batchwell-token, key: token}
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            failureThreshold: 1800
          resources:
            requests: {cpu: "1", memory: 2Gi}
            claims: [{name: gpus}]
          securityContext: &confined
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: sockets, mountPath: /run/batchwell}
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
            - {name: BATCHWELL_ADDRESS, value: "localhost:50051"}
            - *token
          resources:
            requests: {cpu: "2", memory: 8Gi}
            claims: [{name: gpus}]
          securityContext: *confined
          volumeMounts:
            - {name: sockets, mountPath: /run/batchwell, readOnly: true}
            - {name: nccl, mountPath: /dev/shm}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: batchwell-data, readOnly: true}
        - {name: sockets, emptyDir: {}}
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
