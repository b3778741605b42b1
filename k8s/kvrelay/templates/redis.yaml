{{- if not .Values.redis.externalSecret }}
{{- $own := .Values.redis }}
{{- $who := dict "root" . "role" "redis" "own" $own "name" (printf "%s-redis" (include "kvrelay.name" .)) }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  replicas: 1
  # Two at once would each list only some of the cluster.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "kvrelay.selector" $who | nindent 6 }}
  template:
    metadata: {{- include "kvrelay.podMetadata" $who | nindent 6 }}
    spec:
      {{- include "kvrelay.podBasics" $who | nindent 6 }}
      containers:
        - name: redis
          image: {{ $own.image | quote }}
          command: [sh, -c]
          # The password goes through standard input, since `ps` shows arguments.
          args:
            - |
              exec redis-server - <<END
              bind 0.0.0.0 -::*
              port 6379
              save ""
              {{- with include "kvrelay.mebibytes" (dig "limits" "memory" "" $own.resources) }}
              maxmemory {{ div (mul . 2) 3 }}mb
              maxmemory-policy volatile-lru
              {{- end }}
              requirepass "${REDIS_PASSWORD:?}"
              END
          env:
            - name: REDIS_PASSWORD
              valueFrom:
                secretKeyRef: {name: {{ include "kvrelay.secret" . | quote }}, key: redis-password}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe: {tcpSocket: {port: redis}, periodSeconds: 2}
          livenessProbe: {tcpSocket: {port: redis}}
          {{- include "kvrelay.resources" $who | nindent 10 }}
          {{- include "kvrelay.containerSecurity" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "kvrelay.metadata" $who | nindent 2 }}
spec:
  selector: {{- include "kvrelay.selector" $who | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
{{- end }}
