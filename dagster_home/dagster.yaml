# Dagster's instance settings. Each study gets a copy, which is its owner's to edit.
telemetry:
  enabled: false

nux:
  enabled: false

run_coordinator:
  module: dagster.core.run_coordinator
  class: QueuedRunCoordinator
  config:
    dequeue_interval_seconds: 1
    max_concurrent_runs: 6
    tag_concurrency_limits:
      # One run already fills the machine with worker processes.
      - key: dagster/backfill
        limit: 2

run_monitoring:
  enabled: true
  poll_interval_seconds: 30

# Messages go to the event log, and no worker's output is kept.
compute_logs:
  module: dagster._core.storage.noop_compute_log_manager
  class: NoOpComputeLogManager

# Every event would otherwise be printed as well. The event log still gets them all.
python_logs:
  python_log_level: WARNING

retention:
  sensor:
    purge_after_days:
      skipped: 1
      failure: 7
