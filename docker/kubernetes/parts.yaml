# In place of servers.yaml, for a dataset that no node can hold: each pod holds one part of it, by its index.
# It needs the Secret batchwell-token and the PersistentVolumeClaim batchwell-data: see docs/deployment.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: batchwell-parts
spec:
  replicas: 2  # with --part, the number of parts
  serviceName: batchwell-parts
  podManagementPolicy: Parallel  # all parts load at once
  # Trainers need every part, so a rolling update would stop them once for each. Delete the pods together instead.
  updateStrategy: {type: OnDelete}
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: batchwell-parts
      app.kubernetes.io/instance: first  # a second copy of the parts differs in this and in the StatefulSet's name
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      affinity:
        podAntiAffinity:  # so that the parts send through different network cards, where there are nodes enough
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {app.kubernetes.io/name: batchwell-parts}
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        # The kubelet makes the folder as root, and fsGroup does not apply to a hostPath.
        - name: own-socket-folder
          image: registry.example.com/batchwell:slim
          command: [chown, "10001:10001", /run/batchwell]
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: sockets, mountPath: /run/batchwell}
      containers:
        - name: server
          image: registry.example.com/batchwell:slim
          args:
            - serve
            - train.npz
            - --part=$(POD_INDEX)/2  # with replicas, the number of parts
            - --device=cpu
            - --log-format=json
          env:
            - name: POD_INDEX
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}
            - name: BATCHWELL_TOKEN
              valueFrom:
                secretKeyRef: {name: batchwell-token, key: token}
          ports:
            - {name: grpc, containerPort: 50051}
          # The server answers from its start, and reports SERVING once the data is loaded. This allows an hour.
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 2
            failureThreshold: 1800
          readinessProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 50051}
            timeoutSeconds: 10
            failureThreshold: 6
          # The part counts against this container: give it the part's size and 1 GiB more.
          resources:
            requests: {cpu: "1", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: sockets, mountPath: /run/batchwell}
            - {name: cache, mountPath: /var/cache/batchwell}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: batchwell-data, readOnly: true}
        - name: sockets  # trainers map the parts on their own node
          hostPath: {path: /run/batchwell, type: DirectoryOrCreate}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
# One name with the address of every part.
apiVersion: v1
kind: Service
metadata:
  name: batchwell-parts
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: batchwell-parts}
  # Then a trainer knows a part that is loading from one that is missing, and waits for it.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Where job.yaml finds these servers.
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchwell
data:
  address: batchwell-parts:50051
