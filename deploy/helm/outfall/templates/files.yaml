apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "outfall.name" . }}-connectors
data:
  {{- toYaml .Values.connectors | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "outfall.name" . }}-settings
data:
  logins.toml: {{ .Values.logins | quote }}
{{- if not .Values.secrets.existing }}
{{- $_ := required "Set `secrets.existing`, or `secrets.values.token` to the output of `openssl rand -hex 32`." .Values.secrets.values.token }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "outfall.name" . }}
stringData:
  {{- range $key, $value := .Values.secrets.values }}
  {{ $key | quote }}: {{ $value | quote }}
  {{- end }}
{{- end }}
