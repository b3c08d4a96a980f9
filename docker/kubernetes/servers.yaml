# A server on every node, with the data in the node's memory. It takes no GPU, so trainers can have them all.
# It needs the Secret batchwell-token and the PersistentVolumeClaim batchwell-data: see docs/deployment.md.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: batchwell
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: batchwell}
  template:
    metadata:
      labels: {app.kubernetes.io/name: batchwell}
    spec:
      automountServiceAccountToken: false
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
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
          args: [serve, train.npz, --device=cpu, --log-format=json]
          env:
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
          # The node's one copy counts against this container: give it the dataset's size and 1 GiB more.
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
        - name: sockets
          hostPath: {path: /run/batchwell, type: DirectoryOrCreate}
        - {name: cache, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
---
# The server on the caller's own node, whose copy it can map.
apiVersion: v1
kind: Service
metadata:
  name: batchwell-local
spec:
  selector: {app.kubernetes.io/name: batchwell}
  internalTrafficPolicy: Local
  # Then a trainer hears at once that its server is loading or down. With no endpoint, it would wait for a timeout.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Any server that is ready: where trainers go, by the wire, while their own is down.
apiVersion: v1
kind: Service
metadata:
  name: batchwell
spec:
  selector: {app.kubernetes.io/name: batchwell}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
---
# Where job.yaml finds these servers.
apiVersion: v1
kind: ConfigMap
metadata:
  name: batchwell
data:
  address: batchwell-local:50051,batchwell:50051
