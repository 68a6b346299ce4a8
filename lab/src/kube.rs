//! A real etcd and kube-apiserver on a node, with no controllers and no scheduler.

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::{Component, Daemon, Run, files, node, sh, traffic};

const DIR: &str = "/run/node/kube";
const ETCD_URL: &str = "http://127.0.0.1:2379";
const SERVER: &str = "https://127.0.0.1:6443";
const TOKEN: &str = "lab";

const ETCD: Component = Component::Program("etcd");
const APISERVER: Component = Component::Program("kube-apiserver");
const KUBECTL: Component = Component::Program("kubectl");

pub struct Kube {
    _apiserver: Daemon,
    _etcd: Daemon,
}

impl Kube {
    pub const NEEDS: [Component; 4] = [ETCD, APISERVER, KUBECTL, Component::Program("openssl")];
    /// An administrator's. It names no other file, so it can be copied anywhere.
    pub const KUBECONFIG: &str = "/run/node/kube/kubeconfig";
    /// The RSA key that signs the tokens of service accounts, whose issuer is `lab`.
    pub const ACCOUNTS_KEY: &str = "/run/node/kube/accounts.key";

    pub fn start() -> Self {
        node::assert_inside();
        files::write(Self::KUBECONFIG, kubeconfig().to_string());
        files::write(format!("{DIR}/tokens"), format!("{TOKEN},admin,admin,system:masters\n"));
        sh(format!("openssl genrsa -out {}", Self::ACCOUNTS_KEY));

        let etcd = Daemon::start(Command::new(ETCD.path()).current_dir(DIR).args([
            &format!("--listen-client-urls={ETCD_URL}"),
            &format!("--advertise-client-urls={ETCD_URL}"),
        ]));
        let mut apiserver = Daemon::start(Command::new(APISERVER.path()).current_dir(DIR).args([
            &format!("--etcd-servers={ETCD_URL}"),
            &format!("--advertise-address={}", traffic::NODE),
            "--cert-dir=.",
            "--token-auth-file=tokens",
            "--service-account-issuer=lab",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            "--service-cluster-ip-range=10.43.0.0/16",
            "--endpoint-reconciler-type=none",
            "--disable-admission-plugins=ServiceAccount",
            "--allow-privileged",
        ]));
        // curl is far lighter than kubectl, which counts while the server is starting.
        let get = format!("curl -fsk --noproxy '*' --oauth2-bearer {TOKEN} {SERVER}");
        let ready = format!("{get}/readyz; {get}/api/v1/namespaces/default");
        apiserver.wait_until(|| crate::try_sh(&ready).success());
        Self { _apiserver: apiserver, _etcd: etcd }
    }

    /// An administrator's kubeconfig for another host, which reaches this node at `traffic::NODE`.
    pub fn remote_kubeconfig() -> String {
        kubeconfig().to_string().replace("127.0.0.1", &traffic::NODE.to_string())
    }

    pub fn kubectl(&self) -> Command {
        let mut command = Command::new(KUBECTL.path());
        command.args(["--kubeconfig", Self::KUBECONFIG, &format!("--cache-dir={DIR}/cache")]);
        command
    }

    /// Gives a program that will run under `root` what a pod has, to find and trust the server.
    pub fn as_in_cluster(&self, command: &mut Command, root: &Path) {
        let account = root.join("var/run/secrets/kubernetes.io/serviceaccount");
        files::write(account.join("token"), TOKEN);
        files::write(account.join("ca.crt"), fs::read(format!("{DIR}/apiserver.crt")).unwrap());
        command
            .env("KUBERNETES_SERVICE_HOST", traffic::NODE.to_string())
            .env("KUBERNETES_SERVICE_PORT", "6443");
    }

    /// Creates an object, and returns it as stored. A pod needs its `nodeName` set.
    #[track_caller]
    pub fn create(&self, object: &Value) -> Value {
        let args = ["create", "--validate=false", "--output=json", "--filename=-"];
        self.kubectl().args(args).run_with(object.to_string()).ok().json()
    }

    /// `kubectl get`, as JSON.
    #[track_caller]
    pub fn get(&self, args: &[&str]) -> Value {
        self.kubectl().args(["get", "--output=json"]).args(args).run().ok().json()
    }
}

fn kubeconfig() -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "lab", "cluster": {"server": SERVER, "insecure-skip-tls-verify": true}}],
        "users": [{"name": "lab", "user": {"token": TOKEN}}],
        "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "lab", "namespace": "default"}}],
        "current-context": "lab",
    })
}
