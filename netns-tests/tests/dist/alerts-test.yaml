# For `promtool test rules`: each alert fires for the faulty node, and none for the sound one.
rule_files: [../../../packaging/kubernetes/chart/alerts.yaml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      - {series: 'cni_shim_findings{node="faulty",severity="error"}', values: 1+0x300}
      - {series: 'cni_shim_findings{node="sound",severity="error"}', values: 0+0x300}
      - {series: 'cni_shim_findings{node="sound",severity="warning"}', values: 1+0x300}
      - {series: 'cni_shim_findings_by_id{node="faulty",id="sync-refused"}', values: 1+0x300}
      - {series: 'cni_shim_findings_by_id{node="sound",id="link-absolute"}', values: 1+0x300}
      - {series: 'cni_shim_changes_refused_total{node="faulty"}', values: 0+1x300}
      - {series: 'cni_shim_changes_refused_total{node="sound"}', values: 3+0x300}
      - {series: 'cni_shim_plugin_info{node="faulty",bundle="(foreign)"}', values: 1+0x300}
      - {series: 'cni_shim_plugin_info{node="sound",bundle="k3s"}', values: 1+0x300}
      - {series: 'cni_shim_heal_succeeded{node="faulty"}', values: 0+0x300}
      - {series: 'cni_shim_heal_succeeded{node="sound"}', values: 1+0x300}
      - {series: 'cni_shim_held{node="faulty"}', values: 1+0x300}
      - {series: 'cni_shim_held{node="sound"}', values: 0+0x300}
      - {series: 'kube_daemonset_status_number_unavailable{daemonset="cni-shim"}', values: 1+0x300}
      - {series: 'kube_daemonset_status_number_unavailable{daemonset="other"}', values: 1+0x300}
    promql_expr_test:
      - expr: count by (alertname, node, daemonset) (ALERTS{alertstate="firing"})
        eval_time: 25h
        exp_samples:
          - {labels: '{alertname="CniShimPodsWillFail",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimChangeRefused",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimK3sPluginsRefused",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimPluginOverwritten",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimHealIncomplete",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimNodeHeld",node="faulty"}', value: 1}
          - {labels: '{alertname="CniShimRolloutBlocked",daemonset="cni-shim"}', value: 1}
