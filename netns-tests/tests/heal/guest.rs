//! What takes a machine of its own: a power cut, a clock that is set, and systemd.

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

fn a_power_cut_and_then_a_clock_that_jumps() {
    sh(format!(
        "mkdir -p {DISK}/state {DISK}/bin /var/lib/cni {BIN_DIR}
         mount --bind {DISK}/state /var/lib/cni; mount --bind {DISK}/bin {BIN_DIR}"
    ));
    let site = native_site();
    if guest::boot() == 0 {
        let _flushed = site.start("flushed", Some(8080));
        sh("sync");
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

fn the_timer_undoes_a_reload_of_nftables() {
    let units = "/etc/systemd/system/cni-shim-heal";
    files::write(
        format!("{units}.service"),
        include_str!("../../../packaging/systemd/cni-shim-heal.service"),
    );
    files::write(
        format!("{units}.timer"),
        include_str!("../../../packaging/systemd/cni-shim-heal.timer"),
    );
    files::write(
        format!("{units}.timer.d/sooner.conf"),
        "[Timer]\nOnActiveSec=1s\nOnUnitInactiveSec=1s\n",
    );
    files::copy_program(Shim.path(), "/usr/local/bin/cni-shim");
    sh("systemctl daemon-reload; systemctl start nftables");
    let site = native_site();
    let _pod = site.start("web", Some(8080));
    let is_served = || probe(&site.lan, Tcp, (NODE, 8080)).is_some();
    site.assert_serves(8080, "web");
    sh("systemctl reload nftables");
    assert!(!is_served());

    sh("systemctl enable --now cni-shim-heal.timer");
    site.assert_serves(8080, "web");
    wait_for("the log", || {
        try_sh("journalctl -t cni-shim").says("restore the hostPort rules of default/web")
    });
    sh("systemctl reload nftables");
    site.assert_serves(8080, "web");
}
