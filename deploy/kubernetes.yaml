# Runs two Outfall workers. One publishes, and the other is a standby worker.
#
# Before you apply this file, build the image from the Dockerfile and create the secret:
#   kubectl create secret generic outfall --from-literal=database-url=... --from-literal=token="$(openssl rand -hex 32)"
#
# A worker reads its connector file only at startup. After you change the ConfigMap, run:
#   kubectl rollout restart deployment/outfall
apiVersion: v1
kind: ConfigMap
metadata:
  name: outfall
data:
  shop.toml: |
    [postgres]
    url = "${env:DATABASE_URL}"

    [kafka]
    # create_topics = { partitions = 6 }   # without this, you must create the topics yourself

    [[outbox]]
    table = "outfall.outbox"
    # backfill = true                      # required, as true or false, if the table already has rows
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: outfall
spec:
  replicas: 2
  # A failed connector makes its pods unready. These settings keep that from blocking the rollout of the fix.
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
      # Otherwise Kubernetes creates OUTFALL_* variables from service names, which can clash with Outfall's settings.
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
  # Keep the console and the API reachable while a failed connector makes the pods unready.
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
