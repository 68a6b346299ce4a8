use crate::fault::{Fault, error, harmless, warning};

const CRIO: &str = "rm $CONTAINERD; put /etc/crio/crio.conf '[crio]'";
const MULTUS: &str = r#"network '"type": "multus", "binDir": "/opt/old",
    "clusterNetwork": "'$NET/10-lab.conflist'"'"#;

/// Starts a process called containerd, with a `--config` of its own, by way of the command `$1`.
const RUN: &str = r#"
    put other.toml 'version = 3' "$CNI" 'bin_dir = "/a"'
    put containerd '#!/bin/sh' 'echo >started' 'sleep 600; exit'
    chmod +x containerd; mkfifo -m 666 started
    run() { $1 ./containerd --config other.toml </dev/null >/dev/null 2>&1 & cat started; }
"#;

/// Both run, and only containerd would need loopback.
const BESIDE_CRIO: &str = r#"put other.toml 'version = 3'; run env; cp containerd crio
    ./crio </dev/null >/dev/null 2>&1 & cat started
    $BIN/cni-shim remove loopback --force"#;

pub fn faults() -> Vec<Fault> {
    vec![
        error("runtime-other-dir", "running", format!("{RUN} run env")).says("/tmp/other.toml"),
        harmless("a_users_process_called_containerd", format!("{RUN} run 'setpriv --reuid=65534'")),
        error(
            "runtime-other-dir",
            "a_flag_of_crio",
            format!(
                r#"{RUN} {CRIO}; cp containerd crio
                put /etc/crio/crio.conf '[crio.network]' "plugin_dirs = ['$BIN']"
                ./crio --cni-plugin-dir '/a, /b,' --cni-plugin-dir=/c </dev/null >/dev/null 2>&1 &
                cat started"#
            ),
        )
        .says("from /a, /b, /c")
        .says("`--cni-plugin-dir /opt/cni/bin`"),
        harmless("a_containerd_beside_crio", format!("{RUN} {BESIDE_CRIO}")),
        error(
            "plugin-missing",
            "kubelet_on_the_containerd_beside_crio",
            format!(
                "{RUN} {BESIDE_CRIO}; put /var/lib/kubelet/config.yaml 'cgroupDriver: cgroupfs' \
                 'containerRuntimeEndpoint: unix:///run/containerd/containerd.sock'"
            ),
        ),
        harmless("an_empty_k3s_directory", "mkdir -p /var/lib/rancher/k3s"),
        warning("runtime-config-unreadable", "syntax", "echo '[plugins' >>$CONTAINERD")
            .says("line 2"),
        warning(
            "runtime-config-unreadable",
            "import",
            r#"echo 'imports = ["gone.toml"]' >>$CONTAINERD"#,
        )
        .says("/etc/containerd/gone.toml"),
        warning(
            "runtime-config-unreadable",
            "quoted_version",
            r#"put $CONTAINERD 'version = "2"'"#,
        )
        .says("`version` must be of type integer"),
        warning(
            "runtime-config-unreadable",
            "one_of_bin_dirs",
            r#"put $CONTAINERD 'version = 3' "$CNI" 'bin_dirs = "/a"'"#,
        )
        .says("`bin_dirs` must be of type array"),
        warning("runtime-config-unreadable", "bom", r"sed -i '1s/^/\xef\xbb\xbf/' $CONTAINERD")
            .says("byte order mark"),
        warning(
            "runtime-other-dir",
            "version_2",
            r#"cp -r source /opt/other
               put $CONTAINERD 'version = 2' "[$CRI_2.cni]" 'bin_dir = "/opt/other"'"#,
        )
        .says("--dir /opt/other")
        .says(r#"bin_dir = "/opt/cni/bin""#),
        error(
            "runtime-other-dir",
            "version_4_import",
            r#"put $CONTAINERD 'version = 4' 'imports = ["conf.d/*.toml"]'
               put /etc/containerd/conf.d/cni.toml 'version = 4' "$CNI" 'bin_dirs = ["/a", "/b"]'"#,
        )
        .says("from /a, /b")
        .says("conf.d/cni.toml"),
        error(
            "runtime-other-dir",
            "crio",
            format!("{CRIO}; put /etc/crio/crio.conf.d/9 '[crio.network]' 'plugin_dirs=[\"/a\"]'"),
        )
        .says("[crio.network] in /etc/crio/crio.conf.d/9"),
        error(
            "runtime-other-dir",
            "rke2",
            r#"rm $CONTAINERD
               put /var/lib/rancher/rke2/agent/etc/containerd/config.toml \
                   'version = 3' "$CNI" 'bin_dir = "/a"'"#,
        )
        .says("config-v3.toml.tmpl"),
        error(
            "runtime-other-dir",
            "k0s",
            r#"rm $CONTAINERD; put /etc/k0s/containerd.toml 'version = 3' "$CNI" 'bin_dir = "/a"'"#,
        )
        .says("k0s's containerd"),
        harmless(
            "bin_dir_through_a_link",
            r#"ln -s $BIN /opt/link
               put $CONTAINERD 'version = 3' "$CNI" 'bin_dir = "/opt/link/"'"#,
        ),
        warning(
            "runtime-versioned-dir",
            "hash",
            r#"put $CONTAINERD 'version = 3' "$CNI" 'bin_dir = "/srv/k3s/data/5a64dad19f/bin"'"#,
        ),
        warning(
            "runtime-versioned-dir",
            "current",
            r#"put $CONTAINERD 'version = 3' "$CNI" 'bin_dir = "/srv/k3s/data/current/bin"'"#,
        )
        .says("data/current/bin"),
        warning(
            "entry-hidden",
            "earlier_bin_dir",
            r#"plugin /opt/old/bridge
               put $CONTAINERD 'version = 3' "$CNI" 'bin_dirs = ["/opt/old", "/opt/cni/bin"]'"#,
        )
        .says("/opt/old/bridge"),
        harmless(
            "later_bin_dir",
            r#"plugin /opt/more/bridge; plugin /opt/more/ptp; network '"type": "ptp"'
               put $CONTAINERD 'version = 3' "$CNI" 'bin_dirs = ["/opt/cni/bin", "/opt/more"]'"#,
        ),
        error(
            "plugin-missing",
            "entry_that_hides_a_later_bin_dir",
            r#"plugin /opt/more/portmap; cp $BIN/portmap entry
               $BIN/cni-shim remove portmap --force; cp entry $BIN/portmap
               put $CONTAINERD 'version = 3' "$CNI" 'bin_dirs = ["/opt/cni/bin", "/opt/more"]'"#,
        )
        .cured_by("install /opt/more/portmap"),
        error(
            "plugin-missing",
            "auxiliary_chain",
            format!(
                r#"{MULTUS}; sed -i 's/"binDir"/"auxiliaryCNIChainName": "more", &/' $NET/05*
                   plugin $BIN/passthru; put $NET/more/a.conf '{{"type": "tuning"}}'"#
            ),
        )
        .says("tuning"),
        warning(
            "add-on-stranded",
            "current",
            r#"plugin /opt/cni/1234abc/bin/cni; ln -s cni /opt/cni/1234abc/bin/bridge
               ln -s 1234abc /opt/cni/current; $BIN/cni-shim install
               plugin /opt/cni/current/bin/tuning"#,
        )
        .says("/opt/cni/current/bin/tuning")
        .cured_by("install"),
        warning("entry-hidden", "multus", format!("{MULTUS}; plugin /opt/old/host-local"))
            .says("binDir"),
        error("plugin-missing", "loopback", "$BIN/cni-shim remove loopback --force")
            .says("loopback"),
        harmless(
            "internal_loopback",
            r#"$BIN/cni-shim remove loopback --force
               put $CONTAINERD 'version = 3' "$CNI" 'use_internal_loopback = true'"#,
        ),
        warning("config-invalid", "crio_skips_it", format!("{CRIO}; put $NET/00.conf '{{'")),
    ]
}
