use crate::fault::{Fault, harmless, warning};

const CALICO: &str =
    r#"network '"type": "calico", "ipam": {"type": "host-local", "subnet": "usePodCidr"}'"#;
const READ_ONLY: &str = "mount -t tmpfs -o ro none /usr/libexec";
const KUBELET: &str = "put /var/lib/kubelet/config.yaml 'kind: KubeletConfiguration'";
const ON_SYSTEMD: &str = "'cgroupDriver: systemd'";
const SYSTEMD_CGROUP: &str = r#"put $CONTAINERD 'version = 2' \
    "[$CRI_2.containerd.runtimes.runc.options]" 'SystemdCgroup = true'"#;

/// Installs a kubelet of this release, which is not running, with these lines of configuration.
fn kubelet(release: &str, lines: &str) -> String {
    format!(
        "put /opt/bin/kubelet '#!/bin/sh' 'echo Kubernetes v{release}.2'; chmod +x /opt/bin/kubelet
         {KUBELET} {lines}"
    )
}

pub fn faults() -> Vec<Fault> {
    let mismatch = |case, script: String| warning("cgroup-driver-mismatch", case, script);
    let gate =
        |is_on| format!("{ON_SYSTEMD} 'featureGates: {{KubeletCgroupDriverFromCRI: {is_on}}}'");
    let crio = "rm $CONTAINERD; put /etc/crio/crio.conf '[crio]'";
    vec![
        harmless("calico", CALICO),
        harmless("calicos_faults_without_calico", format!("{READ_ONLY}; mount --make-rprivate /")),
        warning("flexvolume-read-only", "usr", format!("{CALICO}; {READ_ONLY}"))
            .says("volumePluginDir"),
        warning("flexvolume-read-only", "new_node", format!("rm $NET/*; {READ_ONLY}"))
            .after("error config-none"),
        harmless(
            "flexvolume_moved",
            format!("{CALICO}; {READ_ONLY}; {KUBELET} 'volumePluginDir: /var/lib/v'"),
        ),
        harmless(
            "flexvolume_moved_by_k3s",
            format!(
                "{CALICO}; {READ_ONLY}; put /etc/rancher/k3s/config.yaml 'kubelet-arg: \
                 [volume-plugin-dir=/opt/v]'"
            ),
        ),
        warning("mount-not-shared", "root", format!("{CALICO}; mount --make-private /"))
            .says("rshared /`"),
        warning("mount-not-shared", "sys", format!("{CALICO}; mount --make-private /sys"))
            .says("rshared /sys`"),
        harmless("kubelet_asks_containerd_2_for_its_driver", kubelet("1.31", ON_SYSTEMD)),
        harmless(
            "kubelet_asks_crio_for_its_driver",
            format!("{crio}; {}", kubelet("1.34", "'cgroupDriver: cgroupfs'")),
        ),
        harmless("kubelet_of_an_unknown_release", kubelet("unknown", ON_SYSTEMD)),
        harmless("kubelet_1_30_is_told_to_ask", kubelet("1.30", &gate(true))),
        mismatch("kubelet_1_30", kubelet("1.30", ON_SYSTEMD)).says("SystemdCgroup = true"),
        mismatch("kubelet_1_30_by_default", format!("{crio}; {}", kubelet("1.30", "")))
            .says("cgroupDriver: systemd"),
        mismatch("kubelet_is_told_not_to_ask", kubelet("1.31", &gate(false))),
        mismatch(
            "kubelet_is_told_not_to_ask_by_a_flag",
            kubelet("1.31", &gate(true))
                + "; put /var/lib/kubelet/kubeadm-flags.env \
                   'KUBELET_KUBEADM_ARGS=\"--feature-gates=A=true,KubeletCgroupDriverFromCRI=false\"'",
        ),
        mismatch(
            "kubelet_cannot_ask_containerd_1",
            format!("put $CONTAINERD 'version = 2'; {}", kubelet("1.34", ON_SYSTEMD)),
        ),
        warning(
            "cgroup-driver-mismatch",
            "kubelet_by_default",
            format!("{KUBELET}; {SYSTEMD_CGROUP}"),
        )
        .says("cgroupDriver: systemd"),
        harmless(
            "cgroup_drivers_agree",
            format!("{KUBELET} 'cgroupDriver: systemd'; {SYSTEMD_CGROUP}"),
        ),
    ]
}
