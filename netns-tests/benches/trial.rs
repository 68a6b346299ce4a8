//! A trial of k3s's default chain, on Go plugins 1.9.1 and on the native bundle.

#[allow(dead_code)]
mod chains;

use std::process::Command;

use chains::{Samples, heading};
use cni_shim_lab::{Component, Run, StableDir, files};

const ROUNDS: usize = 21;
const CONF_DIR: &str = "/etc/cni/net.d";

fn main() {
    chains::enter(&[]);
    let (list, first) = chains::k3s_default();
    files::write(format!("{CONF_DIR}/10-pods.conflist"), list.to_string());
    let contenders =
        [("Go", StableDir::new("/opt/go")), ("native", StableDir::new("/opt/cni/bin"))];
    let test = ["test", "--conf-dir", CONF_DIR];

    let mut samples = <[Samples; 2]>::default();
    for turn in 0..2 * ROUNDS {
        samples[turn % 2].take(|| contenders[turn % 2].1.run(test));
    }
    heading(
        &format!(
            "`cni-shim test`: loopback, {first}, host-local, portmap and bandwidth, {ROUNDS} times"
        ),
        "Plugins | Median | Slowest | Peak memory of cni-shim or a plugin",
    );
    for ((name, dir), samples) in contenders.iter().zip(samples) {
        let mut timed = Command::new("time");
        timed.args(["-f", "%M"]).arg(Component::Shim.path()).arg("--dir").arg(dir.path());
        let peak = timed.args(test).run().ok().stderr.trim().parse::<f64>().unwrap() / 1024.0;
        println!("| {name} | {:.0} ms | {:.0} ms | {peak:.1} MiB |", samples.p50(), samples.max());
    }
}
