apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "slotmesh.name" . }}
  labels: {{- include "slotmesh.labels" . | nindent 4 }}
data:
  slotmesh.toml: |
    {{- include "slotmesh.config" . | trim | nindent 4 }}
