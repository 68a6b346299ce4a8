use std::fs;
use std::os::unix::fs::symlink;
use std::time::Instant;

use serde_json::json;
use tempfile::TempDir;

use super::*;
use crate::Code;

/// Plugins that note each call, and then run the shell code in the file `NAME.sh`.
struct Plugins(TempDir);

impl Plugins {
    fn new(scripts: &[(&str, &str)]) -> Self {
        let dir = TempDir::new().unwrap();
        for (name, script) in scripts {
            // A program written here could still be open in another test's fork, and so be busy.
            let recorder = concat!(env!("CARGO_MANIFEST_DIR"), "/src/caller/recorder.sh");
            symlink(recorder, dir.path().join(name)).unwrap();
            fs::write(dir.path().join(format!("{name}.sh")), script).unwrap();
        }
        Self(dir)
    }

    fn caller(&self) -> Caller {
        let cni_path = vec![self.0.path().join("empty"), self.0.path().into()];
        Caller {
            cni_path,
            timeout: Duration::from_secs(60),
            env: vec![("EXTRA".into(), "1".into())],
        }
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap_or_default()
    }

    fn config(&self, name: &str) -> Value {
        serde_json::from_str(&self.read(name)).unwrap()
    }
}

const A: &str = r#"echo '{"ips": [{"address": "10.0.0.2/24"}]}'"#;
const B: &str = r#"echo '{"cniVersion": "1.0.0", "ips": [{"address": "10.0.0.3/24"}]}'"#;

fn list(version: &str) -> List {
    let b =
        json!({"type": "b", "name": "own", "capabilities": {"portMappings": true, "mac": false}});
    List::parse(&json!({"name": "net", "cniVersion": version, "plugins": [{"type": "a"}, b]}))
        .unwrap()
}

fn pod() -> Pod {
    Pod {
        container_id: "id".into(),
        netns: "/run/netns/x".into(),
        ifname: "eth0".into(),
        args: vec![("IgnoreUnknown".into(), "1".into()), ("K".into(), "v".into())],
        capability_args: json!({"portMappings": [1], "mac": "m"}).as_object().unwrap().clone(),
    }
}

#[test]
fn a_list_runs_in_order_and_is_deleted_in_reverse() {
    let plugins = Plugins::new(&[("a", A), ("b", B)]);
    let (caller, list) = (plugins.caller(), list("1.0.0"));
    let result = caller.add(&list, &pod()).unwrap();
    caller.check(&list, &pod(), Some(&result)).unwrap();
    caller.del(&list, &pod(), Some(&result)).unwrap();

    assert_eq!(plugins.read("calls"), "ADD a\nADD b\nCHECK a\nCHECK b\nDEL b\nDEL a\n");
    assert_eq!(plugins.config("a.ADD"), json!({"type": "a", "name": "net", "cniVersion": "1.0.0"}));
    let b = plugins.config("b.ADD");
    assert_eq!(b["name"], "net");
    assert_eq!(b["runtimeConfig"], json!({"portMappings": [1]}));
    assert_eq!(
        b["prevResult"],
        json!({"cniVersion": "1.0.0", "ips": [{"address": "10.0.0.2/24"}]})
    );
    assert_eq!(result["ips"][0]["address"], "10.0.0.3/24");
    assert_eq!(plugins.config("a.CHECK")["prevResult"], result);
    assert_eq!(plugins.config("a.DEL")["prevResult"], result);

    let env = plugins.read("a.env");
    let path = format!("CNI_PATH={0}/empty:{0}", plugins.0.path().display());
    let wanted = ["CNI_CONTAINERID=id", "CNI_NETNS=/run/netns/x", "CNI_IFNAME=eth0", "EXTRA=1"];
    for line in wanted.into_iter().chain(["CNI_ARGS=IgnoreUnknown=1;K=v", &path]) {
        assert!(env.lines().any(|found| found == line), "{line} in {env}");
    }
    assert!(!env.contains("CARGO"), "{env}");
}

#[test]
fn an_old_version_has_no_check_and_no_result_for_del() {
    let plugins = Plugins::new(&[("a", A), ("b", B)]);
    let (caller, list) = (plugins.caller(), list("0.3.1"));
    let result = json!({"cniVersion": "1.0.0", "ips": [{"address": "10.0.0.3/24"}]});
    caller.check(&list, &pod(), Some(&result)).unwrap();
    caller.one(Command::Del, &list, 0, &pod(), Some(&result)).unwrap();
    caller.one(Command::Add, &list, 1, &pod(), Some(&result)).unwrap();
    assert_eq!(plugins.read("calls"), "DEL a\nADD b\n");
    assert_eq!(plugins.config("a.DEL").get("prevResult"), None);
    assert_eq!(plugins.config("b.ADD")["prevResult"]["ips"][0]["version"], "4");
}

#[test]
fn a_single_configuration_and_offered_versions_are_read() {
    let config = json!({"name": "n", "type": "a", "cniVersion": "0.4.0", "disableCheck": "True",
        "cniVersions": ["1.0.0", "9.0.0"]});
    let list = List::parse(&config).unwrap();
    assert_eq!((list.plugin_name(0), list.cni_version.as_str()), (Some("a"), "1.0.0"));
    assert!(!list.takes(Command::Check) && !list.takes(Command::Status));
    for bad in [json!(null), json!({"type": "a"}), json!({"name": "n", "plugins": [7]})] {
        assert_eq!(List::parse(&bad).unwrap_err().code, Code::CONFIG);
    }
}

fn failure_of(script: &str) -> Cause {
    let plugins = Plugins::new(&[("a", script), ("b", B)]);
    let failure = plugins.caller().add(&list("1.0.0"), &pod()).unwrap_err();
    assert_eq!((failure.plugin.as_str(), plugins.read("calls").as_str()), ("a", "ADD a\n"));
    failure.cause
}

#[test]
fn each_kind_of_failure_is_told_apart() {
    let said = failure_of(r#"echo '{"code": 11, "msg": "later"}'; exit 1"#);
    assert!(matches!(said, Cause::Said(error) if error.code == Code(11) && error.msg == "later"));
    let crashed = failure_of("echo panic >&2; exit 2");
    assert!(matches!(crashed, Cause::Crashed { stderr, .. } if stderr == "panic"));
    for script in ["true", "echo '[]'", r#"echo '{"ips": 7}'"#, "yes"] {
        assert!(matches!(failure_of(script), Cause::BadOutput(_)), "{script}");
    }

    let plugins = Plugins::new(&[("a", A)]);
    let missing = plugins.caller().add(&list("1.0.0"), &pod()).unwrap_err();
    assert!(matches!(missing, Failure { index: 1, cause: Cause::NotRun(_), .. }));
    fs::write(plugins.0.path().join("b"), "not a program").unwrap();
    let unusable = plugins.caller().add(&list("1.0.0"), &pod()).unwrap_err();
    assert!(matches!(unusable.cause, Cause::NotRun(_)));
}

#[test]
fn a_plugin_that_hangs_is_killed() {
    let plugins = Plugins::new(&[("a", "sleep 600")]);
    let caller = Caller { timeout: Duration::from_millis(100), ..plugins.caller() };
    assert!(matches!(caller.add(&list("1.0.0"), &pod()).unwrap_err().cause, Cause::TimedOut));
}

#[test]
fn what_a_plugin_leaves_running_is_killed() {
    let plugins = Plugins::new(&[("a", r#"sleep 600 & echo $! >"$0.child""#)]);
    plugins.caller().one(Command::Del, &list("1.0.0"), 0, &pod(), None).unwrap();
    let cmdline = format!("/proc/{}/cmdline", plugins.read("a.child").trim());
    let start = Instant::now();
    while fs::read(&cmdline).is_ok_and(|words| !words.is_empty()) {
        assert!(start.elapsed().as_secs() < 60, "the plugin's child still runs");
        std::thread::yield_now();
    }
}
