//! k3s dies if a name appears between its unlink and its symlink. cni-shim must never put one there.

use std::io::ErrorKind;
use std::time::Duration;
use std::{fs, thread};

use cni_shim_lab::Component::Plugins19;
use cni_shim_lab::k3s::{BUNDLED, DEFAULT_DATA_DIR, Order, Release};
use cni_shim_lab::{K3s, Test, files, under_load, wait_for};

use crate::support::{on_node, version};

const RACES: u64 = 200;

pub fn tests() -> Vec<Test> {
    vec![
        on_node(Test::new(k3s_never_meets_file_exists)),
        on_node(Test::new(a_writer_that_ignores_the_lock_kills_k3s)),
    ]
}

/// k3s's own window is microseconds. This one is wide enough for a rival to hit.
fn k3s_with_a_wide_window() -> K3s {
    let mut k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins19));
    k3s.relink_gap = Duration::from_millis(5);
    k3s
}

fn k3s_never_meets_file_exists() {
    let mut k3s = k3s_with_a_wide_window();
    let dir = k3s.stable_dir();

    for race in 0..RACES {
        let round = race / 4;
        k3s.order = if round % 2 == 0 { Order::LinksFirst } else { Order::CurrentFirst };
        // In turn: take k3s's links over, add a name by command, add one from a call, give them back.
        let rival = || match race % 4 {
            0 => drop(dir.run(["install"])),
            1 => drop(dir.run(["sync"])),
            2 => drop(version(&dir.caller(), "bridge").ok()),
            _ => drop(dir.run(["uninstall"])),
        };
        // An upgrade that the rival has yet to follow gives it a name to write, and the one that
        // races with it has to link that same name.
        let extra = format!("extra{race}");
        let release = |stage| {
            Release::new(&format!("{stage}{race}"), Plugins19)
                .with(&extra, Plugins19.path().join("static"))
        };
        let (quiet, racing) = (release("quiet"), release("racing"));
        if matches!(race % 4, 1 | 2) {
            k3s.upgrade(&quiet).unwrap();
        }

        // The head start sweeps from 50 ms for the rival to 50 ms for k3s.
        let lead = |millis: u64| thread::sleep(Duration::from_millis(millis));
        thread::scope(|scope| {
            scope.spawn(|| {
                lead((2 * round).saturating_sub(50));
                rival();
            });
            lead(50u64.saturating_sub(2 * round));
            k3s.upgrade(&racing).unwrap_or_else(|error| panic!("race {race}: k3s failed: {error}"));
        });

        for plugin in BUNDLED {
            assert!(version(&dir.caller(), plugin).ok().says("supportedVersions"), "race {race}");
        }
        if race % 4 == 3 {
            let extras =
                files::names(dir.path()).into_iter().filter(|name| name.starts_with("extra"));
            extras.for_each(|name| fs::remove_file(dir.path().join(name)).unwrap());
        }
    }

    // Whoever won the last race, the names are k3s's again.
    let last = Release::new("last", Plugins19);
    k3s.upgrade(&last).unwrap();
    let multicall = k3s.bin(&last).join("cni");
    for plugin in BUNDLED {
        assert_eq!(fs::read_link(dir.path().join(plugin)).unwrap(), multicall);
    }
    k3s.assert_only_plugins_ran();
}

fn a_writer_that_ignores_the_lock_kills_k3s() {
    let k3s = k3s_with_a_wide_window();
    let name = k3s.stable_dir().path().join("bridge");
    let restore_if_missing = |_| drop(std::os::unix::fs::symlink("cni", &name));

    under_load(1, restore_if_missing, || {
        let mut releases = (0..).map(|number| Release::new(&format!("release{number}"), Plugins19));
        wait_for("k3s to fail", || {
            let outcome = k3s.upgrade(&releases.next().unwrap());
            outcome.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
        });
    });
}
