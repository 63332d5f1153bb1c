# Two workers: one publishes, and the other stands by. Build the image from the Dockerfile, and first run
#   kubectl create secret generic outfall --from-literal=database-url=... --from-literal=token="$(openssl rand -hex 32)"
# A worker reads its file once. After a change, run: kubectl rollout restart deployment/outfall
apiVersion: v1
kind: ConfigMap
metadata:
  name: outfall
data:
  shop.toml: |
    [postgres]
    url = "${env:DATABASE_URL}"

    [kafka]
    # create_topics = { partitions = 6 }   # without this, the topics must exist

    [[outbox]]
    table = "outfall.outbox"
    # backfill = true                      # a table that holds rows needs true or false
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outfall
spec:
  replicas: 2
  # A connector that has failed makes its pods unready, and must not hold up the rollout that mends it.
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 1 }
  selector:
    matchLabels: { app: outfall }
  template:
    metadata:
      labels: { app: outfall }
      annotations: { prometheus.io/scrape: "true", prometheus.io/port: "8083" }
    spec:
      automountServiceAccountToken: false
      # Kubernetes would make OUTFALL_* variables of the services' names.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 15
      securityContext: { runAsNonRoot: true, runAsUser: 65534, seccompProfile: { type: RuntimeDefault } }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: { matchLabels: { app: outfall } }
      containers:
        - name: outfall
          image: outfall:0.1.0
          args: [run, /etc/outfall, --listen, "0.0.0.0:8083", --log-format, json]
          env:
            - { name: OUTFALL_BROKERS, value: "kafka:9092" }
            - { name: DATABASE_URL, valueFrom: { secretKeyRef: { name: outfall, key: database-url } } }
            - { name: OUTFALL_API_TOKEN, valueFrom: { secretKeyRef: { name: outfall, key: token } } }
          ports:
            - { name: http, containerPort: 8083 }
          livenessProbe: { httpGet: { path: /health/live, port: http }, periodSeconds: 10, timeoutSeconds: 5 }
          readinessProbe: { httpGet: { path: /health/ready, port: http }, periodSeconds: 5, timeoutSeconds: 3 }
          resources:
            requests: { cpu: 100m, memory: 128Mi }
            limits: { memory: 512Mi }
          securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
          volumeMounts:
            - { name: connectors, mountPath: /etc/outfall, readOnly: true }
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: connectors, configMap: { name: outfall } }
        - { name: scratch, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: outfall
spec:
  selector: { app: outfall }
  # The console and the API are needed most while a connector has failed.
  publishNotReadyAddresses: true
  sessionAffinity: ClientIP
  ports:
    - { name: http, port: 8083, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outfall
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app: outfall }
