# Prometheus alert rules. Add this file to `rule_files`, and scrape the workers and the gateways.
# Every worker and gateway reports the same queue metrics, so the rules take their `max`.
groups:
  - name: tokenspool
    rules:
      - alert: TokenspoolNoWorker
        expr: |
          max by (model) (tokenspool_queued_jobs) > 0
          and max by (model) (tokenspool_ready_workers) == 0
        for: 10m  # Longer than a model takes to load.
        labels: {severity: critical}
        annotations:
          summary: Jobs of {{ $labels.model }} are waiting, and no worker is ready.
          action: Run `tokenspool status`, and read the log of a worker that is not ready.

      - alert: TokenspoolEngineStalled
        expr: tokenspool_seconds_since_last_step > 60 and tokenspool_running_jobs > 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds jobs, and has not finished a step for a minute."
          action: The worker restarts its engine after --step-timeout. Check its GPU or its server.

      - alert: TokenspoolEngineRestarting
        expr: increase(tokenspool_engine_restarts_total[15m]) > 2
        labels: {severity: warning}
        annotations:
          summary: The engine of {{ $labels.instance }} keeps dying.
          action: Read its log, and run `tokenspool jobs --state failed`.

      - alert: TokenspoolJobsFailing
        # The codes that are left out are the callers' own mistakes.
        expr: |
          sum by (model, code) (rate(tokenspool_finished_jobs_total{
            finish_reason="error", code!~"invalid_job|prompt_too_long|unsupported"}[5m]))
          / on (model) group_left sum by (model) (rate(tokenspool_finished_jobs_total[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 2% of the jobs of {{ $labels.model }} fail with {{ $labels.code }}.
          action: Run `tokenspool jobs --state failed`, mend the cause, and `tokenspool retry --failed`.

      - alert: TokenspoolSlowFirstToken
        # Bulk work has the priority `low`, and is meant to wait.
        expr: |
          histogram_quantile(0.95, sum by (model, priority, le) (
            rate(tokenspool_first_token_seconds_bucket{priority!="low"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.priority }} jobs of {{ $labels.model }} wait over 10 s for a token."
          action: Add workers, or see on /fleet which tenant has the most jobs.

      - alert: TokenspoolGatewayErrors
        expr: |
          sum by (instance) (rate(tokenspool_http_requests_total{status=~"5.."}[5m]))
          / sum by (instance) (rate(tokenspool_http_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 5% of the requests to {{ $labels.instance }} get a 5xx.
          action: A 503 means that Redis is away or full. For a 500, read the gateway's log.
