apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "slotmesh.name" . }}
  labels: {{- include "slotmesh.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "slotmesh.selector" . | nindent 6 }}
