{{/* Short enough to leave room for "-mesh", and for the hash that a StatefulSet adds to a label. */}}
{{- define "slotmesh.name" -}}
{{- contains .Chart.Name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name .Chart.Name) | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{- define "slotmesh.selector" -}}
app.kubernetes.io/name: {{ .Chart.Name }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "slotmesh.labels" -}}
{{ include "slotmesh.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* One TOML value. Helm's own toToml may write 8 as 8.0, which is not a count. */}}
{{- define "slotmesh.value" -}}
{{- if kindIs "map" . -}}
{{- $pairs := list -}}
{{- range $key, $value := . -}}
{{- $pairs = append $pairs (printf "%s = %s" (toJson $key) (include "slotmesh.value" $value)) -}}
{{- end -}}
{ {{ join ", " $pairs }} }
{{- else -}}
{{ toJson . }}
{{- end -}}
{{- end -}}

{{- define "slotmesh.config" -}}
{{- $name := include "slotmesh.name" . -}}
{{- $pod := printf "/dns4/${POD_NAME}.%s-mesh.%s.svc" $name .Release.Namespace -}}
{{- $inNamespace := printf "%s.%s" $name .Release.Namespace -}}
{{- $http := dict "listen" "0.0.0.0:7448" "allowed_hosts" (list $name $inNamespace (print $inNamespace ".svc") (print $inNamespace ".svc.cluster.local")) -}}
{{- if .Values.tlsSecret -}}
{{- $_ := set $http "tls" (dict "cert" "/etc/slotmesh/tls/tls.crt" "key" "/etc/slotmesh/tls/tls.key") -}}
{{- end -}}
{{- $mesh := dict "listen" (list "/ip4/0.0.0.0/udp/7447/quic-v1" "/ip4/0.0.0.0/tcp/7447") "advertise" (list (print $pod "/udp/7447/quic-v1") (print $pod "/tcp/7447")) -}}
{{- if .Values.identitySecret -}}
{{- $_ := set $mesh "key_file" "/etc/slotmesh/identity/${POD_NAME}" -}}
{{- end -}}
{{- $config := dict "http" $http "mesh" $mesh "log" (dict "format" "json") "metrics" (dict "listen" "0.0.0.0:7449") "node" (dict "drain_timeout" (printf "%ds" (int .Values.drainSeconds))) -}}
{{- $config = mergeOverwrite $config (deepCopy .Values.config) (deepCopy (pick .Values "services" "partners" "clients")) -}}
{{- range $table, $entries := $config }}
[{{ $table }}]
{{- range $key, $value := $entries }}
{{ toJson $key }} = {{ include "slotmesh.value" $value }}
{{- end }}
{{ end -}}
{{- end -}}
