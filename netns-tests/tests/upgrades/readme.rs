//! The README's commands work as written, on a k3s node with a live pod, and print what it shows.

use std::fs;
use std::path::Path;
use std::process::Command;

use cni_shim_lab::Component::{Containerd2, Native, Plugins11, Plugins19, Shim};
use cni_shim_lab::k3s::{DEFAULT_DATA_DIR, Release};
use cni_shim_lab::traffic::Protocol::Tcp;
use cni_shim_lab::{
    Containerd, K3s, PodSpec, Run, Test, assert_nothing_left, files, sh, workspace,
};

use crate::support::{assert_reachable, k3s_network, on_node};

const HOME: &str = "/tmp/home";

/// A bridge that passes verification, and fails every pod.
const FAULTY_BRIDGE: &str = r#"#!/bin/sh
case $CNI_COMMAND in
ADD) echo '{"code": 999, "msg": "cannot create the veth pair"}' && exit 1 ;;
*) echo '{"cniVersion": "1.0.0", "supportedVersions": ["0.4.0", "1.0.0"]}' ;;
esac
"#;

pub fn tests() -> Vec<Test> {
    vec![
        on_node(Test::new(its_commands_work_as_written)).needs([Containerd2, Native]),
        Test::new(links_between_pages_lead_somewhere),
    ]
}

/// The README's fenced blocks, each with its language.
fn blocks() -> Vec<(String, String)> {
    let readme = fs::read_to_string(workspace::root().join("README.md")).unwrap();
    let fenced =
        readme.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    fenced.map(|(language, text)| (language.to_owned(), text.to_owned())).collect()
}

fn its_commands_work_as_written() {
    let k3s = K3s::install(DEFAULT_DATA_DIR, &Release::new("first", Plugins11));
    let containerd = Containerd::start_in(Containerd2, k3s.layout(), &k3s_network());
    let pod = containerd.run(&PodSpec::new("web").host_port(Tcp, 8080, 80));

    // What `make build` and a download would leave. `make` itself is what runs this test.
    for program in [Shim, Native] {
        files::copy_program(program.path(), format!("{HOME}/target/release/{program}"));
    }
    sh(format!("tar -czf {HOME}/cni-plugins-linux-amd64-v1.9.1.tgz -C {:?} .", Plugins19.path()));
    files::write_program(format!("{HOME}/faulty/bridge"), FAULTY_BRIDGE);
    sh("mount -t tmpfs node /usr/local/bin");
    let prelude = format!(
        r#"sudo() {{ "$@"; }}; make() {{ command make --dry-run -C {:?} "$@"; }}; PATH=/usr/local/bin:$PATH"#,
        workspace::root()
    );

    let (mut printed, mut commands) = (String::new(), 0);
    for (language, text) in blocks() {
        if language == "text" {
            assert_eq!(without_hashes(&printed), without_hashes(&text), "it printed:\n{printed}");
            continue;
        }
        if language == "yaml" {
            files::write(format!("{HOME}/plugins.yaml"), text);
            continue;
        }
        for line in text.lines() {
            // The README tells of this in words, so that no reader pastes it into a real node.
            if line == "sudo cni-shim heal" {
                sh("nft flush ruleset");
            }
            let output = Command::new("bash")
                .args(["-c", &format!("{prelude}; {line}")])
                .current_dir(HOME)
                .run();
            let status = i32::from(line.ends_with("# exits with 1"));
            assert_eq!(output.status.code(), Some(status), "{output:?}");
            assert!(!output.stderr.contains("cni-shim: warning"), "{output:?}");
            assert_reachable(&pod);
            (printed, commands) = (output.stdout + &output.stderr, commands + 1);
        }
    }

    assert!(commands >= 10, "only {commands} commands were found");
    assert!(k3s.stable_dir().path().join("bridge").is_symlink(), "it ends as it began");
    containerd.delete(&pod);
    assert_nothing_left();
}

/// Builds differ from one distribution's release to the next, and sandbox IDs from run to run.
fn without_hashes(text: &str) -> Vec<&str> {
    let is_hash =
        |word: &&str| word.len() >= 7 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    text.split(|c: char| c.is_whitespace() || c == '@' || c == ')')
        .filter(|word| !word.is_empty() && !is_hash(word))
        .collect()
}

fn links_between_pages_lead_somewhere() {
    let docs = workspace::root().join("docs");
    let pages = files::names(&docs).into_iter().map(|name| docs.join(name));
    for page in pages.chain([workspace::root().join("README.md")]) {
        let text = fs::read_to_string(&page).unwrap();
        for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let is_there = link.contains("://")
                || target.exists() && (anchor.is_empty() || has_heading(&target, anchor));
            assert!(is_there, "{} links to {link}", page.display());
        }
    }
}

fn has_heading(page: &Path, anchor: &str) -> bool {
    let anchor_of = |heading: &str| {
        let plain = heading.replace(|c: char| !c.is_alphanumeric() && c != ' ' && c != '-', "");
        plain.trim().to_lowercase().replace(' ', "-")
    };
    let text = fs::read_to_string(page).unwrap();
    text.lines().any(|line| line.starts_with('#') && anchor_of(line) == anchor)
}
