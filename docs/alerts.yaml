# Prometheus rules for the metrics of `postrider relay --listen`. runbook.md says what to do for each.
# Every relay process reports the same gauges, so the rules take the greatest.
groups:
  - name: postrider
    rules:
      - alert: PostriderLag
        expr: max by (database, owner) (postrider_lag_seconds) > 60
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.owner }} is {{ $value | humanizeDuration }} behind"
          runbook: runbook.md#postriderlag
      - alert: PostriderGapAge
        expr: max by (database, owner) (postrider_gap_age_seconds) > 300
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.owner }} has been missing a stream's versions for {{ $value | humanizeDuration }}"
          runbook: runbook.md#postridergapage
      - alert: PostriderDeadLetters
        expr: max by (database, owner) (postrider_dead_letters) > 0
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.owner }} has {{ $value }} dead letters, each of which holds its stream"
          runbook: runbook.md#postriderdeadletters
      - alert: PostriderHeldTooLong
        expr: >-
          max by (database, owner) (postrider_held_age_seconds) > 3600
          unless max by (database, owner) (postrider_dead_letters) > 0
          unless max by (database, owner) (postrider_gaps) > 0
        for: 1m
        labels: {severity: ticket}
        annotations:
          summary: "{{ $labels.owner }} has held a message for {{ $value | humanizeDuration }}"
          runbook: runbook.md#postriderheldtoolong
      - alert: PostriderNotRunning
        expr: max by (database, owner, state) (postrider_state{state=~"stopped|failing"}) == 1
        for: 5m
        labels: {severity: page}
        annotations:
          summary: "{{ $labels.owner }} is {{ $labels.state }}"
          runbook: runbook.md#postridernotrunning
      - alert: PostriderBlind
        expr: max by (database) (postrider_database_up) == 0 or absent(postrider_database_up)
        for: 5m
        labels: {severity: page}
        annotations:
          summary: No relay reports this database's status, so the other alerts cannot fire
          runbook: runbook.md#postriderblind
