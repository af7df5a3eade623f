rule_files: [../../deploy/alerts.yml]

tests:
  - name: a healthy fleet with one server down raises nothing
    interval: 1m
    input_series:
      - {series: 'up{job="driftcal", instance="a"}', values: 1x20}
      - {series: 'up{job="driftcal", instance="b"}', values: 0x20}
      - {series: 'driftcal_writable{job="driftcal", instance="a"}', values: 1x20}
      - {series: 'driftcal_up{job="driftcal", instance="a", stream="s"}', values: 1 0 0 1x17}
      - {series: 'driftcal_pinned{job="driftcal", instance="a", stream="s"}', values: 0x20}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 20m, exp_samples: []}

  - name: faults of the service
    interval: 1m
    input_series:
      - {series: 'up{job="driftcal", instance="a"}', values: 1x10 0x10}
      - {series: 'driftcal_writable{job="driftcal", instance="a"}', values: 0x10}
      - {series: 'driftcal_up{job="driftcal", instance="a", stream="s"}', values: 0x10}
      - {series: 'driftcal_pinned{job="driftcal", instance="a", stream="s"}', values: 1x1500}
      - {series: 'driftcal_unloadable{job="driftcal", instance="a", stream="s"}', values: 1x10}
    alert_rule_test:
      - alertname: DriftcalStreamUnloadable
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: critical, job: driftcal, stream: s}
            exp_annotations: {summary: s cannot be loaded. Any request to it gets the cause.}
      - alertname: DriftcalDown
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: No driftcal server answers Prometheus.}
      - alertname: DriftcalCannotWrite
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, job: driftcal, instance: a}
            exp_annotations:
              summary: a cannot write to its store, and refuses forecasts and outcomes.
      - alertname: DriftcalStreamUnserved
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: driftcal, stream: s}
            exp_annotations: {summary: No server answers for s.}
      - alertname: DriftcalLongPinned
        eval_time: 25h
        exp_alerts:
          - exp_labels: {severity: warning, job: driftcal, stream: s}
            exp_annotations:
              summary: s has been pinned for a day, so its forecasts do not follow its outcomes.

  - name: a finding is one alert, however many servers report it
    interval: 1m
    input_series:
      - series: 'driftcal_finding_ratio{instance="a", stream="s", about="scores", kind="too low", where="country FR"}'
        values: 2x10
      - series: 'driftcal_finding_ratio{instance="b", stream="s", about="scores", kind="too low", where="country FR"}'
        values: 2x10
      - series: 'driftcal_finding_ratio{instance="a", stream="s", about="forecasts", kind="too high"}'
        values: 0.5x10
      - series: 'driftcal_finding_start_timestamp_seconds{instance="a", stream="s", about="feed", kind="no outcomes"}'
        values: 60x10
    alert_rule_test:
      - alertname: DriftcalModelOff
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, stream: s, kind: too low, where: country FR}
            exp_annotations:
              summary: The raw scores of s are too low for country FR.
              description: Observed over expected is 2.00. See /streams/s for what to do.
      - alertname: DriftcalForecastsOff
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, stream: s, kind: too high}
            exp_annotations:
              summary: The forecasts of s are too high.
              description: Observed over expected is 0.50. See /streams/s for what to do.
      - alertname: DriftcalFeedAtFault
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, stream: s, kind: no outcomes}
            exp_annotations:
              summary: "The feed of s has a fault: no outcomes."
              description: Since 1970-01-01 00:01:00 +0000 UTC. See /streams/s for what to do.

  - name: findings with no observed and expected counts have alerts of their own
    interval: 1m
    input_series:
      - {series: 'driftcal_finding_ratio{stream="s", about="scores", kind="moved"}', values: 2x10}
      - {series: 'driftcal_finding_ratio{stream="s", about="forecasts", kind="limited"}', values: NaN NaN NaN NaN NaN NaN NaN}
      - {series: 'driftcal_finding_ratio{stream="s", about="forecasts", kind="goal missed"}', values: NaN NaN NaN NaN NaN NaN NaN}
      - {series: 'driftcal_finding_start_timestamp_seconds{stream="s", kind="moved", where="model v2"}', values: 60x10}
      - {series: 'driftcal_finding_start_timestamp_seconds{stream="s", kind="limited"}', values: 60x10}
      - {series: 'driftcal_finding_start_timestamp_seconds{stream="s", kind="goal missed"}', values: 60x10}
    alert_rule_test:
      - {alertname: DriftcalModelOff, eval_time: 6m, exp_alerts: []}
      - {alertname: DriftcalForecastsOff, eval_time: 6m, exp_alerts: []}
      - alertname: DriftcalScoresMoved
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, stream: s, where: model v2}
            exp_annotations:
              summary: The scores or the context of s have moved for model v2.
              description: &since Since 1970-01-01 00:01:00 +0000 UTC. See /streams/s for what to do.
      - alertname: DriftcalGoalMissed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, stream: s}
            exp_annotations: {summary: The decisions of s are missing a goal., description: *since}
      - alertname: DriftcalLimitsBind
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, stream: s}
            exp_annotations:
              summary: The limits on the odds hold back the forecasts of s.
              description: *since
