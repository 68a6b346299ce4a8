//! The native bundle through the shim, against Go plugins 1.9.1 called directly.

mod chains;
mod rivals;

use std::net::Ipv4Addr;

use chains::{
    AT_A_TIME, Contender, FULL_NODE, GO_DIR, Rival, STABLE_DIR, Samples, heading, host_port,
    interleave, pods,
};
use cni_shim_lab::traffic::Protocol;
use cni_shim_lab::{Component, Containerd, PodSpec, files, network, sh};
use rivals::{EmptyPrograms, LinkWork, Netavark};
use serde_json::{Value, json};

const ROUNDS: usize = 60;
const SANDBOXES: usize = 20;

fn main() {
    chains::enter(&[Component::Containerd2]);
    let (whole_list, first) = chains::k3s_default();
    let mut list = whole_list.clone();
    list["plugins"].as_array_mut().unwrap().retain(|plugin| plugin["type"] != "portmap");
    let contenders = [Contender::go(&list), Contender::native(&list)];
    println!("\nThe native bundle: loopback, {first}, host-local and bandwidth");

    // A node's bridge always has a port: the first and the last are special.
    contenders[0].add(&pods(1, &Value::Null)[0]);
    one_at_a_time(&contenders);
    floor(&whole_list);
    full_node(&contenders);
    many_leases();
    under_containerd(&whole_list);
    beside_netavark();
}

fn one_at_a_time(contenders: &[Contender; 2]) {
    let burst = u32::MAX;
    let limits = json!({"bandwidth": {
        "IngressRate": 100_000_000, "IngressBurst": burst,
        "EgressRate": 100_000_000, "EgressBurst": burst,
    }});
    heading(
        &format!("One pod at a time, {ROUNDS} each; milliseconds"),
        "Call | Go p50 | p99 | CPU | Native p50 | p99 | CPU | Times as fast",
    );
    for (case, capabilities) in [("", &Value::Null), (", with limits", &limits)] {
        let [go, native] = interleave([&contenders[0], &contenders[1]], ROUNDS, capabilities);
        for (index, verb) in ["ADD", "DEL"].into_iter().enumerate() {
            let (go, native) = (&go[index], &native[index]);
            let cells =
                |of: &Samples| format!("{:.1} | {:.1} | {:.1}", of.p50(), of.p99(), of.cpu());
            let ratio = go.p50() / native.p50();
            println!("| {verb}{case} | {} | {} | {ratio:.1} |", cells(go), cells(native));
        }
    }
    let [go, native] = contenders.each_ref().map(|one| one.peak_memory(&pods(1, &limits)[0]));
    println!("\nPeak memory of a process: Go {go:.1} MiB, native {native:.1} MiB");
}

/// No plugins can beat the start of the programs that the runtime calls, plus the kernel's own work.
fn floor(list: &Value) {
    let (go, native) = (Contender::go(list), Contender::native(list));
    let direct = Contender { caller: rivals::native_without_shim(), ..native.clone() };
    let programs = EmptyPrograms::new(1 + list["plugins"].as_array().unwrap().len());
    let rivals: [&dyn Rival; 5] = [&go, &native, &direct, &programs, &LinkWork];
    let [go, native, direct, programs, links] =
        interleave(rivals, ROUNDS, &Value::Null).map(|[add, _]| add.p50());
    heading(
        &format!("ADD with portmap too, and its floor; {ROUNDS} each; milliseconds, p50"),
        "Work | Time | Times as fast as Go",
    );
    for (work, time) in [
        ("Go", go),
        ("Native", native),
        ("Native, without the shim", direct),
        ("The floor", programs + links),
    ] {
        println!("| {work} | {time:.1} | {:.1} |", go / time);
    }
    println!("| of which, empty static programs | {programs:.1} | |");
    println!("| of which, the kernel's link work | {links:.1} | |");
}

/// netavark always masquerades. It gets its address from podman, where the chain has to lease one.
fn beside_netavark() {
    if let Some(reason) = Component::Netavark.missing() {
        return println!("\nskipped: {reason} netavark");
    }
    heading(
        &format!("A bridge with masquerade, beside netavark; {ROUNDS} each; milliseconds, p50"),
        "Call | netavark | Native | Times as fast",
    );
    let netavark = Netavark::default();
    // It removes its bridge with the last pod.
    netavark.add(&pods(1, &Value::Null)[0]);
    for (case, plugins, ports) in
        [("", 1, Value::Null), (", one TCP hostPort", 2, host_port("tcp", 8080))]
    {
        let mut list = network::bridge_chain("1.0.0");
        list["plugins"][0]["ipMasq"] = true.into();
        list["plugins"].as_array_mut().unwrap().truncate(plugins);
        let [theirs, ours] = interleave([&netavark, &Contender::native(&list)], ROUNDS, &ports);
        for (index, verb) in ["ADD", "DEL"].into_iter().enumerate() {
            let (theirs, ours) = (theirs[index].p50(), ours[index].p50());
            println!("| {verb}{case} | {theirs:.1} | {ours:.1} | {:.1} |", theirs / ours);
        }
    }
}

fn full_node(contenders: &[Contender; 2]) {
    let mut samples = <[[Samples; 2]; 2]>::default();
    for index in [0, 1, 1, 0, 0, 1] {
        contenders[index].burst(&pods(FULL_NODE, &Value::Null), &mut samples[index]);
    }
    heading(
        &format!("{FULL_NODE} pods, {AT_A_TIME} at a time; milliseconds, median of 3"),
        "Call | Go | CPU | Native | CPU | Times as fast",
    );
    for (index, verb) in ["ADD", "DEL"].into_iter().enumerate() {
        let (go, native) = (&samples[0][index], &samples[1][index]);
        let cells = |of: &Samples| format!("{:.0} | {:.0}", of.p50(), of.cpu());
        println!("| {verb} | {} | {} | {:.1} |", cells(go), cells(native), go.p50() / native.p50());
    }
}

fn many_leases() {
    let ipam = json!({"subnet": "10.64.0.0/16", "rangeStart": "10.64.128.1"});
    let list = json!({"name": "large", "cniVersion": "1.0.0", "plugins": [{"type": "host-local", "ipam": ipam}]});
    let contenders = [Contender::go(&list), Contender::native(&list)]
        .map(|contender| Contender { loopback: false, ..contender });
    let [few, many] = [10, 2500].map(|leases| {
        for number in 0..leases {
            let address = Ipv4Addr::from_bits(Ipv4Addr::new(10, 64, 0, 2).to_bits() + number);
            files::write(
                format!("/var/lib/cni/networks/large/{address}"),
                format!("{number:f>64}\r\neth0"),
            );
        }
        interleave([&contenders[0], &contenders[1]], 40, &Value::Null)
    });
    heading(
        "host-local alone; milliseconds, p50",
        "Call | 10 leases | 2,500 leases | Added | Factor",
    );
    for (index, verb) in ["ADD", "DEL"].into_iter().enumerate() {
        for (side, name) in ["Go", "native"].into_iter().enumerate() {
            let (few, many) = (few[side][index].p50(), many[side][index].p50());
            println!(
                "| {verb}, {name} | {few:.1} | {many:.1} | {:.1} | {:.1} |",
                many - few,
                many / few
            );
        }
    }
}

/// One containerd serves both sides: its bin dir is a link that changes between pods.
fn under_containerd(list: &Value) {
    const BIN_DIR: &str = "/opt/current";
    let switch_to = |side: usize| sh(format!("ln -sfn {} {BIN_DIR}", [GO_DIR, STABLE_DIR][side]));
    switch_to(0);
    let containerd = Containerd::start(Component::Containerd2, BIN_DIR, list);
    heading(
        &format!("Through containerd, with portmap; {SANDBOXES} pods each; milliseconds, p50"),
        "Request | Go | Native | Saved | Times as fast",
    );
    let plain = PodSpec::new("pod");
    let with_port = plain.clone().host_port(Protocol::Tcp, 8080, 80);
    for (case, spec) in [("", plain), (", one TCP hostPort", with_port)] {
        let mut samples = <[[Samples; 2]; 2]>::default();
        for turn in 0..2 * (SANDBOXES + 1) {
            let side = (turn + turn / 2) % 2;
            switch_to(side);
            // The first round warms the caches.
            let [run, end] = if turn < 2 { &mut Default::default() } else { &mut samples[side] };
            let pod = run.take(|| containerd.run(&spec));
            end.take(|| containerd.delete(&pod));
        }
        for (index, request) in ["RunPodSandbox", "Stop and remove"].into_iter().enumerate() {
            let [go, native] = samples.each_ref().map(|samples| samples[index].p50());
            let (saved, ratio) = (go - native, go / native);
            println!("| {request}{case} | {go:.0} | {native:.0} | {saved:.0} | {ratio:.2} |");
        }
    }
}
