use crate::fault::{Fault, error, harmless, warning};

/// Leases for 10.42.0.2 up to 10.42.0.$1, each of a pod that the runtime knows.
const LEASE: &str = r#"
    LEASES=/var/lib/cni/networks/cbr0
    mkdir -p $LEASES /var/lib/cni/results
    lease() {
        for n in $(seq 2 $1); do
            printf 'pod-%064d\r\neth0' $n >$LEASES/10.42.0.$n
            : >/var/lib/cni/results/cbr0-pod-$(printf %064d $n)-eth0
        done
        touch -d '1 hour ago' $LEASES/*
    }
"#;

pub const WHEREABOUTS: &str = r#"
    put $NET/whereabouts.d/whereabouts.conf '{"kubernetes": {"kubeconfig": "/tmp/kubeconfig"}}'
    touch kubeconfig
"#;

pub fn faults() -> Vec<Fault> {
    [files(), plugins(), ranges(), leases()].into_iter().flatten().collect()
}

fn files() -> Vec<Fault> {
    let invalid = |case, script| error("config-invalid", case, script);
    vec![
        error("config-none", "empty", "mv $NET/10-lab.conflist $NET/10-lab.conflist.bak"),
        error("config-none", "absent", "rm -r $NET"),
        invalid("comma", r#"put $NET/05.conf '{' '  "type": "bridge",' '}'"#)
            .says("line 3 column 1"),
        invalid("comment", "sed -i '1a // mine' $NET/*").says("comment at line 2"),
        invalid("bom", r"sed -i '1s/^/\xef\xbb\xbf/' $NET/*")
            .says("runtime will reject")
            .says("byte order mark"),
        invalid("fifo", "mkfifo $NET/05.conf").says("not a regular file"),
        invalid("huge", "truncate -s 100G $NET/05.conf").says("16 MiB"),
        invalid("name", "sed -i 's/cbr0/my net/' $NET/*").says("\"my net\""),
        invalid("meta_plugin", r#"network '"type": "cni-shim"'"#).says("\"plugin\""),
        invalid("bundle", r#"network '"type": "cni-shim", "plugin": "bridge", "bundle": 1.9'"#)
            .says("must be a string"),
        invalid(
            "thick_multus",
            r#"network '"type": "multus", "clusterNetwork": "/host/etc/cni/net.d/10-gone.conflist"'"#,
        )
        .says("in /etc/cni/net.d/10-gone.conflist"),
        warning("config-invalid", "unused", "put $NET/99.conf '{'").says("99.conf"),
        harmless("crlf_and_any_case", r#"sed -i 's/"type"/"Type"/; s/$/\r\n/' $NET/*"#),
        error("config-leftover", "cilium", r#"network '"type": "cilium-cni"'"#)
            .says("05-first.conf")
            .says("cilium-cni")
            .says("10-lab.conflist"),
    ]
}

fn plugins() -> Vec<Fault> {
    let subnet_file = |case, script| error("flannel-subnet-file", case, script);
    let whereabouts = r#"ipam whereabouts '"range": "172.17.0.0/24"'"#;
    vec![
        error("plugin-missing", "chain", "sed -i s/portmap/firewall/ $NET/*").says("firewall"),
        error(
            "plugin-missing",
            "delegate",
            r#"sed -i 's/"hairpinMode": true/"type": "ipvlan"/' $NET/*"#,
        )
        .says("ipvlan"),
        error(
            "plugin-missing",
            "bundle",
            r#"rm $NET/*; network '"type": "cni-shim", "plugin": "bridge", "bundle": "fake@2"'"#,
        )
        .says("fake@2"),
        warning("plugin-missing", "unused", r#"put $NET/99.conf '{"name": "n", "type": "ptp"}'"#),
        harmless("foreign_plugin", r#"plugin $BIN/kube-ovn; network '"type": "kube-ovn"'"#),
        harmless(
            "antrea",
            r#"plugin $BIN/antrea; network '"type": "antrea", "ipam": {"type": "host-local"}'
               $BIN/cni-shim remove host-local --force; rm $NET/10*"#,
        ),
        error(
            "version-unspoken",
            "too_new",
            r#"network '"type": "bridge"'; sed -i s/1.0.0/1.1.0/ $NET/05*"#,
        )
        .says("1.1.0"),
        error(
            "option-unsupported",
            "vlan",
            r#"$BIN/cni-shim install "$NATIVE" --only bridge
               network '"type": "bridge", "vlan": 7'"#,
        )
        .with_native()
        .says("vlan"),
        subnet_file("absent", "rm /run/flannel/subnet.env").says("/run/flannel/subnet.env"),
        subnet_file("incomplete", "sed -i /MTU/d /run/flannel/subnet.env").says("FLANNEL_MTU"),
        subnet_file("quoted", r#"sed -i 's/SUBNET=\(.*\)/SUBNET="\1"/' /run/flannel/subnet.env"#)
            .says("FLANNEL_SUBNET"),
        error("whereabouts-paths", "defaults", whereabouts).says("configuration_path"),
        error(
            "whereabouts-paths",
            "kubeconfig",
            format!("{WHEREABOUTS} {whereabouts}; rm kubeconfig"),
        )
        .says("/tmp/kubeconfig"),
        error(
            "whereabouts-paths",
            "kubernetes_dir_comes_first",
            format!(
                "{WHEREABOUTS} {whereabouts}
                 put /etc/kubernetes/cni/net.d/whereabouts.d/whereabouts.conf '{{}}'"
            ),
        )
        .says("no kubeconfig"),
        harmless("whereabouts", format!("{WHEREABOUTS} {whereabouts}")),
    ]
}

fn ranges() -> Vec<Fault> {
    let invalid = |case, ipam| error("range-invalid", case, format!("ipam host-local '{ipam}'"));
    vec![
        invalid("prefix", r#""subnet": "10.1.0.0/33""#).says("10.1.0.0/33"),
        invalid("host_bits", r#""subnet": "10.1.0.1/24""#).says("write 10.1.0.0/24"),
        invalid("none", r#""range": "10.1.0.0/24""#).says("no \"subnet\""),
        invalid("outside", r#""subnet": "fd00::/64", "rangeEnd": "fd01::9""#).says("fd01::9"),
        invalid("families", r#""ranges": [[{"subnet": "10.1.0.0/24"}, {"subnet": "fd00::/64"}]]"#)
            .says("each family"),
        invalid("overlap", r#""ranges": [[{"subnet": "fd00::/64"}], [{"subnet": "fd00::/80"}]]"#)
            .says("overlap"),
        harmless(
            "dual_stack",
            r#"ipam host-local '"ranges": [[{"subnet": "10.1.0.0/24"}],
                                           [{"subnet": "fd00::/64"}]]'"#,
        ),
        warning(
            "range-overlap",
            "two_networks_a_pod",
            r#"ipam host-local '"subnet": "10.42.0.128/25"'
               put $CONTAINERD 'version = 3' "$CNI" 'max_conf_num = 2'"#,
        )
        .says("10.42.0.130-10.42.0.254"),
        harmless("overlap_with_an_unused_file", r#"ipam host-local '"subnet": "10.42.0.0/24"'"#),
    ]
}

fn leases() -> Vec<Fault> {
    let with = |script| format!("{LEASE} {script}");
    vec![
        harmless("a_full_node_of_110_pods", with("lease 111")),
        warning("range-used-up", "nearly", with("lease 240")).says("239 of the 253"),
        error("range-used-up", "wholly", with("lease 254")).says("253 of the 253"),
        warning("lease-orphaned", "forgotten", with("lease 30; rm /var/lib/cni/results/*003-eth0"))
            .says("of 10.42.0.3 "),
        error(
            "range-used-up",
            "canal",
            with(
                r#"lease 254; ipam host-local '"subnet": "usePodCidr"'; sed -i s/first/cbr0/ $NET/05*"#,
            ),
        ),
        warning(
            "lease-orphaned",
            "netns_gone",
            with(r#"lease 9; put /var/lib/cni/results/*004-eth0 '{"netns": "/run/netns/gone"}'"#),
        )
        .says("of 10.42.0.4 "),
        warning("lease-orphaned", "empty", with(": >$LEASES/fd00::9; lease 2")).says("fd00::9"),
        harmless("lease_of_an_add_in_progress", with("printf %064d 1 >$LEASES/10.42.0.2")),
    ]
}
