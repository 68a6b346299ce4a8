//! Calls that cannot be served get a CNI error: from `cni-shim`, or else from the entry alone.

use std::fs;
use std::process::Command;

use cni_shim_lab::{Component, Run, Test, files};

use crate::support::{Sandbox, assert_has, cni_error, truncate};

/// What goes wrong, its code, and how the error names it with `cni-shim` and without.
const FAULTS: [(&str, u64, &str, &str); 8] = [
    ("unknown-name", 100, "not in the active table, which has: portmap", "not in the active table"),
    ("build-missing", 101, "from core@1 cannot be executed", "cannot be executed"),
    ("build-truncated", 101, "it has 10 bytes", "has changed size"),
    ("build-not-executable", 101, "permission denied", "(errno 13)"),
    ("build-is-cni-shim", 101, "is damaged", "has changed size"),
    ("table-damaged", 102, "the table is damaged", "the table is damaged"),
    ("table-missing", 102, "the table cannot be read", "cannot be read"),
    ("store-missing", 102, "the table cannot be read", "cannot be read"),
];

pub fn tests() -> Vec<Test> {
    let explained = FAULTS.map(|(fault, code, by_cni_shim, by_entry)| {
        Test::named(format!("errors::a_fault_is_explained::{fault}"), move || {
            a_fault_is_explained(fault, code, [by_cni_shim, by_entry]);
        })
    });
    let others = [
        Test::new(no_path_makes_an_error_read_as_success),
        Test::new(an_error_has_the_requests_version),
    ];
    explained.into_iter().chain(others).collect()
}

fn a_fault_is_explained(fault: &str, code: u64, causes: [&str; 2]) {
    let sandbox = Sandbox::with(&["bridge", "portmap"]);
    let build = sandbox.which("bridge").canonicalize().unwrap();
    let (table, _held_off) = (sandbox.in_store("generations/1/table"), sandbox.hold_heal_off());
    match fault {
        "unknown-name" => {
            sandbox.run(["remove", "bridge"]);
            files::copy_program(sandbox.entry("portmap"), sandbox.entry("bridge"));
        }
        "build-missing" => fs::remove_file(build).unwrap(),
        "build-truncated" => truncate(build, 10),
        "build-not-executable" => drop(Command::new("chmod").arg("-x").arg(build).run().ok()),
        "build-is-cni-shim" => files::copy_program(Component::Shim.path(), build),
        "table-damaged" => fs::write(table, [b'x'; 1024]).unwrap(),
        "table-missing" => fs::remove_file(table).unwrap(),
        _ => fs::remove_dir_all(sandbox.in_store("")).unwrap(),
    }
    for cause in causes {
        let error = cni_error(&sandbox.call("bridge", "ADD", "pod"), code);
        assert_has(&error, &["plugin bridge", cause, "`cni-shim "]);
        assert_has(&cni_error(&sandbox.call("bridge", "STATUS", ""), 50), &[cause]);
        let _ = fs::remove_file(sandbox.entry("cni-shim"));
    }
}

fn no_path_makes_an_error_read_as_success() {
    let sandbox = Sandbox::with(&["bridge"]);
    fs::remove_file(sandbox.which("bridge")).unwrap();
    let dir = sandbox.at("not found: no such file or directory");
    fs::rename(sandbox.path(), &dir).unwrap();
    let mut call = Command::new(format!("{dir}/bridge"));
    assert_has(&cni_error(&call.env("CNI_COMMAND", "DEL").run(), 101), &["not-found"]);
}

fn an_error_has_the_requests_version() {
    let sandbox = Sandbox::with(&["bridge"]);
    let _held_off = sandbox.hold_heal_off();
    fs::remove_file(sandbox.which("bridge")).unwrap();
    let call = |request| sandbox.call_command("bridge", "ADD", "pod").run_with(request);
    assert_eq!(call(r#"{"cniVersion":"0.4.0"}"#).json()["cniVersion"], "0.4.0");
    cni_error(&call("no JSON"), 101);
}
