//! Calls that are stopped halfway, and other programs that change the ruleset meanwhile.

use std::fs;
use std::process::Command;
use std::thread;

use cni_shim_lab::Component::Program;
use cni_shim_lab::{Daemon, Output, Run, Test, assert_nothing_left, sh, wait_for};

use crate::site::{Ports, on_site, tcp};

const TRACE: &str = "/tmp/trace";

pub fn tests() -> Vec<Test> {
    let mut tests = vec![
        Test::new(a_change_to_another_table_costs_no_second_reading),
        Test::new(a_stopped_add_puts_no_old_addresses_back),
        Test::new(a_slow_call_is_not_starved_by_quick_ones),
        Test::new(a_range_of_ports_comes_and_goes_beside_a_busy_program),
    ];
    for syscall in ["sendto", "recvfrom"] {
        tests.push(Test::case(a_stopped_call_blocks_and_undoes_nothing, syscall));
    }
    on_site(tests.into_iter().map(|test| test.needs([Program("strace")])))
}

/// Runs a call under `wrapper`.
fn call_under(wrapper: &str, verb: &str, ports: &Ports) -> Output {
    let plugin = ports.caller.command("portmap", verb, &ports.attachment);
    let mut words = wrapper.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    command.args(words).arg(plugin.get_program());
    command.envs(plugin.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command.run_with(ports.config.to_string())
}

/// Makes an ADD or DEL that is stopped while `meanwhile` runs. It stops after its last `syscall`
/// before it commits. Returns the traces of an undisturbed call and of that one.
fn interrupt(
    verb: &'static str,
    ports: &Ports,
    syscall: &str,
    meanwhile: impl FnOnce(),
) -> [String; 2] {
    let strace = format!("strace -o {TRACE} -e trace=sendto,recvfrom");
    let trace = || fs::read_to_string(TRACE).unwrap_or_default();
    let prepared = || {
        let ports = ports.clone().add();
        if verb == "ADD" {
            ports.del();
        }
        ports
    };
    call_under(&strace, verb, &prepared()).ok();
    let undisturbed = trace();
    let before_commit = undisturbed.lines().take_while(|line| !line.contains("BATCH_BEGIN"));
    let last = before_commit.filter(|line| line.starts_with(syscall)).count();

    let ports = prepared();
    let stopping = format!("{strace} -e inject={syscall}:signal=STOP:when={last}");
    let call = thread::spawn(move || call_under(&stopping, verb, &ports));
    wait_for("the call to stop", || trace().contains("stopped by SIGSTOP"));
    let holder = sh("grep -lx portmap /proc/[0-9]*/comm 2>/dev/null | cut -d/ -f3");
    meanwhile();
    sh(format!("for pid in {}; do kill -CONT $pid || true; done", holder.replace('\n', " ")));
    call.join().unwrap().ok();
    [undisturbed, trace()]
}

/// The DEL has read that the port is its pod's. By the time it goes on, it is another's.
fn a_stopped_call_blocks_and_undoes_nothing(syscall: &str) {
    let [old, new] = ["old", "new"].map(|id| Ports::imaginary(id, 2, [tcp(8080)]));
    interrupt("DEL", &old, syscall, || {
        assert_eq!(sh("flock -n /run/cni-shim-plugins.lock true || echo held"), "held");
        call_under("timeout 20", "ADD", &new).ok();
    });
    new.call("CHECK").ok();
    new.del();
    assert_nothing_left();
}

fn a_change_to_another_table_costs_no_second_reading() {
    let ports = Ports::imaginary("pod", 2, [tcp(8080)]);
    let traces = interrupt("DEL", &ports, "recvfrom", || {
        sh("nft add table ip cni_shim; nft add table inet other");
    });
    let [usual, disturbed] = traces.map(|trace| trace.matches("NFT_MSG_GETSETELEM").count());
    assert!(usual > 0);
    assert_eq!(disturbed, usual);
    assert_nothing_left();
}

fn a_stopped_add_puts_no_old_addresses_back() {
    // Only beside IPVS do the rules list addresses.
    sh("ip link add kube-ipvs0 type bridge");
    interrupt("ADD", &Ports::imaginary("slow", 2, [tcp(8080)]), "recvfrom", || {
        sh("ip address add 203.0.113.1 dev lo");
        Ports::imaginary("quick", 3, [tcp(8081)]).add();
    });
    assert!(sh("nft list ruleset").contains("ip daddr 203.0.113.1 goto"));
}

/// The slow call needs two seconds, which is longer than others wait for one that is stopped.
fn a_slow_call_is_not_starved_by_quick_ones() {
    let slowly = format!("timeout 60 strace -o {TRACE} -e inject=sendto:delay_enter=20000");
    let ports = Ports::imaginary("slow", 2, (10_000..10_100).map(tcp));
    let slow = thread::spawn(move || call_under(&slowly, "ADD", &ports));
    while !slow.is_finished() {
        Ports::imaginary("quick", 3, [tcp(8080)]).add().del();
    }
    slow.join().unwrap().ok();
}

fn a_range_of_ports_comes_and_goes_beside_a_busy_program() {
    let churn =
        "while echo 'add table ip churn; delete table ip churn'; do sleep 0.02; done | nft -i";
    let mut churn = Daemon::start(Command::new("sh").args(["-c", churn]));
    let range = Ports::imaginary("range", 2, (10_000..20_000).map(tcp)).add();
    Ports::imaginary("one", 3, [tcp(8080)]).add().del();
    range.call("CHECK").ok();
    range.del();
    assert!(churn.is_running(), "{}", churn.log());
    assert_nothing_left();
}
