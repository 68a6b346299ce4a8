//! `idle --metrics`, and gauges that describe what really serves.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use cni_shim_lab::Component::{Native, Shim};
use cni_shim_lab::{Daemon, Run, StableDir, Test, files, sh, wait_for};
use serde_json::json;

use crate::support::{BIN_DIR, PROMTOOL, portmap};

const ADDRESS: &str = "127.0.0.1:9743";
const GET: &str = "GET /metrics HTTP/1.1\r\nHost: node\r\n\r\n";

pub fn tests() -> Vec<Test> {
    let tests = [
        Test::new(the_server_answers_only_get_of_its_path),
        Test::new(clients_that_stall_or_repeat_cost_nothing),
        Test::new(a_failing_doctor_gives_no_old_result),
        Test::new(a_wrong_or_busy_address_is_named),
        Test::new(refused_changes_are_counted),
        Test::new(the_gauges_describe_the_file_that_serves),
        Test::new(a_build_shows_its_own_version_whatever_its_label),
        Test::new(promtool_accepts_the_page).needs([PROMTOOL, Native]),
    ];
    tests.map(|test| test.in_node().needs([Shim])).into()
}

/// A managed directory whose portmap says that it is 1.9.1.
fn node() -> StableDir {
    let stable = StableDir::new(BIN_DIR);
    files::write_program("/tmp/fixed/portmap", portmap("1.9.1"));
    stable.install("/tmp/fixed", "fix@1");
    stable
}

/// Starts `idle --metrics` with more `args`, and waits for its first page.
pub fn serve(stable: &StableDir, args: &[&str]) -> Daemon {
    let mut idle = Daemon::start(stable.command(["idle", "--metrics", ADDRESS]).args(args));
    idle.wait_until(|| page().starts_with("HTTP/1.1 200 "));
    idle
}

/// The whole response to a GET of the metrics.
pub fn page() -> String {
    ask(GET)
}

/// Empty if nothing listens.
fn ask(request: &str) -> String {
    let mut response = String::new();
    if let Ok(mut stream) = TcpStream::connect(ADDRESS) {
        // The server may answer, and close, before it has read all.
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_string(&mut response);
    }
    response
}

fn the_server_answers_only_get_of_its_path() {
    let _idle = serve(&node(), &[]);
    let page = page();
    assert!(page.contains("\ncni_shim_generation 1\n"), "{page}");
    let endless = format!("GET /metrics HTTP/1.1\r\nA: {}", "a".repeat(8 << 10));
    for (request, status) in [
        ("GET /metrics?name=a HTTP/1.0\r\n\r\n", "200"),
        ("GET / HTTP/1.1\r\n\r\n", "404"),
        ("GET /metrics/more HTTP/1.1\r\n\r\n", "404"),
        ("POST /metrics HTTP/1.1\r\n\r\n", "405"),
        ("hello\r\n\r\n", "400"),
        (&endless, "400"),
    ] {
        let response = ask(request);
        assert!(response.starts_with(&format!("HTTP/1.1 {status} ")), "{request}: {response}");
        assert_eq!(response.contains("cni_shim_"), status == "200");
    }
}

fn clients_that_stall_or_repeat_cost_nothing() {
    let _idle = serve(&node(), &[]);
    let stall = |_| {
        let mut stream = TcpStream::connect(ADDRESS).unwrap();
        stream.write_all(b"GET /met").unwrap();
        stream
    };
    let mut stalled = Vec::from_iter((0..50).map(stall));
    let first = page();
    assert!(first.contains("cni_shim_generation"), "{first}");
    assert_eq!(stalled[0].read(&mut [0]).unwrap(), 0, "the oldest connection is closed");

    let slow = stalled.last_mut().unwrap();
    slow.write_all(b"rics HTTP/1.1\r\n\r\n").unwrap();
    assert!(std::io::read_to_string(slow).unwrap().contains("cni_shim_generation"));

    // A request does not run doctor, so a change shows only after doctor's next run.
    wait_for("a page that is older than a change", || {
        let before = page();
        sh(format!("cd {BIN_DIR}; mv portmap gone 2>/dev/null || mv gone portmap"));
        page() == before
    });
}

fn a_failing_doctor_gives_no_old_result() {
    let stable = node();
    let mut idle = serve(&stable, &[]);
    files::write(stable.path().join(".cni-shim/format"), "99\n");
    idle.wait_until(|| page().starts_with("HTTP/1.1 503 "));
    assert!(idle.log().contains("has format 99"), "{}", idle.log());
}

fn a_wrong_or_busy_address_is_named() {
    let stable = node();
    for address in ["9743", "node:9743", ":", "127.0.0.1:99999"] {
        let output = stable.try_run(["idle", "--metrics", address]).fails_with("127.0.0.1:9743");
        assert_eq!(output.status.code(), Some(2));
    }
    let first = serve(&stable, &[]);
    stable.try_run(["idle", "--metrics", ":9743"]).fails_with("Address already in use");

    // One that heals goes on, and takes the port when that is free.
    sh(format!("rm {BIN_DIR}/portmap"));
    let mut second =
        Daemon::start(&mut stable.command(["idle", "--metrics=:9743", "--heal-every=1s"]));
    second.wait_until(|| stable.path().join("portmap").exists());
    drop(first);
    second.wait_until(|| page().contains("cni_shim_heal_runs_total"));
}

fn refused_changes_are_counted() {
    let stable = node();
    let mut idle = serve(&stable, &[]);
    assert!(page().contains("\ncni_shim_changes_refused_total 0\n"));
    for line in ["install /etc/hostname", "use a@1", "use a@1 --dry-run", "which bridge"] {
        assert!(!stable.try_run(line.split(' ')).success());
    }
    stable.run(["sync"]);
    idle.wait_until(|| page().contains("\ncni_shim_changes_refused_total 2\n"));
}

fn the_gauges_describe_the_file_that_serves() {
    let stable = node();
    let gauges = || {
        let page = stable.try_run(["doctor", "--prometheus"]).stdout;
        Vec::from_iter(
            page.lines().filter(|it| it.contains("_info{plugin=\"portmap\"")).map(String::from),
        )
    };
    let describe = |bundle: &str, label: &str, version: &str, file: &str| {
        let sha256 = sh(format!("sha256sum {file} | cut -c-64"));
        [
            format!(r#"plugin_info{{plugin="portmap",bundle="{bundle}",version="{label}"}}"#),
            format!(r#"build_info{{plugin="portmap",version="{version}",sha256="{sha256}"}}"#),
        ]
        .map(|sample| format!("cni_shim_{sample} 1"))
    };
    let (fixed, entry) = ("/tmp/fixed/portmap", &format!("{BIN_DIR}/portmap"));
    assert_eq!(gauges(), describe("fix", "1", "1.9.1", fixed));

    files::write_program(entry, portmap("1.6.0"));
    assert_eq!(gauges(), describe("(foreign)", "1.6.0", "1.6.0", entry));
    assert!(stable.run(["status"]).says("another file serves this name (version 1.6.0, SHA-256 "));

    files::copy_program(fixed, entry);
    assert_eq!(gauges(), describe("fix", "1", "1.9.1", fixed));
    sh(format!("rm {entry}"));
    assert_eq!(gauges(), [""; 0]);
}

fn a_build_shows_its_own_version_whatever_its_label() {
    files::write_program("/tmp/old/portmap", portmap("1.6.0"));
    StableDir::new(BIN_DIR).install("/tmp/old", "k3s@06f961b");

    let (stable, sha256) = (StableDir::new(BIN_DIR), sh("sha256sum /tmp/old/portmap | cut -c-64"));
    let (status, list) = (stable.json(["status"]), stable.json(["list"]));
    for build in [&status["plugins"][0], &list["bundles"][0]["plugins"]["portmap"]] {
        assert_eq!([&build["version"], &build["sha256"]], [&json!("1.6.0"), &json!(sha256)]);
    }
    for command in ["status", "list"] {
        let text = stable.run([command]);
        assert!(text.says(&format!("  1.6.0    {}", &sha256[..7])), "{text:?}");
    }
}

fn promtool_accepts_the_page() {
    let stable = node();
    stable.run(["install", "--native"]);
    let mut idle = serve(&stable, &["--heal-every=1s"]);
    sh(format!("rm {BIN_DIR}/bridge"));
    idle.wait_until(|| page().contains("cni_shim_heal_succeeded 1"));
    let page = page();
    let (_, body) = page.split_once("\r\n\r\n").unwrap();
    Command::new(PROMTOOL.path()).args(["check", "metrics"]).run_with(body).ok();
}
