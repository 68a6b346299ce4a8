# For `promtool test rules`: each alert fires for the node with its fault, and none for the sound one.
rule_files: [../../../packaging/kubernetes/chart/alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - {series: 'cni_shim_findings{node="faulty",severity="error"}', values: 1+0x300}
      - {series: 'cni_shim_findings{node="down",severity="error"}', values: 1+0x300}
      - {series: 'cni_shim_findings{node="tenant",severity="error"}', values: 0+0x300}
      - {series: 'cni_shim_findings{node="sound",severity="error"}', values: 0+0x300}
      - {series: 'cni_shim_findings{node="sound",severity="warning"}', values: 1+0x300}
      - {series: 'cni_shim_pods_stuck{node="faulty"}', values: 0+0x300}
      - {series: 'cni_shim_pods_stuck{node="down"}', values: 1+0x300}
      - {series: 'cni_shim_pods_stuck{node="tenant"}', values: 0+0x300}
      - {series: 'cni_shim_pods_stuck{node="sound"}', values: 0+0x300}
      - {series: 'cni_shim_findings_by_id{node="tenant",id="pods-failing"}', values: 1+0x297 0 1 1}
      - {series: 'cni_shim_findings_by_id{node="sound",id="pods-failing"}', values: 0+0x300}
      - {series: 'cni_shim_findings_by_id{node="faulty",id="sync-refused"}', values: 1+0x300}
      - {series: 'cni_shim_findings_by_id{node="faulty",id="build-rejected"}', values: 1+0x300}
      - {series: 'cni_shim_findings_by_id{node="faulty",id="build-outdated"}', values: 1+0x300}
      - {series: 'cni_shim_findings_by_id{node="sound",id="link-absolute"}', values: 1+0x300}
      - {series: 'cni_shim_plugin_info{node="faulty",bundle="(foreign)"}', values: 1+0x300}
      - {series: 'cni_shim_plugin_info{node="sound",bundle="core"}', values: 1+0x300}
      - {series: 'cni_shim_changes_refused_total{node="faulty"}', values: 0+1x300}
      - {series: 'cni_shim_changes_refused_total{node="sound"}', values: 3+0x300}
      - {series: 'cni_shim_heal_repairs_total{node="faulty",kind="lost-rules",outcome="done"}', values: 0+1x300}
      # One reload of the firewall, with many pods.
      - {series: 'cni_shim_heal_repairs_total{node="sound",kind="lost-rules",outcome="done"}', values: 0+0x290 40+0x9}
      - {series: 'cni_shim_heal_succeeded{node="faulty"}', values: 0+0x300}
      - {series: 'cni_shim_heal_succeeded{node="sound"}', values: 1+0x300}
      - {series: 'cni_shim_held{node="faulty"}', values: 1+0x300}
      - {series: 'cni_shim_held{node="sound"}', values: 0+0x300}
      - {series: 'kube_daemonset_status_number_unavailable{daemonset="cni-shim",node="faulty"}', values: 1+0x300}
      - {series: 'kube_daemonset_status_updated_number_scheduled{daemonset="cni-shim",node="faulty"}', values: 1+0x300}
      # A long rollout that goes on.
      - {series: 'kube_daemonset_status_number_unavailable{daemonset="cni-shim",node="sound"}', values: 1+0x300}
      - {series: 'kube_daemonset_status_updated_number_scheduled{daemonset="cni-shim",node="sound"}', values: 1+1x300}
      - {series: 'kube_daemonset_status_number_unavailable{daemonset="other"}', values: 1+0x300}
    promql_expr_test:
      - expr: count by (alertname, node) (ALERTS{alertstate="firing"})
        eval_time: 25h
        exp_samples:
          - {labels: '{alertname="CniShimPodsFailing",node="down"}', value: 1}
          - {labels: '{alertname="CniShimSomePodsFailing",node="tenant"}', value: 1}
          - {labels: '{alertname="CniShimPodsWillFail",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimBuildRejected",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimBuildOutdated",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimChangeRefused",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimK3sPluginsRefused",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimPluginOverwritten",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimRepairsRepeat",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimHealIncomplete",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimNodeHeld",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimRolloutBlocked",node="faulty"}', value: 1}
