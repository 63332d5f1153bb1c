# Prometheus alert rules for Outfall. docs/runbooks.md has a section for each alert, under the alert's name.
# The rules assume that the scrape job is named "outfall", and that every connector has a unique name.
# To make each runbook_url a link, replace docs/runbooks.md with the address of your copy of that page.
groups:
  - name: outfall
    rules:
      - alert: OutfallConnectorFailed
        expr: max by (connector) (outfall_connector_state{state="failed"} == 1 or outfall_connector_fault{code="slot-lost"})
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "Connector {{ $labels.connector }} has stopped with a fault that you must fix. Run outfall status to see the cause."
          runbook_url: docs/runbooks.md#outfallconnectorfailed
      - alert: OutfallNotPublishing
        expr: max by (connector) (outfall_connector_state{state=~"streaming|backfilling|paused|failed"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "No worker is publishing connector {{ $labels.connector }}."
          runbook_url: docs/runbooks.md#outfallnotpublishing
      - alert: OutfallPausedTooLong
        expr: max by (connector) (outfall_connector_state{state="paused"}) == 1
        for: 1h
        labels:
          severity: warning
        annotations:
          summary: "Connector {{ $labels.connector }} has been paused for an hour, and its slot retains WAL."
          runbook_url: docs/runbooks.md#outfallpausedtoolong
      - alert: OutfallDown
        expr: absent(up{job="outfall"} == 1)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "Prometheus cannot reach any Outfall worker."
          runbook_url: docs/runbooks.md#outfalldown
      - alert: OutfallLagHigh
        expr: min by (connector) (outfall_lag_seconds) > 60 unless max by (connector) (outfall_connector_state{state="paused"}) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Connector {{ $labels.connector }} is more than a minute behind Postgres."
          runbook_url: docs/runbooks.md#outfalllaghigh
      - alert: OutfallSlotGrowing
        expr: max by (connector) (outfall_slot_retained_bytes > 1073741824 and delta(outfall_slot_retained_bytes[15m]) > 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "The replication slot of connector {{ $labels.connector }} retains more than 1 GiB of WAL, and the amount is growing."
          runbook_url: docs/runbooks.md#outfallslotgrowing
      - alert: OutfallSlotNearLimit
        expr: min by (connector) (outfall_slot_safe_wal_bytes < outfall_slot_retained_bytes)
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "The replication slot of connector {{ $labels.connector }} has used half of max_slot_wal_keep_size. Postgres invalidates the slot at the limit."
          runbook_url: docs/runbooks.md#outfallslotnearlimit
      - alert: OutfallDeadLetters
        expr: max by (connector) (outfall_dead_letters) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Connector {{ $labels.connector }} has dead letters. Run outfall dead-letters list to see the causes."
          runbook_url: docs/runbooks.md#outfalldeadletters
      - alert: OutfallWatchFailing
        expr: max by (connector) (outfall_watch_failing) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Connector {{ $labels.connector }} cannot check its publication and its tables, so it would notice a gap late."
          runbook_url: docs/runbooks.md#outfallwatchfailing
      - alert: OutfallUnsignedMessages
        expr: sum by (connector) (increase(outfall_unsigned_messages_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: "Connector {{ $labels.connector }} has skipped WAL messages that were not signed."
          runbook_url: docs/runbooks.md#outfallunsignedmessages
      - alert: OutfallContractOutdated
        expr: max by (connector) (outfall_contract_outdated) == 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Connector {{ $labels.connector }} cannot take up a changed contract. Run outfall status to see why."
          runbook_url: docs/runbooks.md#outfallcontractoutdated
      - alert: OutfallFileInvalid
        expr: max by (instance) (outfall_file_problems) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Worker {{ $labels.instance }} cannot take up a changed connector file, and would not start again. Its log says why."
          runbook_url: docs/runbooks.md#outfallfileinvalid
      - alert: OutfallCleanupFailing
        expr: max by (connector) (outfall_cleanup_failing) == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: "Connector {{ $labels.connector }} keeps failing to delete published outbox rows."
          runbook_url: docs/runbooks.md#outfallcleanupfailing
      - alert: OutfallTableBlocked
        expr: max by (connector, table) (outfall_table_blocked) == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The changes of {{ $labels.table }} in connector {{ $labels.connector }} wait in the WAL, because the registry has given their schema no id. Run outfall status to see why."
          runbook_url: docs/runbooks.md#outfalltableblocked
      - alert: OutfallTableStale
        expr: max by (connector, table) (outfall_table_stale) == 1 unless max by (connector, table) (outfall_table_resyncing) == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "The topic of {{ $labels.table }} in connector {{ $labels.connector }} is not up to date, and no resync is running. Run outfall status to see why."
          runbook_url: docs/runbooks.md#outfalltablestale
