# A rule file for Prometheus. The summaries use the label `node`, which the PodMonitor adds.
groups:
  - name: cni-shim
    rules:
      - alert: CniShimPodsFailing
        expr: cni_shim_pods_stuck == 1
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Pods do not start on {{ $labels.node }}. Run `cni-shim doctor` there.
      - alert: CniShimSomePodsFailing
        expr: avg_over_time(cni_shim_findings_by_id{id="pods-failing"}[15m]) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Some pods fail on {{ $labels.node }}. Run `cni-shim trace show --failed` there.
      - alert: CniShimPodsWillFail
        expr: cni_shim_findings{severity="error"} > ignoring (severity) cni_shim_pods_stuck
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Pods will fail on {{ $labels.node }}. Run `cni-shim doctor` there.
      - alert: CniShimBuildRejected
        expr: cni_shim_findings_by_id{id="build-rejected"} > 0
        labels:
          severity: warning
        annotations:
          summary: A new build of a plugin was rejected on {{ $labels.node }}. Run `cni-shim doctor` there.
      - alert: CniShimBuildOutdated
        expr: cni_shim_findings_by_id{id="build-outdated"} > 0
        for: 1h
        labels:
          severity: info
        annotations:
          summary: A build on {{ $labels.node }} hides a newer one. Run `cni-shim doctor` there.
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
      # heal adopts most of installers' files at once, so this is one that it leaves, such as a script.
      - alert: CniShimPluginOverwritten
        expr: cni_shim_plugin_info{bundle="(foreign)"}
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: An installer has replaced {{ $labels.plugin }} on {{ $labels.node }}. Run `cni-shim status` there.
      # heal ends each of these faults within minutes, so only their number shows that something is wrong.
      - alert: CniShimRepairsRepeat
        expr: >-
          changes(cni_shim_heal_repairs_total{outcome="done",kind=~"stable-directory|lost-rules|dead-pod"}[6h]) >= 6
        labels:
          severity: warning
        annotations:
          summary: heal keeps repairing {{ $labels.kind }} on {{ $labels.node }}. Its syslog says what breaks.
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
      # This metric is kube-state-metrics's. Every node is unavailable for a while during a rollout,
      # so it waits only if no further node has been updated.
      - alert: CniShimRolloutBlocked
        expr: >-
          kube_daemonset_status_number_unavailable{daemonset="cni-shim"} > 0
          unless changes(kube_daemonset_status_updated_number_scheduled{daemonset="cni-shim"}[15m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Rollouts wait for {{ $value }} node(s) that are offline, refused a change or failed doctor.
