# A rule file for Prometheus. The summaries use the label `node`, which the PodMonitor adds.
groups:
  - name: cni-shim
    rules:
      - alert: CniShimPodsWillFail
        expr: cni_shim_findings{severity="error"} > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Pods will fail on {{ $labels.node }}. Run `cni-shim doctor` there.
      - alert: CniShimChangeRefused
        expr: increase(cni_shim_changes_refused_total[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: A change of plugins was refused on {{ $labels.node }}. Read the log of its install container.
      - alert: CniShimK3sPluginsRefused
        expr: cni_shim_findings_by_id{id="sync-refused"} > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: k3s was upgraded on {{ $labels.node }}, and its plugins were not. Run `cni-shim doctor` there.
      - alert: CniShimPluginOverwritten
        expr: cni_shim_plugin_info{bundle="(foreign)"}
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: An installer has replaced {{ $labels.plugin }} on {{ $labels.node }}. Run `cni-shim status` there.
      - alert: CniShimHealIncomplete
        expr: cni_shim_heal_succeeded == 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A fault on {{ $labels.node }} could not be repaired. Run `cni-shim heal` there to see it.
      - alert: CniShimNodeHeld
        expr: cni_shim_held == 1
        for: 24h
        labels:
          severity: info
        annotations:
          summary: Someone has taken {{ $labels.node }} off the declared plugins. Run `cni-shim status` there.
      # This metric is kube-state-metrics's.
      - alert: CniShimRolloutBlocked
        expr: kube_daemonset_status_number_unavailable{daemonset="cni-shim"} > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Rollouts wait for {{ $value }} node(s) that are offline, refused a change or failed doctor.
