# Alert rules for slotmesh nodes. docs/deploy.md lists them.
groups:
  - name: slotmesh
    rules:
      # Each session and spare has one tree. Others are ending, which takes a few seconds.
      - alert: SlotmeshProcessesAboveBaseline
        expr: slotmesh_processes - slotmesh_sessions - slotmesh_spares > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.service }} has {{ $value }} process trees that no session or spare accounts for"
          action: Run `slotmesh ps` and `slotmesh doctor`.

      - alert: SlotmeshSpawnsWithoutExits
        expr: >-
          increase(slotmesh_spawns_total[30m]) > 10
          unless ignoring (reason) (increase(slotmesh_exits_total[30m]) > 0)
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.service }} keeps starting processes, and none ends"
          action: Look in `slotmesh ps` for a caller that holds sessions open.

      - alert: SlotmeshPoolFull
        expr: increase(slotmesh_refusals_total{reason="full"}[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.service }} is refusing sessions for lack of a slot"
          action: See who holds them with `slotmesh ps`, or raise the service's `slots`.

      - alert: SlotmeshProbeFailing
        expr: slotmesh_service_healthy == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.service }} fails its probe"
          action: Read `slotmesh logs {{ $labels.service }}`.

      - alert: SlotmeshPartnerOffline
        expr: slotmesh_partner_online == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: "No node of {{ $labels.partner }} is connected"
          action: Run `slotmesh partners` for the last error.
