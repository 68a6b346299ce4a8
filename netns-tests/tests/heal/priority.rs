//! Live pods come first, and each run's work is bounded.

use cni_shim_lab::traffic::{NODE_V6, Protocol::Tcp, reach};
use cni_shim_lab::{Attachment, Daemon, Test, cache, files, leases, sh, wait_for};
use serde_json::json;

use crate::site::{Maker, Site, gate, generated_id, on_node, outcomes, plant};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(hung_dels_keep_no_live_pod_waiting),
        Test::new(restoring_one_family_leaves_the_other_alone),
        Test::new(stale_cache_files_go_in_batches),
    ];
    tests.map(on_node).into()
}

fn hung_dels_keep_no_live_pod_waiting() {
    let site = Site::unmanaged(Maker::Iptables).with_plugin(json!({"type": "stuck"}));
    plant("stuck", "echo $$ >>/run/hung; flock -s /run/gate true");
    let _live = site.start("live", Some(8080));
    (0..9).for_each(|number| drop(site.start(&format!("dead{number}"), None).crash()));
    let _gate = gate();
    let hung = || sh("cat /run/hung 2>/dev/null || :");
    sh("nft flush ruleset");

    let _heal = Daemon::start(&mut site.dir.command(["heal", "--grace", "0s"]));
    wait_for("the DELs to hang", || hung().lines().count() == 8);
    let first = hung();
    for flush in [":", "nft flush ruleset"] {
        sh(flush);
        site.assert_serves(8080, "live");
        assert_eq!(hung(), first, "the port came back only after a DEL had timed out");
    }
}

fn restoring_one_family_leaves_the_other_alone() {
    let site = Site::new(Maker::Nftables).with_ipv6();
    let _pod = site.start("web", Some(8080));
    let ipv4 = || sh("nft --handle list table ip cni_hostport");
    let before = ipv4();
    sh("nft delete table ip6 cni_hostport");

    site.heal();
    // The handles change if a rule is removed and made again.
    assert_eq!(ipv4(), before);
    assert_eq!(reach(&site.lan, Tcp, (NODE_V6, 8080)).server, "web");
    site.assert_idle();
}

/// There are too many for one look, and the pods that matter are hidden among them.
fn stale_cache_files_go_in_batches() {
    let site = Site::unmanaged(Maker::Iptables);
    let live = site.start("live", Some(8001));
    let result = site.start("dead", Some(8002)).crash().1;
    for number in 0..3200 {
        let pod = Attachment::new(&generated_id(number), &format!("/run/netns/gone-{number}"));
        let mut result = result.clone();
        result["ips"][0]["address"] = "10.42.0.200/24".into();
        cache::write(cache::RUNTIME, &site.list, &pod, &result);
    }
    sh("iptables -t nat -F OUTPUT");
    let findings = site.findings();
    assert!(
        ["rules-lost", "lease-orphaned"].iter().all(|id| findings.contains(&id.to_string())),
        "{findings:?}"
    );

    let report = site.heal();
    assert_eq!(outcomes(&report, "dead-pod"), ["done"; 3201]);
    assert_eq!(files::names(cache::RUNTIME), ["cbr0-live-eth0"]);
    assert_eq!(leases(), [format!("cbr0/{}", live.address())]);
    site.assert_idle();
}
