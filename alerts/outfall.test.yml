# Run these tests with: promtool test rules alerts/outfall.test.yml
rule_files:
  - outfall.yml
tests:
  - name: a failed connector fires OutfallConnectorFailed but not OutfallNotPublishing
    interval: 1m
    input_series:
      - series: 'outfall_connector_state{connector="shop", instance="a", state="streaming"}'
        values: "1x4 0x20"
      - series: 'outfall_connector_state{connector="shop", instance="a", state="failed"}'
        values: "0x4 1x20"
    alert_rule_test:
      - eval_time: 4m
        alertname: OutfallConnectorFailed
        exp_alerts: []
      - eval_time: 7m
        alertname: OutfallConnectorFailed
        exp_alerts:
          - exp_labels: { connector: shop, severity: critical }
            exp_annotations: { summary: "Connector shop has stopped with a fault that you must fix. Run outfall status to see the cause.", runbook_url: "docs/runbooks.md#outfallconnectorfailed" }
      - eval_time: 20m
        alertname: OutfallNotPublishing
        exp_alerts: []
  - name: a takeover fires no alert, but having no publishing worker does
    interval: 1m
    input_series:
      - series: 'outfall_connector_state{connector="shop", instance="a", state="streaming"}'
        values: "1x4 0x30"
      - series: 'outfall_connector_state{connector="shop", instance="b", state="streaming"}'
        values: "0x4 1x9 0x20"
      - series: 'outfall_connector_state{connector="shop", instance="b", state="standby"}'
        values: "1x4 0x9 1x20"
    alert_rule_test:
      - eval_time: 14m
        alertname: OutfallNotPublishing
        exp_alerts: []
      - eval_time: 21m
        alertname: OutfallNotPublishing
        exp_alerts:
          - exp_labels: { connector: shop, severity: critical }
            exp_annotations: { summary: "No worker is publishing connector shop.", runbook_url: "docs/runbooks.md#outfallnotpublishing" }
  - name: OutfallDown fires only when every worker is down
    interval: 1m
    input_series:
      - series: 'up{job="outfall", instance="a"}'
        values: "0x20"
      - series: 'up{job="outfall", instance="b"}'
        values: "1x9 0x10"
    alert_rule_test:
      - eval_time: 9m
        alertname: OutfallDown
        exp_alerts: []
      - eval_time: 13m
        alertname: OutfallDown
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations: { summary: "Prometheus cannot reach any Outfall worker.", runbook_url: "docs/runbooks.md#outfalldown" }
  - name: lag fires an alert only if it persists
    interval: 1m
    input_series:
      - series: 'outfall_lag_seconds{connector="shop"}'
        values: "0 90 90 0 0 70+60x10"
    alert_rule_test:
      - eval_time: 4m
        alertname: OutfallLagHigh
        exp_alerts: []
      - eval_time: 11m
        alertname: OutfallLagHigh
        exp_alerts:
          - exp_labels: { connector: shop, severity: warning }
            exp_annotations: { summary: "Connector shop is more than a minute behind Postgres.", runbook_url: "docs/runbooks.md#outfalllaghigh" }
  - name: a large slot fires an alert only if it is growing
    interval: 1m
    input_series:
      - series: 'outfall_slot_retained_bytes{connector="shop"}'
        values: "0+100000000x40"
      - series: 'outfall_slot_retained_bytes{connector="draining"}'
        values: "9000000000-100000000x40"
    alert_rule_test:
      - eval_time: 20m
        alertname: OutfallSlotGrowing
        exp_alerts: []
      - eval_time: 30m
        alertname: OutfallSlotGrowing
        exp_alerts:
          - exp_labels: { connector: shop, severity: warning }
            exp_annotations: { summary: "The replication slot of connector shop retains more than 1 GiB of WAL, and the amount is growing.", runbook_url: "docs/runbooks.md#outfallslotgrowing" }
  - name: a slot at half of its limit fires an alert
    interval: 1m
    input_series:
      - series: 'outfall_slot_retained_bytes{connector="shop"}'
        values: "0+100x10"
      - series: 'outfall_slot_safe_wal_bytes{connector="shop"}'
        values: "1000-100x10"
    alert_rule_test:
      - eval_time: 5m
        alertname: OutfallSlotNearLimit
        exp_alerts: []
      - eval_time: 8m
        alertname: OutfallSlotNearLimit
        exp_alerts:
          - exp_labels: { connector: shop, severity: critical }
            exp_annotations: { summary: "The replication slot of connector shop has used half of max_slot_wal_keep_size. Postgres invalidates the slot at the limit.", runbook_url: "docs/runbooks.md#outfallslotnearlimit" }
  - name: dead letters and failing clean-up fire alerts only if they persist
    interval: 1m
    input_series:
      - series: 'outfall_dead_letters{connector="shop"}'
        values: "0 3 0 0 2x40"
      - series: 'outfall_cleanup_failing{connector="shop"}'
        values: "0x4 1x40"
    alert_rule_test:
      - eval_time: 6m
        alertname: OutfallDeadLetters
        exp_alerts: []
      - eval_time: 10m
        alertname: OutfallDeadLetters
        exp_alerts:
          - exp_labels: { connector: shop, severity: warning }
            exp_annotations: { summary: "Connector shop has dead letters. Run outfall dead-letters list to see the causes.", runbook_url: "docs/runbooks.md#outfalldeadletters" }
      - eval_time: 40m
        alertname: OutfallCleanupFailing
        exp_alerts:
          - exp_labels: { connector: shop, severity: warning }
            exp_annotations: { summary: "Connector shop keeps failing to delete published outbox rows.", runbook_url: "docs/runbooks.md#outfallcleanupfailing" }
  - name: a changed contract that is not in force for ten minutes fires an alert
    interval: 1m
    input_series:
      - series: 'outfall_contract_outdated{connector="shop"}'
        values: "0 1x20"
    alert_rule_test:
      - eval_time: 5m
        alertname: OutfallContractOutdated
        exp_alerts: []
      - eval_time: 12m
        alertname: OutfallContractOutdated
        exp_alerts:
          - exp_labels: { connector: shop, severity: warning }
            exp_annotations: { summary: "Connector shop cannot take up a changed contract. Run outfall status to see why.", runbook_url: "docs/runbooks.md#outfallcontractoutdated" }
  - name: a periodic check that fails for five minutes fires an alert
    interval: 1m
    input_series:
      - series: 'outfall_watch_failing{connector="shop"}'
        values: "0 1 0 0 1x10"
    alert_rule_test:
      - eval_time: 6m
        alertname: OutfallWatchFailing
        exp_alerts: []
      - eval_time: 10m
        alertname: OutfallWatchFailing
        exp_alerts:
          - exp_labels: { connector: shop, severity: warning }
            exp_annotations: { summary: "Connector shop cannot check its publication and its tables, so it would notice a gap late.", runbook_url: "docs/runbooks.md#outfallwatchfailing" }
  - name: a single unsigned message fires an alert
    interval: 1m
    input_series:
      - series: 'outfall_unsigned_messages_total{connector="shop"}'
        values: "0x4 1x10"
    alert_rule_test:
      - eval_time: 3m
        alertname: OutfallUnsignedMessages
        exp_alerts: []
      - eval_time: 7m
        alertname: OutfallUnsignedMessages
        exp_alerts:
          - exp_labels: { connector: shop, severity: warning }
            exp_annotations: { summary: "Connector shop has skipped WAL messages that were not signed.", runbook_url: "docs/runbooks.md#outfallunsignedmessages" }
  - name: a blocked table fires an alert
    interval: 1m
    input_series:
      - series: 'outfall_table_blocked{connector="shop",table="public.orders"}'
        values: "1x20"
    alert_rule_test:
      - eval_time: 1m
        alertname: OutfallTableBlocked
        exp_alerts: []
      - eval_time: 5m
        alertname: OutfallTableBlocked
        exp_alerts:
          - exp_labels: { connector: shop, table: public.orders, severity: critical }
            exp_annotations: { summary: "The changes of public.orders in connector shop wait in the WAL, because the registry has given their schema no id. Run outfall status to see why.", runbook_url: "docs/runbooks.md#outfalltableblocked" }
  - name: a stale table fires an alert unless it is being resynced
    interval: 1m
    input_series:
      - series: 'outfall_table_stale{connector="shop",table="public.orders"}'
        values: "1x20"
      - series: 'outfall_table_stale{connector="shop",table="public.users"}'
        values: "1x20"
      - series: 'outfall_table_resyncing{connector="shop",table="public.users"}'
        values: "1x20"
    alert_rule_test:
      - eval_time: 3m
        alertname: OutfallTableStale
        exp_alerts: []
      - eval_time: 10m
        alertname: OutfallTableStale
        exp_alerts:
          - exp_labels: { connector: shop, table: public.orders, severity: warning }
            exp_annotations: { summary: "The topic of public.orders in connector shop is not up to date, and no resync is running. Run outfall status to see why.", runbook_url: "docs/runbooks.md#outfalltablestale" }
  - name: an invalid file fires an alert for its worker
    interval: 1m
    input_series:
      - series: 'outfall_file_problems{instance="a"}'
        values: "1x20"
      - series: 'outfall_file_problems{instance="b"}'
        values: "0x20"
    alert_rule_test:
      - eval_time: 10m
        alertname: OutfallFileInvalid
        exp_alerts:
          - exp_labels: { instance: a, severity: warning }
            exp_annotations: { summary: "Worker a cannot take up a changed connector file, and would not start again. Its log says why.", runbook_url: "docs/runbooks.md#outfallfileinvalid" }
  - name: a forgotten pause fires OutfallPausedTooLong, and not OutfallLagHigh
    interval: 1m
    input_series:
      - series: 'outfall_connector_state{connector="shop", instance="a", state="paused"}'
        values: "1x70"
      - series: 'outfall_lag_seconds{connector="shop", instance="a"}'
        values: "0+60x70"
    alert_rule_test:
      - eval_time: 59m
        alertname: OutfallPausedTooLong
        exp_alerts: []
      - eval_time: 61m
        alertname: OutfallLagHigh
        exp_alerts: []
      - eval_time: 61m
        alertname: OutfallPausedTooLong
        exp_alerts:
          - exp_labels: { connector: shop, severity: warning }
            exp_annotations: { summary: "Connector shop has been paused for an hour, and its slot retains WAL.", runbook_url: "docs/runbooks.md#outfallpausedtoolong" }
