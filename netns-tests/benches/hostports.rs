//! k3s's whole default chain, with and without a hostPort: the native bundle through the shim, against
//! both back ends of Go plugins 1.9.1 called directly.

mod chains;

use chains::{
    AT_A_TIME, Contender, FULL_NODE, Rival, Samples, heading, host_port, interleave, pods,
};
use cni_shim_lab::{Attachment, Netns};
use serde_json::{Value, json};

const ROUNDS: usize = 40;
const COLUMNS: &str =
    "Call | Go iptables | Go nftables | Native | CPU, faster Go | CPU, native | Times as fast";

fn main() {
    chains::enter(&[]);
    let (list, first) = chains::k3s_default();
    // Naming the back end spares Go its probes.
    let go = |backend: &str| {
        let mut list = list.clone();
        list["plugins"][1]["backend"] = backend.into();
        Contender::go(&list)
    };
    let contenders = [go("iptables"), go("nftables"), Contender::native(&list)];
    println!("\nhostPorts: loopback, {first}, host-local, portmap and bandwidth");

    // A node's bridge always has a port: the first and the last are special.
    contenders[0].add(&pods(1, &Value::Null)[0]);
    one_at_a_time(&contenders);
    full_node(&contenders);
    many_mappings();
}

/// The ratio is to whichever of Go's back ends is faster in that row.
fn print_rows(case: &str, samples: &[[Samples; 2]; 3]) {
    for (index, verb) in ["ADD", "DEL"].into_iter().enumerate() {
        let [iptables, nftables, native] = samples.each_ref().map(|samples| &samples[index]);
        let go = if iptables.p50() < nftables.p50() { iptables } else { nftables };
        let times = [iptables.p50(), nftables.p50(), native.p50(), go.cpu(), native.cpu()];
        let cells = times.map(|time| format!("{time:.*}", usize::from(time < 100.0))).join(" | ");
        println!("| {verb}, {case} | {cells} | {:.1} |", go.p50() / native.p50());
    }
}

fn one_at_a_time(contenders: &[Contender; 3]) {
    heading(
        &format!("One pod at a time, {ROUNDS} each (UDP: {}); milliseconds, p50", ROUNDS / 2),
        COLUMNS,
    );
    let rivals = contenders.each_ref().map(|it| it as &dyn Rival);
    print_rows("no hostPort", &interleave(rivals, ROUNDS, &Value::Null));
    print_rows("one TCP hostPort", &interleave(rivals, ROUNDS, &host_port("tcp", 8080)));
    print_rows("one UDP hostPort", &interleave(rivals, ROUNDS / 2, &host_port("udp", 8080)));
    let peak = contenders[2].peak_memory(&pods(1, &host_port("udp", 8080))[0]);
    println!("\nPeak memory of a native process: {peak:.1} MiB");
}

fn full_node(contenders: &[Contender; 3]) {
    let samples = contenders.each_ref().map(|contender| {
        let pods =
            Vec::from_iter((0..FULL_NODE).flat_map(|n| pods(1, &host_port("tcp", 8000 + n))));
        let mut samples = Default::default();
        contender.burst(&pods, &mut samples);
        samples
    });
    heading(&format!("{AT_A_TIME} at a time, a TCP hostPort each; milliseconds, one run"), COLUMNS);
    print_rows(&format!("{FULL_NODE} pods"), &samples);
}

/// Two namespaces stand for two nodes, so that their calls can take turns.
fn many_mappings() {
    const IN_PLACE: [usize; 2] = [10, 1000];
    let portmap = json!({"type": "portmap", "capabilities": {"portMappings": true}});
    let list = json!({"name": "large", "cniVersion": "1.0.0", "plugins": [portmap]});
    let Contender { caller, list, .. } = Contender::native(&list);
    let template = pods(1, &Value::Null).remove(0);
    let call = |verb, node: usize, number: usize| {
        let address = format!("10.64.{}.{}/16", number / 250, 2 + number % 250);
        let previous = json!({"cniVersion": "1.0.0", "ips": [{"address": address}]});
        let pod = Attachment {
            container_id: format!("{node}{number:f>63}"),
            capabilities: host_port("tcp", 10_000 + number),
            ..template.clone()
        };
        caller.chain(verb, &list, &pod, Some(&previous)).unwrap();
    };
    let nodes = IN_PLACE.map(|count| {
        let node = Netns::new(&format!("node{count}"));
        node.sh("ip link add cni0 up type bridge; ip address add 10.64.0.1/16 dev cni0");
        node
    });
    for (index, node) in nodes.iter().enumerate() {
        node.enter(|| (0..IN_PLACE[index]).for_each(|number| call("ADD", index, number)));
    }

    let mut samples = <[[Samples; 2]; 2]>::default();
    for number in 2000..2200 {
        let index = (number + number / 2) % 2;
        let [add, del] = &mut samples[index];
        nodes[index].enter(|| {
            add.take_with_orphans(|| call("ADD", index, number));
            del.take_with_orphans(|| call("DEL", index, number));
        });
    }
    heading(
        "Native portmap alone, a mapping for each pod; 100 calls each; milliseconds",
        "Call | 10 in place, p50 | p99 | 1,000 in place, p50 | p99 | Factor",
    );
    for (index, verb) in ["ADD", "DEL"].into_iter().enumerate() {
        let [few, many] = samples.each_ref().map(|samples| &samples[index]);
        let cells = |of: &Samples| format!("{:.2} | {:.2}", of.p50(), of.p99());
        println!("| {verb} | {} | {} | {:.2} |", cells(few), cells(many), many.p50() / few.p50());
    }
}
