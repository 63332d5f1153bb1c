{{- $component := list . "worker" -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "outfall.name" . }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "outfall.name" . }}
spec:
  replicas: {{ .Values.workers.replicas }}
  strategy:
    rollingUpdate: { maxSurge: 1, maxUnavailable: 0 }
  # This gives a new worker time to take its share before the next old one goes.
  minReadySeconds: 15
  selector:
    matchLabels:
      {{- include "outfall.labels" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "outfall.labels" $component | nindent 8 }}
      # A worker reloads its connectors, but reads its logins only once.
      annotations: { checksum/logins: {{ sha256sum .Values.logins | quote }} }
    spec:
      {{- include "outfall.pod" $component | nindent 6 }}
      nodeSelector: {{ toJson .Values.workers.nodeSelector }}
      tolerations: {{ toJson .Values.workers.tolerations }}
      containers:
        - name: outfall
          {{- include "outfall.container" . | nindent 10 }}
          args: {{ concat (list "run" "/etc/outfall/connectors" "--listen" "0.0.0.0:8083") .Values.workers.extraArgs | toJson }}
          env:
            {{- include "outfall.env" . | nindent 12 }}
            - { name: OUTFALL_WORKER_ID, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
            {{- with .Values.connectorsTopic }}
            - { name: OUTFALL_CONNECTORS_TOPIC, value: {{ quote . }} }
            {{- end }}
            {{- if .Values.routeMap.enabled }}
            - { name: OUTFALL_ROUTES_URL, value: "http://{{ include "outfall.name" . }}-routes:8084" }
            {{- end }}
            {{- range .Values.workers.extraEnv }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - { name: http, containerPort: 8083 }
          # /health/ready would let one failed connector take every pod out of the Service, and block the rollout of its fix.
          readinessProbe: { httpGet: { path: /health, port: http }, periodSeconds: 5, timeoutSeconds: 3 }
          resources:
            {{- if .Values.workers.resources }}
            {{- toYaml .Values.workers.resources | nindent 12 }}
            {{- else }}
            {{- include "outfall.workerResources" . | trim | nindent 12 }}
            {{- end }}
---
{{ include "outfall.service" (list . (include "outfall.name" .) 8083 "worker") }}
