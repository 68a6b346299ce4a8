//! Tracing, with script plugins.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;

use cni_shim_lab::{Daemon, Run, Test, wait_for};
use serde_json::{Value, json};

use crate::support::{Sandbox, assert_has, cni_error, script};

pub fn tests() -> Vec<Test> {
    vec![
        Test::new(calls_are_recorded_only_while_it_is_on),
        Test::new(it_turns_itself_off),
        Test::new(it_ends_if_the_clock_goes_back),
        Test::new(the_caller_gets_what_the_plugin_gave),
        Test::new(no_configuration_or_result_is_recorded),
        Test::new(a_killed_tracer_takes_its_plugin_with_it),
        Test::new(hostile_text_stays_text),
        Test::new(a_word_shows_one_pod_or_is_refused),
        Test::new(the_record_is_bounded),
        Test::new(percentiles_are_by_plugin_and_verb),
        Test::new(the_meta_plugin_form_and_refusals_are_traced),
    ]
}

/// Tracing is on, and `bridge` runs `body`.
fn tracing(body: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.install(sandbox.program("bridge", script(&["1.0.0"], body)), "core@1");
    sandbox.run(["trace", "on"]);
    sandbox
}

fn calls(sandbox: &Sandbox) -> Vec<Value> {
    sandbox.json(["trace", "show"])["calls"].as_array().unwrap().clone()
}

fn calls_are_recorded_only_while_it_is_on() {
    let sandbox = Sandbox::with(&["bridge"]);
    sandbox.tag("bridge", "ADD", "pod");
    assert_has(&sandbox.run(["trace", "show"]).stdout, &["Tracing is off", "No call is on record"]);
    sandbox.run(["trace", "on"]);
    sandbox.tag("bridge", "CHECK", "pod");
    sandbox.run(["trace", "off"]);
    sandbox.tag("bridge", "DEL", "pod");

    let [call] = &calls(&sandbox)[..] else { panic!("{:?}", calls(&sandbox)) };
    assert_eq!([&call["verb"], &call["plugin"], &call["bundle"]], ["CHECK", "bridge", "core@1"]);
    assert_eq!(call["sha256"], sandbox.json(["which", "bridge"])["sha256"]);
    assert_eq!((&call["exit_status"], &call["error"]), (&0.into(), &Value::Null));
    sandbox.refuses(["trace", "show", "other"], "no traced call is of \"other\"");
}

fn it_turns_itself_off() {
    let sandbox = Sandbox::with(&["bridge"]);
    assert_has(&sandbox.run(["trace", "on", "--for", "1s"]).stdout, &["Tracing is on until 2"]);
    wait_for("tracing to end", || sandbox.json(["trace", "show"])["tracing_until"].is_null());
    sandbox.tag("bridge", "ADD", "pod");
    assert!(!sandbox.in_store("trace").exists());
    for span in ["0s", "25h", "soon"] {
        assert_eq!(sandbox.try_run(["trace", "on", "--for", span]).status.code(), Some(2));
    }
}

fn the_caller_gets_what_the_plugin_gave() {
    let sandbox =
        tracing(r#"cat; echo note >&2; [ "$CNI_COMMAND" = ADD ] || kill -TERM $$; exit 3"#);
    let request = "more than a pipe holds\n".repeat(20_000);
    let output = sandbox.call_command("bridge", "ADD", "pod").run_with(&request);
    assert!(output.stdout == request && output.stderr == "note\n");
    assert_eq!(output.status.code(), Some(3));
    assert_eq!(sandbox.call("bridge", "DEL", "pod").status.signal(), Some(15));
    let shown = sandbox.run(["trace", "show"]).stdout;
    assert_has(&shown, &["exit 3: it printed no CNI error", "exit 143: killed by SIGTERM"]);
}

fn no_configuration_or_result_is_recorded() {
    let sandbox = tracing(r#"cat; [ "$CNI_COMMAND" = ADD ]"#);
    for verb in ["ADD", "DEL"] {
        let mut call = sandbox.call_command("bridge", verb, "pod");
        let output = call.env("CNI_ARGS", "TOKEN=hunter2").run_with(r#"{"password":"hunter2"}"#);
        assert!(output.says("hunter2"));
    }
    assert_eq!(calls(&sandbox).len(), 2);
    let mut grep = std::process::Command::new("grep");
    assert_eq!(grep.args(["-r", "hunter2"]).arg(sandbox.path()).run().status.code(), Some(1));
    assert_eq!(sandbox.in_store("trace").metadata().unwrap().mode() & 0o777, 0o600);
}

fn a_killed_tracer_takes_its_plugin_with_it() {
    let sandbox = tracing("echo $$; exec sleep 600");
    let mut tracer = Daemon::start(&mut sandbox.call_command("bridge", "ADD", "pod"));
    wait_for("the plugin to start", || tracer.log().ends_with('\n'));
    let status = format!("/proc/{}/status", tracer.log().trim());
    assert!(tracer.is_running());
    drop(tracer);
    wait_for("the plugin to end", || {
        fs::read_to_string(&status).map_or(true, |status| status.contains("zombie"))
    });

    assert_has(&sandbox.run(["trace", "show"]).stdout, &["ADD bridge", "core@1", "unfinished"]);
    assert_eq!(calls(&sandbox)[0]["exit_status"], Value::Null);
}

fn hostile_text_stays_text() {
    let hostile = "a\n\r\x1b[2J\u{9b}31m\u{202e}\x7fz";
    let sandbox = tracing("cat; exit 1");
    let mut call = sandbox.call_command("bridge", hostile, hostile);
    call.env("CNI_IFNAME", hostile).env("CNI_ARGS", format!("K8S_POD_NAME={hostile}"));
    call.run_with(json!({"code": 999, "msg": hostile, "details": "x".repeat(9000)}).to_string());

    let [text, json] =
        [&["trace", "show"][..], &["trace", "show", "--json"]].map(|it| sandbox.run(it));
    for shown in [&text.stdout, &json.stdout] {
        assert!(
            shown.chars().all(|c| c == '\n' || c == '…' || (' '..='~').contains(&c)),
            "{shown:?}"
        );
        assert!(!shown.contains("a\n") && shown.len() < 4000, "{shown:?}");
    }
    assert_eq!(json.json()["calls"][0]["interface"], hostile);
}

fn the_record_is_bounded() {
    let sandbox = tracing("exit 0");
    let [newer, older] = ["trace", "trace.old"].map(|name| sandbox.in_store(name));
    for container in ["first", "second", "third"] {
        fs::write(&newer, "no JSON\n".repeat((2 << 20) / 8)).unwrap();
        sandbox.call("bridge", "ADD", container).ok();
        let size: u64 =
            [&newer, &older].iter().flat_map(|it| it.metadata()).map(|it| it.len()).sum();
        assert!(size < (2 << 20) + 4096, "{size} bytes");
    }
    assert_eq!(calls(&sandbox)[0]["container"], "third");
}

fn percentiles_are_by_plugin_and_verb() {
    let sandbox = tracing("exit 0");
    sandbox.call("bridge", "DEL", "pod").ok();
    let mut span = calls(&sandbox).remove(0);
    let mut record = fs::read_to_string(sandbox.in_store("trace")).unwrap();
    for millis in (1..=200).rev() {
        span["verb"] = "ADD".into();
        (span["pid"], span["duration_us"]) = (millis.into(), (millis * 1000).into());
        (span["start_us"], span["exit_status"]) = (millis.into(), i32::from(millis <= 7).into());
        span["container"] = format!("pod{millis}").into();
        record += &format!("{span}\n");
    }
    fs::write(sandbox.in_store("trace"), record).unwrap();
    let timings = &sandbox.json(["trace", "show"])["timings"];
    let add = json!({
        "plugin": "bridge", "verb": "ADD", "calls": 200, "failures": 7, "p50_us": 100_000, "p99_us": 198_000,
    });
    assert_eq!((&timings[0], &timings[1]["calls"]), (&add, &1.into()));
}

fn the_meta_plugin_form_and_refusals_are_traced() {
    let sandbox = tracing("exit 0");
    for bundle in ["core@1", "core@9"] {
        let request = json!({"type": "cni-shim", "plugin": "bridge", "bundle": bundle});
        sandbox.call_command("cni-shim", "ADD", "pod").run_with(request.to_string());
    }
    fs::remove_file(sandbox.which("bridge")).unwrap();
    cni_error(&sandbox.call("bridge", "CHECK", "pod"), 101);

    let [served, mistyped, broken] = &calls(&sandbox)[..] else { panic!("{:?}", calls(&sandbox)) };
    assert_eq!((&served["bundle"], &served["exit_status"]), (&"core@1".into(), &0.into()));
    assert_has(mistyped["error"].as_str().unwrap(), &["core@9 is not installed"]);
    assert_has(broken["error"].as_str().unwrap(), &["cannot be executed"]);
}

fn a_word_shows_one_pod_or_is_refused() {
    let sandbox = tracing("echo {}");
    for (container, namespace, name) in [("1", "a", "db"), ("db34", "a", "web"), ("2", "b", "web")]
    {
        let args = format!("K8S_POD_NAMESPACE={namespace};K8S_POD_NAME={name}");
        sandbox.call_command("bridge", "ADD", container).env("CNI_ARGS", args).run().ok();
    }
    for (word, pod) in [("db", "a/db"), ("db3", "a/web"), ("b/web", "b/web")] {
        assert_eq!(sandbox.json(["trace", "show", word])["pod"], pod);
    }
    sandbox.refuses(["trace", "show", "web"], "could be any of a/web, b/web");
}

/// An entry asks the kernel for the time, so the test moves the state's times forward instead.
fn it_ends_if_the_clock_goes_back() {
    let sandbox = Sandbox::with(&["bridge"]);
    sandbox.run(["trace", "on", "--for", "1s"]);
    let (path, width) = (sandbox.in_store("state"), 128);
    let written = std::fs::read_to_string(&path).unwrap();
    let mut state: Value = serde_json::from_str(&written[width..]).unwrap();
    for (key, time) in state.as_object_mut().unwrap() {
        if let Some(text) = time.as_str().filter(|_| key.starts_with("trace_")) {
            *time = format!("{}{}", text[..4].parse::<u32>().unwrap() + 12, &text[4..]).into();
        }
    }
    // `sync` derives the first line, which entries read, from the rest.
    std::fs::write(&path, format!("{:width$}{state}", "")).unwrap();
    sandbox.run(["sync"]);

    assert_eq!(sandbox.json(["status"])["tracing_until"], Value::Null);
    sandbox.tag("bridge", "ADD", "pod");
    assert!(!sandbox.in_store("trace").exists());
}
