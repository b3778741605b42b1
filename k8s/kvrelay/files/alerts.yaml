# For a Prometheus job called kvrelay. The chart puts its own release in place of that.
groups:
  - name: kvrelay
    rules:
      - alert: KvrelayNoRouter
        expr: absent(kvrelay_ready{job="kvrelay", role="router"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router is running, or Prometheus cannot reach any.

      - alert: KvrelayNoDecodeWorker
        expr: |
          count by (namespace, job) (kvrelay_ready{job="kvrelay"})
          unless count by (namespace, job) (kvrelay_ready{job="kvrelay", role="decode"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No decode worker is ready, so nothing can be served.

      - alert: KvrelayModelHasNoDecodeWorker
        expr: |
          max by (namespace, job, model) (kvrelay_model_decode_workers{job="kvrelay"}) == 0
          and on (namespace, job) kvrelay_ready{job="kvrelay", role="decode"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no decode worker, so it cannot be served. Other models can."

      - alert: KvrelayRequestsFail
        expr: |
          sum by (namespace, job) (rate(kvrelay_failures_total{job="kvrelay", cause=~"internal|unavailable"}[5m]))
          > 0.01 * sum by (namespace, job) (rate(kvrelay_replies_total{job="kvrelay"}[5m]) + rate(kvrelay_scores_total{job="kvrelay"}[5m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: More than 1 request in 100 fails through no fault of its own. See the routers' logs.

      - alert: KvrelayOverloaded
        expr: sum by (namespace, job, cause) (rate(kvrelay_refusals_total{job="kvrelay"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests keep being refused ({{ $labels.cause }}). Add workers.

      - alert: KvrelaySlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, le) (rate(kvrelay_time_to_first_token_seconds_bucket{job="kvrelay"}[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: 1 request in 20 waits over 5 s for its first token. The dashboard shows in which stage.

      - alert: KvrelayRecomputesKv
        expr: sum by (namespace, job, cause) (rate(kvrelay_fallbacks_total{job="kvrelay"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: KV keeps being recomputed ({{ $labels.cause }}). Replies are right, but slow.

      - alert: KvrelayCorruptKv
        expr: increase(kvrelay_checksum_failures_total{job="kvrelay"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} pulled corrupt KV and recomputed it. Suspect a store's memory, or the network."

      - alert: KvrelayKvMemoryShort
        expr: rate(kvrelay_preemptions_total{job="kvrelay"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps taking pages from running requests. Add workers or KV memory."

      - alert: KvrelayStoreDiskFails
        expr: rate(kvrelay_disk_errors_total{job="kvrelay"}[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The disk of {{ $labels.worker }} keeps failing ({{ $labels.cause }}).

      - alert: KvrelayRedisUnreachable
        expr: kvrelay_index_degraded{job="kvrelay"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} cannot use Redis; its status says why. It serves on, but may find no new worker."

      - alert: KvrelayWorkersDiffer
        expr: |
          count by (namespace, job, model) (count by (namespace, job, model, system_fingerprint) (kvrelay_info{job="kvrelay", system_fingerprint!=""})) > 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The workers of {{ $labels.model }} differ in weights, KV type or arithmetic, and share no KV. `kvrelay status` names the difference.

      - alert: KvrelayWeightsDoNotLoad
        expr: kvrelay_weights_failures{job="kvrelay"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} cannot load its model's new weights. `kvrelay status` says why."
