{{- with $account := .Values.serviceAccount }}
{{- if $account.create }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "kvrelay.metadata" (dict "root" $ "name" (include "kvrelay.serviceAccount" $) "annotations" $account.annotations) | nindent 2 }}
automountServiceAccountToken: {{ $account.automount | default false }}
{{- end }}
{{- end }}
