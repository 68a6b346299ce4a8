//! What takes a machine of its own: a power cut, a clock that is set, and systemd.

use std::time::Instant;
use std::{fs, thread};

use cni_shim_lab::Component::{Native, Plugins19, Shim};
use cni_shim_lab::guest::{self, DISK, Guest};
use cni_shim_lab::traffic::{NODE, Protocol::Tcp, probe};
use cni_shim_lab::{StableDir, Test, files, leases, network, sh, traffic, try_sh, wait_for};

use crate::site::{BIN_DIR, LEASES, Site, outcomes};

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(a_power_cut_and_then_a_clock_that_jumps).in_guest(Guest::new().disk()),
        Test::new(the_timer_undoes_a_reload_of_nftables).in_guest(Guest::new().systemd()),
        Test::new(the_timer_clears_up_after_a_power_cut).in_guest(Guest::new().systemd().disk()),
    ];
    tests.map(|test| test.needs([Shim, Native, Plugins19])).into()
}

/// Only the native plugins, since hashing upstream's takes long under emulation.
fn native_site() -> Site {
    let dir = StableDir::new(BIN_DIR);
    dir.run(["install", "--native"]);
    Site { dir, list: network::bridge_chain("1.0.0"), lan: traffic::lan() }
}

fn empty_leases() -> usize {
    let is_empty = |lease: &&String| fs::read(format!("{LEASES}/../{lease}")).unwrap().is_empty();
    leases().iter().filter(is_empty).count()
}

fn churn_until_the_power_fails(site: &Site) {
    thread::scope(|scope| {
        scope.spawn(|| {
            let pods = (0..).map(|number| (number, site.start(&format!("pod{number}"), None)));
            let mut kept = Vec::new();
            pods.for_each(
                |(number, pod)| if number % 3 == 1 { site.delete(pod) } else { kept.push(pod) },
            );
        });
        wait_for("some pods", || leases().len() > 4);
        // This commits the journal, as ext4 does every five seconds, and no file's content.
        sh(format!("touch {DISK}/other; sync {DISK}/other"));
        guest::cut_power()
    });
}

fn a_power_cut_and_then_a_clock_that_jumps() {
    sh(format!(
        "mkdir -p {DISK}/state {DISK}/bin /var/lib/cni {BIN_DIR}
         mount --bind {DISK}/state /var/lib/cni; mount --bind {DISK}/bin {BIN_DIR}"
    ));
    let site = native_site();
    if guest::boot() == 0 {
        let _flushed = site.start("flushed", Some(8080));
        sh("sync");
        churn_until_the_power_fails(&site);
    }

    assert!(empty_leases() > 0, "the cut left none of {:?} empty", leases());
    let report = site.dir.json(["heal"]);
    assert_eq!(leases(), [""; 0], "{report:#}");
    assert_eq!(outcomes(&report, "dead-pod").first(), Some(&"done"), "{report:#}");
    assert_eq!(files::names("/var/lib/cni/results"), [""; 0], "{report:#}");

    let _live = site.start("live", Some(8080));
    sh(format!("rm /var/lib/cni/results/* {BIN_DIR}/.cni-shim/attachments/live"));
    for jump in ["+10 years", "-20 years"] {
        sh(format!("date --set '{jump}'"));
        assert_eq!(site.dir.json(["heal"])["changed"], false, "{jump}");
    }
    site.assert_serves(8080, "live");
}

/// A node that has had a bare `install`, and nothing else.
fn installed_site() -> Site {
    for name in ["bandwidth", "bridge", "host-local", "loopback", "portmap"] {
        sh(format!(
            "mkdir -p {BIN_DIR}; [ -e {BIN_DIR}/{name} ] || ln -s {:?} {BIN_DIR}/{name}",
            Native.path()
        ));
    }
    let site = Site {
        dir: StableDir::new(BIN_DIR),
        list: network::bridge_chain("1.0.0"),
        lan: traffic::lan(),
    };
    site.configure();
    site
}

fn the_timer_undoes_a_reload_of_nftables() {
    sh("systemctl start nftables");
    let site = installed_site();
    assert!(site.dir.run(["install"]).says("every minute from cni-shim-heal.timer"));
    assert_eq!(site.dir.json(["install"])["changed"], false);
    let _pod = site.start("web", Some(8080));
    site.assert_serves(8080, "web");
    let is_served = || probe(&site.lan, Tcp, (NODE, 8080)).is_some();
    let journal = || try_sh("journalctl -t cni-shim");
    // The second reload comes just after a run, and so waits longest.
    for _ in 0..2 {
        site.dir.wait_for_heal();
        sh("systemctl reload nftables");
        let start = Instant::now();
        assert!(!is_served());
        site.assert_serves(8080, "web");
        println!("the port was back after {:?}", start.elapsed());
    }
    wait_for("the log", || journal().says("restore the hostPort rules of default/web"));

    sh(format!(
        "mv {BIN_DIR} /opt/away; systemctl start cni-shim-heal.service; mv /opt/away {BIN_DIR}"
    ));
    assert!(!sh("systemctl --failed").contains("cni-shim"));
    let units = || sh("systemctl list-units --all; find /etc/systemd").contains("cni-shim");
    for (args, has_units) in [
        (&["install", "--no-heal"][..], false),
        (&["install", "--heal"], true),
        (&["uninstall"], false),
    ] {
        site.dir.run(args);
        assert_eq!(units(), has_units, "{args:?}");
    }
}

fn the_timer_clears_up_after_a_power_cut() {
    sh(format!(
        "mkdir -p {DISK}/state {DISK}/bin {DISK}/units /var/lib/cni {BIN_DIR}
         mount --bind {DISK}/state /var/lib/cni; mount --bind {DISK}/bin {BIN_DIR}"
    ));
    let site = installed_site();
    if guest::boot() == 0 {
        site.dir.run(["install"]);
        // The guest's own /etc does not outlast the power cut.
        sh(format!(
            "cd /etc/systemd/system; cp -a --parents cni-shim* */cni-shim* {DISK}/units; sync"
        ));
        churn_until_the_power_fails(&site);
    }
    assert_ne!(leases(), [""; 0]);
    sh(format!(
        "cp -a {DISK}/units/. /etc/systemd/system; systemctl daemon-reload; systemctl restart timers.target"
    ));
    wait_for("the timer", || {
        leases().is_empty() && files::names("/var/lib/cni/results").is_empty()
    });
}
