# Alert rules for Prometheus. Add this file to `rule_files`, and name the scrape job "driftcal".
#
# Every server reports every stream, so rules about streams take the max or min over servers.
# A finding has already passed a statistical test: `for` only rides out a restart.

groups:
  - name: driftcal-service
    rules:
      - alert: DriftcalDown
        expr: absent(up{job="driftcal"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No driftcal server answers Prometheus.

      - alert: DriftcalCannotWrite
        expr: driftcal_writable == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot write to its store, and refuses forecasts and outcomes."

      - alert: DriftcalStreamUnserved
        expr: max by (job, stream) (driftcal_up) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No server answers for {{ $labels.stream }}."

      - alert: DriftcalStreamUnloadable
        expr: max by (job, stream) (driftcal_unloadable) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stream }} cannot be loaded. Any request to it gets the cause."

  - name: driftcal-findings
    rules:
      - alert: DriftcalFeedAtFault
        expr: max by (job, stream, kind, where) (driftcal_finding_start_timestamp_seconds{about="feed"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The feed of {{ $labels.stream }} has a fault: {{ $labels.kind }}."
          description: "Since {{ $value | humanizeTimestamp }}. See /streams/{{ $labels.stream }} for what to do."

      - alert: DriftcalForecastsOff
        expr: max by (job, stream, kind, where) (driftcal_finding_ratio{about="forecasts", kind!~"limited|goal missed"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The forecasts of {{ $labels.stream }} are {{ $labels.kind }}{{ with $labels.where }} for {{ . }}{{ end }}."
          description: 'Observed over expected is {{ $value | printf "%.2f" }}. See /streams/{{ $labels.stream }} for what to do.'

      - alert: DriftcalModelOff
        expr: max by (job, stream, kind, where) (driftcal_finding_ratio{about="scores", kind!="moved"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The raw scores of {{ $labels.stream }} are {{ $labels.kind }}{{ with $labels.where }} for {{ . }}{{ end }}."
          description: 'Observed over expected is {{ $value | printf "%.2f" }}. See /streams/{{ $labels.stream }} for what to do.'

      - alert: DriftcalScoresMoved
        expr: max by (job, stream, where) (driftcal_finding_start_timestamp_seconds{kind="moved"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The scores or the context of {{ $labels.stream }} have moved{{ with $labels.where }} for {{ . }}{{ end }}."
          description: "Since {{ $value | humanizeTimestamp }}. See /streams/{{ $labels.stream }} for what to do."

      - alert: DriftcalGoalMissed
        expr: max by (job, stream) (driftcal_finding_start_timestamp_seconds{kind="goal missed"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The decisions of {{ $labels.stream }} are missing a goal."
          description: "Since {{ $value | humanizeTimestamp }}. See /streams/{{ $labels.stream }} for what to do."

      - alert: DriftcalLimitsBind
        expr: max by (job, stream) (driftcal_finding_start_timestamp_seconds{kind="limited"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The limits on the odds hold back the forecasts of {{ $labels.stream }}."
          description: "Since {{ $value | humanizeTimestamp }}. See /streams/{{ $labels.stream }} for what to do."

      - alert: DriftcalLongPinned
        expr: max by (job, stream) (driftcal_pinned) == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stream }} has been pinned for a day, so its forecasts do not follow its outcomes."
