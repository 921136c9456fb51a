groups:
  - name: parenchyma
    rules:
      - alert: ParenchymaDown
        expr: up{job="parenchyma"} == 0 or absent(up{job="parenchyma"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The node does not answer, or refuses the token. See its log.

      - alert: ParenchymaRestarting
        expr: changes(process_start_time_seconds{job="parenchyma"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: The node keeps restarting. See its log.

      - alert: ParenchymaDiskFull
        expr: parenchyma_disk_free_bytes < parenchyma_disk_reserve_bytes
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: The disk is down to its reserve, and images are refused. Free disk space.

      # Half of the headroom that retention keeps by default.
      - alert: ParenchymaDiskLow
        expr: parenchyma_disk_free_bytes - parenchyma_disk_reserve_bytes < 2 * 1024 ^ 3
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Images will be refused within 2 GiB. Free disk space, or shorten retention.

      - alert: ParenchymaObjectsRefused
        expr: increase(parenchyma_objects_refused_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: The node refused an object. Its log says why, and the sender must send it again.

      - alert: ParenchymaCallersRejected
        expr: increase(parenchyma_callers_rejected_total[15m]) > 5
        labels: {severity: warning}
        annotations:
          summary: Callers are being rejected. The log gives their addresses and the cause.

      # Three days is longer than a weekend. The offset skips a node that is newer than that.
      - alert: ParenchymaNothingReceived
        expr: increase(parenchyma_objects_received_total[3d]) == 0 and parenchyma_objects_received_total offset 3d
        labels: {severity: warning}
        annotations:
          summary: Nothing has arrived for three days. Check the routing in the PACS.

      - alert: ParenchymaQueueSlow
        expr: parenchyma_queue_wait_seconds > 15 * 60
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A study has waited {{ $value | humanizeDuration }} for a worker. See the log, or add workers.

      # A released result is already old when it enters the outbox, so `for` gives it time to be sent.
      - alert: ParenchymaDeliveryStuck
        expr: parenchyma_outbox_age_seconds > 5 * 60
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Results are not reaching {{ $labels.destination }}. Test it with `parenchyma check`.

      - alert: ParenchymaWrongResultStands
        expr: parenchyma_studies{state="flagged"} > 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: A destination has a result that is no longer valid, and it has not been withdrawn there.

      - alert: ParenchymaStudiesNeedAttention
        expr: parenchyma_studies{state=~"failed|parked|stalled|blocked"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Studies that are {{ $labels.state }}: {{ $value }}. `parenchyma studies list` says why."

      - alert: ParenchymaFetchesFailed
        expr: delta(parenchyma_fetches{state="failed"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A study could not be fetched from a peer. See the log.
