//! hostPort rules that have outlived their pod.

use std::os::unix::fs::symlink;
use std::process::Command;

use cni_shim_lab::Component::{Native, Plugins19, Shim};
use cni_shim_lab::{Attachment, Caller, Netns, Run, Test, assert_nothing_left, files, sh};
use serde_json::{Value, json};

use crate::fault::{Fault, error, findings, harmless, healthy_node, warning};

pub fn faults() -> Vec<Fault> {
    let rule = |comment: &str| {
        format!(
            "iptables-nft -t nat -N CNI-HOSTPORT-DNAT
             iptables-nft -t nat -A CNI-HOSTPORT-DNAT -m comment --comment '{comment}'"
        )
    };
    let accept = "iptables -t nat -A PREROUTING -i eth1 -j ACCEPT";
    let native_mapping = r#"ip link set lo up; ip netns add pod; ln -s $NATIVE portmap
        echo '{"cniVersion": "1.0.0", "name": "cbr0", "runtimeConfig":
               {"portMappings": [{"hostPort": 80, "containerPort": 80, "protocol": "tcp"}]},
               "prevResult": {"cniVersion": "1.0.0", "ips": [{"address": "10.42.0.2/24"}]}}' |
            CNI_COMMAND=ADD CNI_CONTAINERID=pod CNI_NETNS=/run/netns/pod CNI_IFNAME=eth0 \
            CNI_PATH=/ ./portmap
        put /var/lib/cni/results/cbr0-pod-eth0 \
            '{"containerId": "pod", "ifName": "eth0", "netns": "/run/netns/pod"}'"#;
    vec![
        warning("hostport-stale", "with_no_cache", rule(r#"dnat name: "cbr0" id: "5f1c""#))
            .says("5f1c"),
        error("firewall-bypassed", "an_accept", format!("{native_mapping}\n{accept}"))
            .says("-A PREROUTING -i eth1 -j ACCEPT")
            .with_native(),
        harmless("an_accept_with_no_native_rules", accept),
        harmless("someone_elses_rule", rule("dnat name: \"")),
    ]
}

pub fn tests() -> Vec<Test> {
    let makers = ["iptables-nft", "iptables-legacy", "nftables", "native"];
    let test = |maker| Test::case(real_rules_are_named_until_removed, maker);
    makers.map(|maker| test(maker).in_node().needs([Shim, Plugins19, Native])).into()
}

fn real_rules_are_named_until_removed(maker: &str) {
    let stable = healthy_node();
    let backend = if maker.starts_with("iptables") { "iptables" } else { "nftables" };
    sh("mkdir /opt/maker");
    let portmap = if maker == "native" { Native.path() } else { Plugins19.path().join("portmap") };
    symlink(portmap, "/opt/maker/portmap").unwrap();
    if let Some(kind) = maker.strip_prefix("iptables-") {
        sh(format!(
            "for name in iptables ip6tables; do ln -s $(command -v $name-{kind}) /opt/maker/$name; done"
        ));
    }
    let path = format!("/opt/maker:{}", std::env::var("PATH").unwrap());

    let netns = Netns::new("pod");
    let long = "live".repeat(20);
    let pods = [("live", ""), (&long, ""), ("uncached", "192.0.2.1"), ("unmounted", "::")];
    for (number, (id, host_ip)) in (2..).zip(pods) {
        let mapping =
            json!({"hostPort": number, "containerPort": 80, "protocol": "tcp", "hostIP": host_ip});
        let ips = [format!("10.42.0.{number}/24"), format!("fd42::{number}/64")];
        let config = json!({
            "cniVersion": "1.0.0", "name": "cbr0", "type": "portmap", "backend": backend,
            "runtimeConfig": {"portMappings": [mapping]},
            "prevResult": {"cniVersion": "1.0.0", "ips": ips.map(|ip| json!({"address": ip}))},
        });
        let mut add =
            Caller::new("/opt/maker").command("portmap", "ADD", &Attachment::new(id, netns.path()));
        add.env("PATH", &path).run_with(config.to_string()).ok();
    }
    for (id, netns) in
        [("live", Some(netns.path())), (&long, None), ("unmounted", Some("/run/netns/gone"))]
    {
        let cached = json!({"containerId": id, "ifName": "eth0", "netns": netns});
        files::write(format!("/var/lib/cni/results/cbr0-{id}-eth0"), cached.to_string());
    }

    let report = stable.run(["doctor", "--json"]).json();
    let found = report["findings"].as_array().unwrap();
    assert!(found.iter().all(|finding| finding["id"] == "hostport-stale"), "{report}");
    let sandboxes =
        |finding: &Value| Some(finding["cause"].as_str()?.split_once("sandbox")?.1.to_owned());
    let named = String::from_iter(found.iter().filter_map(sandboxes));
    assert_eq!(
        ["live", "uncached", "unmounted"].map(|id| named.contains(id)),
        [false, true, true],
        "{report}"
    );

    let page = include_str!("../../../docs/hostports.md");
    let (_, recipe) = page.split_once("```sh\n").unwrap();
    let mut recipe = recipe.split_once("```").unwrap().0.to_owned();
    if maker == "nftables" {
        recipe = recipe.replace("\"type\"", "\"backend\": \"nftables\", \"type\"");
    }
    let remove = |id: &str| {
        let variables =
            [("PATH", path.as_str()), ("SANDBOX", id), ("PORTMAP", "/opt/maker/portmap")];
        Command::new("sh").args(["-c", &recipe]).envs(variables).run().ok();
    };
    remove("uncached");
    remove("unmounted");
    assert_eq!(findings(&stable.run(["doctor", "--json"])), [""; 0]);
    remove("live");
    remove(&long);
    assert_nothing_left();
}
