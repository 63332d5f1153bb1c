# Prometheus alert rules for Outfall. docs/runbooks.md has a section for each, under its name.
# They expect the scrape job to be called "outfall", and each connector's name to be unique.
groups:
  - name: outfall
    rules:
      - alert: OutfallConnectorFailed
        expr: max by (connector) (outfall_connector_state{state="failed"}) == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.connector }} has stopped and needs a person. Run outfall status."
      - alert: OutfallNotPublishing
        expr: max by (connector) (outfall_connector_state{state=~"streaming|backfilling|paused|failed"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No instance is publishing {{ $labels.connector }}."
      - alert: OutfallDown
        expr: absent(up{job="outfall"} == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No instance of Outfall answers."
      - alert: OutfallLagHigh
        expr: min by (connector) (outfall_lag_seconds) > 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.connector }} is more than a minute behind."
      - alert: OutfallSlotGrowing
        expr: max by (connector) (outfall_slot_retained_bytes > 1073741824 and delta(outfall_slot_retained_bytes[15m]) > 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The slot of {{ $labels.connector }} holds more than 1 GiB of WAL, and is growing."
      - alert: OutfallSlotNearLimit
        expr: min by (connector) (outfall_slot_safe_wal_bytes < outfall_slot_retained_bytes)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The slot of {{ $labels.connector }} has used half of max_slot_wal_keep_size."
      - alert: OutfallDeadLetters
        expr: max by (connector) (outfall_dead_letters) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Events of {{ $labels.connector }} wait as dead letters."
      - alert: OutfallWatchFailing
        expr: max by (connector) (outfall_watch_failing) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.connector }} cannot check its publication and its tables."
      - alert: OutfallUnsignedMessages
        expr: sum by (connector) (increase(outfall_unsigned_messages_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.connector }} has passed over WAL messages that were not signed."
      - alert: OutfallCleanupFailing
        expr: max by (connector) (outfall_cleanup_failing) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Clean-up of {{ $labels.connector }} keeps failing."
