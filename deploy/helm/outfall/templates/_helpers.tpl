{{- define "outfall.name" -}}
{{- if contains "outfall" .Release.Name }}{{ .Release.Name | trunc 50 | trimSuffix "-" }}{{ else }}{{ .Release.Name | trunc 42 | trimSuffix "-" }}-outfall{{ end }}
{{- end }}

{{- define "outfall.secret" -}}
{{ .Values.secrets.existing | default (include "outfall.name" .) }}
{{- end }}

{{/* The labels of one component. The argument is a list of the root and the component's name. */}}
{{- define "outfall.labels" -}}
app.kubernetes.io/name: outfall
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* What the pods of the workers and of the route map have in common. The argument is the same as for the labels. */}}
{{- define "outfall.pod" -}}
{{- $root := first . -}}
serviceAccountName: {{ include "outfall.name" $root }}
automountServiceAccountToken: false
# Otherwise Kubernetes creates OUTFALL_* variables from service names, which can clash with Outfall's settings.
enableServiceLinks: false
terminationGracePeriodSeconds: 15
securityContext: { runAsNonRoot: true, runAsUser: 65534, fsGroup: 65534, seccompProfile: { type: RuntimeDefault } }
imagePullSecrets: {{ toJson $root.Values.image.pullSecrets }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "outfall.labels" . | nindent 8 }}
volumes:
  - { name: connectors, configMap: { name: {{ include "outfall.name" $root }}-connectors } }
  - { name: settings, configMap: { name: {{ include "outfall.name" $root }}-settings } }
  - { name: secrets, secret: { secretName: {{ include "outfall.secret" $root }}, defaultMode: 288 } }
  - { name: scratch, emptyDir: {} }
{{- end }}

{{- define "outfall.container" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
securityContext: { allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: { drop: [ALL] } }
livenessProbe: { httpGet: { path: /health/live, port: http }, periodSeconds: 10, timeoutSeconds: 5 }
volumeMounts:
  - { name: connectors, mountPath: /etc/outfall/connectors, readOnly: true }
  - { name: settings, mountPath: /etc/outfall/settings, readOnly: true }
  - { name: secrets, mountPath: /etc/outfall/secrets, readOnly: true }
  - { name: scratch, mountPath: /tmp }
{{- end }}

{{- define "outfall.env" -}}
- { name: OUTFALL_BROKERS, value: {{ required "Set `brokers`." .Values.brokers | quote }} }
- { name: OUTFALL_API_TOKEN_FILE, value: /etc/outfall/secrets/token }
- { name: OUTFALL_LOG_FORMAT, value: json }
{{- if .Values.logins }}
- { name: OUTFALL_LOGINS, value: /etc/outfall/settings/logins.toml }
{{- end }}
{{- end }}

{{/* The rule of docs/fleets.md, for the time in which one worker is missing. */}}
{{- define "outfall.workerResources" -}}
{{- $sizing := .Values.workers.sizing }}
{{- $connectors := add (len .Values.connectors) $sizing.otherConnectors }}
{{- $workers := max 1 (sub .Values.workers.replicas 1) }}
{{- $share := div (add $connectors $workers -1) $workers }}
{{- $idle := add 64 (mul 4 $share) }}
{{- $busy := mul (min $share $sizing.busyConnectors) (add 64 (mul 8 $sizing.largestRowMegabytes)) }}
requests: { cpu: {{ add 50 (mul 2 $share) }}m, memory: {{ $idle }}Mi }
limits: { memory: {{ add $idle $busy 64 }}Mi }
{{- end }}

{{/* The Service and the disruption budget of one component. The argument is a list of the root, the name, the port and the component. */}}
{{- define "outfall.service" -}}
{{- $labels := include "outfall.labels" . -}}
apiVersion: v1
kind: Service
metadata:
  name: {{ index . 1 }}
  labels:
    {{- $labels | nindent 4 }}
spec:
  selector:
    {{- $labels | nindent 4 }}
  # The console's live tail and its charts are kept by one worker.
  sessionAffinity: ClientIP
  ports:
    - { name: http, port: {{ index . 2 }}, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ index . 1 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- $labels | nindent 6 }}
{{- end }}
