{{- if .Values.routeMap.enabled }}
{{- $component := list . "routes" }}
{{- $name := printf "%s-routes" (include "outfall.name" .) -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
spec:
  replicas: {{ .Values.routeMap.replicas }}
  selector:
    matchLabels:
      {{- include "outfall.labels" $component | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "outfall.labels" $component | nindent 8 }}
      annotations: { checksum/logins: {{ sha256sum .Values.logins | quote }} }
    spec:
      {{- include "outfall.pod" $component | nindent 6 }}
      containers:
        - name: routes
          {{- include "outfall.container" . | nindent 10 }}
          args: {{ concat (list "routes" "serve" "--listen" "0.0.0.0:8084") .Values.routeMap.extraArgs | toJson }}
          env:
            {{- include "outfall.env" . | nindent 12 }}
            - { name: OUTFALL_DATABASE, valueFrom: { secretKeyRef: { name: {{ include "outfall.secret" . }}, key: routes-database } } }
          ports:
            - { name: http, containerPort: 8084 }
          readinessProbe: { httpGet: { path: /health/ready, port: http }, periodSeconds: 5, timeoutSeconds: 3 }
          resources: {{ toJson .Values.routeMap.resources }}
---
{{ include "outfall.service" (list . $name 8084 "routes") }}
{{- end }}
