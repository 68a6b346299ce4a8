//! What the shim costs: a call, one that starts heal, an install, and the calls that meet a k3s upgrade.
//!
//! If `LAB_BASELINE` names another `cni-shim`, its calls and installs are measured side by side.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Barrier;
use std::time::Instant;
use std::{env, fs, thread};

use cni_shim_lab::measure::{Samples, heading};
use cni_shim_lab::{
    Attachment, Caller, Component, Netns, Run, StableDir, cache, files, k3s, node, sh, wait_for,
};
use serde_json::{Value, json};

const ROUNDS: usize = 800;
const LIVE_ATTACHMENTS: usize = 2500;
const TOGETHER: usize = 50;

fn main() {
    node::enter(&[Component::Shim, Component::Plugins19, Component::Program("time")]);
    // SAFETY: there is no other thread yet. cargo's library path would slow dynamic programs down.
    unsafe { env::remove_var("LD_LIBRARY_PATH") };
    // On the checkout's own disk: a tmpfs would make records and flushes look free.
    let disk = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let netns = Netns::new("pod").attachment().netns;

    calls(disk.path(), &netns);
    errands(disk.path(), &netns);
    installs(disk.path());
    as_a_runtime(|| real_pods(disk.path(), &netns));
    upgrades(disk.path(), &netns);
}

fn baseline() -> Option<Component> {
    Some(Component::Baseline).filter(|it| it.missing().is_none())
}

/// The cheapest real call: portmap with no mappings, and no back end to probe for.
fn portmap() -> Value {
    json!({
        "cniVersion": "1.0.0", "name": "bench", "type": "portmap", "backend": "iptables",
        "prevResult": {"cniVersion": "1.0.0", "ips": [{"address": "10.42.0.2/24"}]},
    })
}

/// A new pod, as containerd describes one.
fn pod(number: usize, netns: &str) -> Attachment {
    let args = format!("IgnoreUnknown=1;K8S_POD_NAMESPACE=default;K8S_POD_NAME=web-{number}");
    Attachment { args, ..Attachment::new(&format!("{number:064x}"), netns) }
}

/// Entries know a runtime by its name. With containerd's, heal would ask it for its configuration.
fn as_a_runtime(work: impl FnOnce()) {
    let own_name = fs::read("/proc/self/comm").unwrap();
    fs::write("/proc/self/comm", "nomad").unwrap();
    work();
    fs::write("/proc/self/comm", own_name.trim_ascii_end()).unwrap();
}

/// Leaves the file by which libcni shows that a pod has started.
fn cache_result(number: usize) -> String {
    let path = format!("{}/bench-{number:064x}-eth0", cache::RUNTIME);
    files::write(&path, json!({"result": portmap()["prevResult"]}).to_string());
    path
}

fn calls(disk: &Path, netns: &str) {
    let (shim, config) = (stable_dir(Component::Shim, &disk.join("shim"), 10), portmap());
    let build = shim.which("portmap");
    let (link, wrapper) = (disk.join("link"), disk.join("wrapper"));
    fs::create_dir(&link).unwrap();
    symlink(&build, link.join("portmap")).unwrap();
    files::write_program(wrapper.join("portmap"), format!("#!/bin/sh\nexec {build:?} \"$@\"\n"));

    unpack_k3s(&disk.join("following/data"), 0);
    let following = StableDir::new(disk.join("following/data/cni"));
    following.run(["install"]);
    following.install(Component::Plugins19.path().join("portmap"), "portmap@1");
    let (many, busy) = (
        stable_dir(Component::Shim, &disk.join("many"), 1000),
        stable_dir(Component::Shim, &disk.join("busy"), 10),
    );
    for number in 0..LIVE_ATTACHMENTS {
        busy.caller().call("ADD", &config, &pod(usize::MAX - number, netns)).ok();
    }
    let traced = stable_dir(Component::Shim, &disk.join("traced"), 10);
    traced.run(["trace", "on", "--for", "always"]);
    as_a_runtime(|| {
        for dir in [&shim, &following, &many, &busy, &traced] {
            dir.caller().call("ADD", &config, &pod(ROUNDS, netns)).ok();
            cache_result(ROUNDS);
            wait_for("the first pod to be seen", || dir.path().join(".cni-shim/started").exists());
            dir.wait_for_heal();
        }
    });
    let baseline = baseline().map(|program| stable_dir(program, &disk.join("baseline"), 10));
    // Two copies of a program differ by a few percent, by how they lie in the page cache.
    let others = [&following, &many, &busy, &traced].into_iter().chain(&baseline);
    for other in others.map(|dir| dir.which("portmap").canonicalize().unwrap()) {
        fs::remove_file(&other).unwrap();
        fs::hard_link(build.canonicalize().unwrap(), other).unwrap();
    }

    let mut contenders = vec![
        ("direct", build.parent().unwrap()),
        ("direct again (the noise)", build.parent().unwrap()),
        ("symlink", &link),
        ("`sh` wrapper", &wrapper),
        ("shim, 10 names", shim.path()),
        ("shim, 1,000 names", many.path()),
        ("shim, following k3s", following.path()),
        ("shim, 2,500 live attachments", busy.path()),
        ("shim, traced", traced.path()),
    ];
    contenders.extend(baseline.iter().map(|dir| ("baseline, 10 names", dir.path())));
    let mut samples = Vec::from_iter(contenders.iter().map(|_| <[Samples; 3]>::default()));
    for round in 0..ROUNDS {
        let cached = cache_result(round);
        for turn in 0..contenders.len() {
            let index = (round + turn) % contenders.len();
            let (caller, pod) = (Caller::new(contenders[index].1), pod(round, netns));
            for (verb, samples) in ["ADD", "ADD", "DEL"].iter().zip(&mut samples[index]) {
                samples.take(|| caller.call(verb, &config, &pod)).ok();
            }
        }
        fs::remove_file(cached).unwrap();
    }

    let title = format!("One call of Go's portmap, medians of {ROUNDS}");
    heading(&title, "Called through | A pod's first ADD | A later ADD of its chain | DEL");
    for ((name, _), own) in contenders.iter().zip(&samples) {
        let cells = own
            .iter()
            .zip(&samples[0])
            .map(|(own, direct)| format!("{:.2} ms, {:.3}", own.p50(), own.p50() / direct.p50()));
        println!("| {name} | {} |", cells.collect::<Vec<_>>().join(" | "));
    }
    let size = shim.path().join("portmap").metadata().unwrap().len();
    println!("\nThe entry has {size} bytes.");
}

/// The node holds more from row to row.
fn errands(disk: &Path, netns: &str) {
    const TIMES: usize = 15;
    let (dir, config) = (stable_dir(Component::Shim, &disk.join("errands"), 10), portmap());
    let list = json!({"name": "bench", "cniVersion": "1.0.0", "plugins": [config]});
    heading(
        &format!("A pod's first ADD, medians of {TIMES}"),
        "Stale cache files | As usual | When it starts heal",
    );
    for (row, stale) in [0, 20_000].into_iter().enumerate() {
        (0..stale).for_each(|it| {
            cache::write(cache::RUNTIME, &list, &pod(it, "/run/netns/gone"), &json!({}))
        });
        let mut samples = <[Samples; 2]>::default();
        for turn in 0..2 * TIMES {
            if turn % 2 == 1 {
                dir.make_heal_due();
            }
            // Both kinds follow a call, so that neither finds the caches cold.
            dir.caller().call("VERSION", &config, &Attachment::default()).ok();
            let pod = pod(usize::MAX - 2 * TIMES * row - turn, netns);
            samples[turn % 2].take(|| dir.caller().call("ADD", &config, &pod)).ok();
            dir.wait_for_heal();
        }
        println!("| {stale} | {:.2} ms | {:.2} ms |", samples[0].p50(), samples[1].p50());
    }
    fs::remove_dir_all(cache::RUNTIME).unwrap();
}

fn real_pods(disk: &Path, netns: &str) {
    const FAILURES: usize = 10_000;
    let (dir, config) = (stable_dir(Component::Shim, &disk.join("real"), 10), portmap());
    let direct = Caller::new(dir.which("portmap").parent().unwrap());
    let mut samples = <[Samples; 2]>::default();
    for round in 0..ROUNDS / 4 {
        // Without this file no pod has started, as after a change.
        let started = dir.path().join(".cni-shim/started");
        let _ = fs::remove_file(&started);
        for (samples, caller) in samples.iter_mut().zip([direct.clone(), dir.caller()]) {
            samples.take(|| caller.call("ADD", &config, &pod(round, netns))).ok();
        }
        cache_result(round);
        wait_for("the pod to be seen", || started.exists());
    }
    let [direct, first] = samples.map(|it| it.p50());
    println!(
        "\nThe first ADD after a change takes {first:.2} ms, and a direct one {direct:.2} ms."
    );

    let (dir, mut broken) =
        (stable_dir(Component::Shim, &disk.join("failing"), 10), config.clone());
    broken["backend"] = "unknown".into();
    for number in ROUNDS..ROUNDS + FAILURES {
        assert!(!dir.caller().call("ADD", &broken, &pod(number, netns)).success());
        dir.caller().call("DEL", &config, &pod(number, netns)).ok();
    }
    let store = dir.path().join(".cni-shim");
    let [record, held] = ["trace* pods*", "attachments"]
        .map(|files| sh(format!("cd {store:?}; du -ck {files} | tail -1 | cut -f1")));
    println!("\n{FAILURES} failures leave {record} KiB, and {held} KiB of records that expire.");
}

/// A stable directory that serves portmap among `names` names.
fn stable_dir(program: Component, path: &Path, names: usize) -> StableDir {
    let source = path.with_extension("source");
    files::copy_program(Component::Plugins19.path().join("portmap"), source.join("portmap"));
    (1..names).for_each(|number| symlink("portmap", source.join(format!("p{number}"))).unwrap());
    let dir = StableDir::new(path);
    let mut install = Command::new(program.path());
    install.args(["install", "--all", "--as", "bench@1", "--dir"]).args([path, &source]).run().ok();
    assert_eq!(dir.json(["status"])["plugins"].as_array().unwrap().len(), names);
    dir
}

fn installs(disk: &Path) {
    const TIMES: usize = 15;
    let (set, archive) = (Component::Plugins19.path(), disk.join("cni-plugins-v1.9.1.tgz"));
    sh(format!("tar -czf {archive:?} -C {set:?} . && sync -f {archive:?}"));

    let title = format!("Installing the 1.9.1 set into a new directory, {TIMES} times");
    heading(&title, "Source | Median | Slowest | Peak memory of cni-shim or a plugin");
    let programs = Vec::from_iter([Component::Shim].into_iter().chain(baseline()));
    for (name, source) in [("directory", &set), ("`.tgz`", &archive)] {
        let mut results = Vec::from_iter(programs.iter().map(|_| (Samples::default(), 0.0f64)));
        for turn in 0..TIMES * programs.len() {
            let (dir, index) = (tempfile::tempdir_in(disk).unwrap(), turn % programs.len());
            let (samples, peak) = &mut results[index];
            let mut timed = Command::new(Component::Program("time").path());
            timed.args(["-f", "%M"]).arg(programs[index].path()).arg("install").arg(source);
            let output = samples.take(|| timed.arg("--dir").arg(dir.path()).run()).ok();
            *peak =
                peak.max(output.stderr.lines().last().unwrap().parse::<f64>().unwrap() / 1024.0);
        }
        for ((samples, peak), by) in results.iter().zip(["", ", by the baseline"]) {
            let (median, slowest) = (samples.p50(), samples.max());
            println!("| {name}{by} | {median:.0} ms | {slowest:.0} ms | {peak:.1} MiB |");
        }
    }
}

fn upgrades(disk: &Path, netns: &str) {
    const TIMES: usize = 10;
    let data = disk.join("upgraded/data");
    unpack_k3s(&data, 0);
    let dir = StableDir::new(data.join("cni"));
    dir.run(["install"]);

    let (mut usual, mut upgraded) = (Vec::new(), Vec::new());
    for release in 1..=TIMES {
        usual.push(slowest_of_many(&dir, 2 * release * TOGETHER, netns));
        unpack_k3s(&data, release);
        upgraded.push(slowest_of_many(&dir, (2 * release + 1) * TOGETHER, netns));
        dir.wait_for_heal();
        assert_eq!(dir.json(["status"])["generation"], release + 1, "one sync for each upgrade");
    }

    let title = format!("The slowest of {TOGETHER} ADDs that arrive together, {TIMES} times");
    heading(&title, "When | Median | Worst");
    for (name, mut times) in [("as usual", usual), ("just after a k3s upgrade", upgraded)] {
        times.sort_by(f64::total_cmp);
        println!("| {name} | {:.0} ms | {:.0} ms |", times[TIMES / 2], times[TIMES - 1]);
    }
}

fn slowest_of_many(dir: &StableDir, first_pod: usize, netns: &str) -> f64 {
    let start = Barrier::new(TOGETHER);
    let call = |number| {
        start.wait();
        let began = Instant::now();
        dir.caller().call("ADD", &portmap(), &pod(first_pod + number, netns)).ok();
        began.elapsed().as_secs_f64() * 1e3
    };
    thread::scope(|scope| {
        let calls: Vec<_> = (0..TOGETHER).map(|number| scope.spawn(move || call(number))).collect();
        calls.into_iter().map(|call| call.join().unwrap()).fold(0.0, f64::max)
    })
}

/// Makes a new k3s release the current one. Its `cni` is a Go program, as large and as slow to
/// start as k3s's own, which the lab's small multicall binary is not.
fn unpack_k3s(data: &Path, release: usize) {
    let dir: PathBuf = data.join(format!("{release:07x}{:057x}", 0));
    let mut multicall = fs::read(Component::Plugins19.path().join("portmap")).unwrap();
    multicall.extend(release.to_be_bytes());
    files::write_program(dir.join("bin/cni"), multicall);
    k3s::BUNDLED.iter().for_each(|name| symlink("cni", dir.join("bin").join(name)).unwrap());
    let _ = fs::remove_file(data.join("current"));
    symlink(dir, data.join("current")).unwrap();
}
