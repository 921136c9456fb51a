# promtool test rules parenchyma.test.yml
# `firing` counts every alert, so one that fires for the wrong cause fails a test too.
rule_files: [parenchyma.rules.yml]
evaluation_interval: 1m

tests:
  - name: a busy node with held and declined studies raises nothing
    interval: 1m
    input_series:
      - &up {series: 'up{job="parenchyma"}', values: 1x60}
      - {series: 'process_start_time_seconds{job="parenchyma"}', values: 1x10 2x10 3x40}
      - {series: parenchyma_disk_free_bytes, values: 5e9x60}
      - &reserve {series: parenchyma_disk_reserve_bytes, values: 1e9x60}
      - {series: parenchyma_objects_received_total, values: 0+100x60}
      - {series: parenchyma_objects_refused_total, values: 7x20 0x40} # a restart
      - {series: parenchyma_callers_rejected_total, values: 0x20 2x40}
      - {series: parenchyma_queue_wait_seconds, values: 600x60}
      - {series: 'parenchyma_outbox_age_seconds{destination="pacs"}', values: 0x24 86400x5 0x30} # a release
      - {series: 'parenchyma_studies{state="held"}', values: 9x60}
      - {series: 'parenchyma_studies{state="declined"}', values: 9x60}
      - {series: 'parenchyma_studies{state="flagged"}', values: 0x27 1x3 0x30}
      - {series: 'parenchyma_fetches{state="failed"}', values: 4x60}
    promql_expr_test:
      - {expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', eval_time: 30m, exp_samples: []}

  - name: a node that stays down raises an alarm, and a restart does not
    interval: 1m
    input_series:
      - {series: 'up{job="parenchyma"}', values: 1 0x2 1x5 0x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 3m, exp_samples: []}
      - {expr: *firing, eval_time: 16m, exp_samples: [&down {labels: '{alertname="ParenchymaDown"}', value: 1}]}

  - name: a node that nothing scrapes counts as down
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 6m, exp_samples: [*down]}

  - name: a node that crashes between scrapes is noticed
    interval: 1m
    input_series:
      - *up
      - {series: 'process_start_time_seconds{job="parenchyma"}', values: 1x5 2x5 3x5 4x5}
      - {series: 'process_start_time_seconds{job="other"}', values: 1+1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [{labels: '{alertname="ParenchymaRestarting"}', value: 1}]}

  - name: a filling disk warns before images are refused
    interval: 1m
    input_series:
      - *up
      - *reserve
      - {series: parenchyma_disk_free_bytes, values: 3e9x20 9e8x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 20m, exp_samples: [&low {labels: '{alertname="ParenchymaDiskLow"}', value: 1}]}
      - {expr: *firing, eval_time: 23m, exp_samples: [*low, {labels: '{alertname="ParenchymaDiskFull"}', value: 1}]}

  - name: one refused object warns for a while
    interval: 1m
    input_series:
      - *up
      - {series: parenchyma_objects_refused_total, values: 0x5 1x40}
    promql_expr_test:
      - {expr: *firing, eval_time: 7m, exp_samples: [{labels: '{alertname="ParenchymaObjectsRefused"}', value: 1}]}
      - {expr: *firing, eval_time: 25m, exp_samples: []}

  - name: a PACS that is rejected each minute is noticed
    interval: 1m
    input_series:
      - *up
      - {series: parenchyma_callers_rejected_total, values: 0+1x20}
    promql_expr_test:
      - {expr: *firing, eval_time: 9m, exp_samples: [{labels: '{alertname="ParenchymaCallersRejected"}', value: 1}]}

  - name: three silent days warn, and a weekend or a new node does not
    interval: 5m
    input_series:
      - {series: 'up{job="parenchyma"}', values: 1x900}
      - {series: parenchyma_objects_received_total, values: 40x900}
    promql_expr_test:
      - {expr: *firing, eval_time: 66h, exp_samples: []}
      - {expr: *firing, eval_time: 73h, exp_samples: [{labels: '{alertname="ParenchymaNothingReceived"}', value: 1}]}

  - name: a queue that does not move says how long it is
    interval: 1m
    input_series:
      - *up
      - {series: parenchyma_queue_wait_seconds, values: 0+60x30}
    alert_rule_test:
      - {alertname: ParenchymaQueueSlow, eval_time: 20m}
      - alertname: ParenchymaQueueSlow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: A study has waited 25m 0s for a worker. See the log, or add workers.

  - name: a destination that is down is named
    interval: 1m
    input_series:
      - *up
      - {series: 'parenchyma_outbox_age_seconds{destination="pacs"}', values: 0+60x30}
      - {series: 'parenchyma_outbox_age_seconds{destination="research"}', values: 0x30}
    alert_rule_test:
      - alertname: ParenchymaDeliveryStuck
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical, destination: pacs}
            exp_annotations:
              summary: Results are not reaching pacs. Test it with `parenchyma check`.

  - name: each state that needs a person is raised
    interval: 1m
    input_series:
      - *up
      - {series: 'parenchyma_studies{state="flagged"}', values: 1x20}
      - {series: 'parenchyma_studies{state="failed"}', values: 2x20}
      - {series: 'parenchyma_studies{state="parked"}', values: 1x20}
      - {series: 'parenchyma_studies{state="stalled"}', values: 1x20}
      - {series: 'parenchyma_studies{state="blocked"}', values: 1x20}
      - {series: 'parenchyma_fetches{state="failed"}', values: 0x10 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 16m
        exp_samples:
          - {labels: '{alertname="ParenchymaWrongResultStands"}', value: 1}
          - {labels: '{alertname="ParenchymaStudiesNeedAttention"}', value: 4}
          - {labels: '{alertname="ParenchymaFetchesFailed"}', value: 1}
