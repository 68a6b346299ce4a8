//! A provider that is gone while its file still wins, and a sample that hides one that is there.

use std::fs;
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use cni_shim_lab::Component::{Containerd2, Native, Plugins19, Upstream};
use cni_shim_lab::containerd::Layout;
use cni_shim_lab::{Containerd, Daemon, Kube, Netns, PodSpec, Run, Test, files, network, sh};
use serde_json::{Value, json};

use crate::fault::{CONFLIST, Fault, error, harmless, healthy_node, plant};
use crate::outage::{Outage, Site, assert_finds, assert_silent, outages};

const CALICO: &str =
    r#"network '"type": "calico", "kubernetes": {"kubeconfig": "/tmp/kubeconfig"}'"#;
const SAMPLE: &str = r#"ipam host-local '"subnet": "10.85.0.0/16"'; sed -i s/first/crio/ $NET/05*"#;

pub fn faults() -> Vec<Fault> {
    let with_user = |user: Value| {
        let unused = json!({"name": "unused", "user": {"token": jwt(1)}});
        let config = json!({
            "current-context": "c",
            "contexts": [{"name": "c", "context": {"user": "u"}}],
            "users": [unused, {"name": "u", "user": user}],
        });
        format!("{CALICO}; put kubeconfig '{config}'")
    };
    let (expired, valid) = (jwt(1_700_000_000), jwt(now() + 3600));
    vec![
        error("daemon-absent", "cilium", r#"plugin $BIN/cilium-cni; network '"type": "cilium-cni"'"#)
            .says("cilium-agent at /var/run/cilium/cilium.sock"),
        error(
            "daemon-absent",
            "thick_multus",
            r#"plugin $BIN/multus-shim; network '"type": "multus-shim", "daemonSocketDir": "/run/m/"'"#,
        )
        .says("/run/m/multus.sock"),
        harmless(
            "absent_daemon_of_an_unused_file",
            r#"plugin $BIN/cilium-cni; network '"type": "cilium-cni"'; mv $NET/05* $NET/99.conf"#,
        ),
        error("kubeconfig-missing", "calico", CALICO).says("/tmp/kubeconfig"),
        error("token-expired", "inline", with_user(json!({"token": expired}))).says("2023-11-14"),
        error(
            "token-expired",
            "in_a_file",
            format!("{}; put token {expired}", with_user(json!({"token": valid, "tokenFile": "token"}))),
        ),
        error(
            "token-expired",
            "whereabouts",
            format!(
                r#"{}{}; ipam whereabouts '"range": "172.17.0.0/24"'"#,
                crate::configs::WHEREABOUTS,
                with_user(json!({"token": expired}))
            ),
        )
        .says("whereabouts"),
        harmless("valid_token", with_user(json!({"token": valid}))),
        harmless("token_that_is_no_jwt", with_user(json!({"token": "a.b.c"}))),
        harmless(
            "certificate_beside_an_expired_token",
            with_user(json!({"token": expired, "client-certificate": "client.pem"})),
        ),
        error("config-sample", "crio", SAMPLE).says("05-first.conf").says("10-lab.conflist"),
        harmless("sample_alone", format!("{SAMPLE}; rm $NET/10*")),
        harmless("sample_before_a_dead_provider", format!("{SAMPLE}; rm /run/flannel/subnet.env")),
        harmless("sample_that_sorts_last", format!("{SAMPLE}; mv $NET/05* $NET/87-crio.conf")),
    ]
}

pub fn all() -> Vec<Outage> {
    let daemons = [
        Test::new(dhcp_needs_its_daemon),
        Test::new(thick_multus_needs_its_daemon).needs([Upstream("multus-shim")]),
        Test::new(the_runtime_can_name_ciliums_socket).needs([Containerd2]),
    ];
    let kubeconfig = Test::new(multus_needs_its_kubeconfig).needs([Upstream("multus")]);
    let token = Test::new(the_api_server_refuses_an_expired_token).needs(Kube::NEEDS);
    let sample = Test::new(containerds_sample_hides_flannel).needs([Containerd2, Native]);
    let all = [
        outages("daemon-absent", daemons),
        outages("kubeconfig-missing", [kubeconfig]),
        outages("token-expired", [token]),
        outages("config-sample", [sample]),
    ];
    all.into_iter().flatten().collect()
}

fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// A token with no valid signature. Doctor does not check one.
fn jwt(expiry: u64) -> String {
    format!("e30.{}.c2ln", BASE64.encode(json!({"exp": expiry}).to_string()))
}

fn signed_token(account: &Value, expiry: u64) -> String {
    let account = json!({"name": "cni", "uid": account["metadata"]["uid"]});
    let claims = json!({
        "iss": "lab", "aud": ["lab"], "sub": "system:serviceaccount:default:cni", "exp": expiry,
        "kubernetes.io": {"namespace": "default", "serviceaccount": account},
    });
    let signed =
        [json!({"alg": "RS256"}), claims].map(|part| BASE64.encode(part.to_string())).join(".");
    let sign = ["dgst", "-sha256", "-out", "/tmp/signature", "-sign", Kube::ACCOUNTS_KEY];
    Command::new("openssl").args(sign).run_with(&signed).ok();
    format!("{signed}.{}", BASE64.encode(fs::read("/tmp/signature").unwrap()))
}

fn dhcp_needs_its_daemon() {
    let site =
        Site::with_plugin(json!({"type": "macvlan", "master": "lan0", "ipam": {"type": "dhcp"}}));
    site.try_pod("early").unwrap_err().fails_with("error dialing DHCP daemon");
    site.assert_finds("error daemon-absent", &["/run/cni/dhcp.sock", "does not exist"]);

    files::write(
        "/tmp/udhcpd.conf",
        "interface eth0\nstart 192.0.2.50\nend 192.0.2.59\noption subnet 255.255.255.0\nlease_file /tmp/leases\n",
    );
    let _server = site.lan.enter(|| {
        Daemon::start(Command::new("busybox").args(["udhcpd", "-f", "-a", "1", "/tmp/udhcpd.conf"]))
    });
    let mut daemon = Daemon::start(Command::new(Plugins19.path().join("dhcp")).arg("daemon"));
    daemon.wait_until(|| fs::exists("/run/cni/dhcp.sock").unwrap());
    site.pod("pod");
    site.assert_silent();

    // A daemon that is killed leaves its socket behind.
    drop(daemon);
    site.try_pod("late").unwrap_err().fails_with("connection refused");
    site.assert_finds("error daemon-absent", &["nothing listens"]);
}

fn thick_multus_needs_its_daemon() {
    let site = Site::with_plugin(json!({"type": "multus-shim"}));
    files::copy_program(Upstream("multus-shim").path(), "/opt/cni/bin/multus-shim");
    // ADD waits a minute for the daemon before it fails. DEL asks once, and logs the failure.
    let config = json!({"cniVersion": "1.0.0", "name": "cbr0", "type": "multus-shim", "logLevel": "error", "logToStderr": true});
    let output = site.stable.caller().call("DEL", &config, &Netns::new("pod").attachment());
    assert!(output.says("/run/multus/multus.sock: connect: no such file"), "{output:?}");
    site.assert_finds("error daemon-absent", &["/run/multus/multus.sock"]);
}

/// MicroK8s does so. Doctor must not connect: that would start a daemon that systemd activates.
fn the_runtime_can_name_ciliums_socket() {
    let stable = healthy_node();
    plant(r#"plugin $BIN/cilium-cni; network '"type": "cilium-cni"'"#);
    let agent = UnixListener::bind("/run/agent.sock").unwrap();
    let mut containerd = Command::new(Containerd2.path().join("containerd"));
    let mut containerd = Daemon::start(containerd.env("CILIUM_SOCK", "/run/agent.sock"));
    containerd.wait_until(|| fs::exists(cni_shim_lab::containerd::SOCKET).unwrap());
    assert_silent(&stable);
    agent.set_nonblocking(true).unwrap();
    assert!(agent.accept().is_err());

    drop(agent);
    assert_finds(&stable, "error daemon-absent", &["/run/agent.sock"]);
}

fn multus_needs_its_kubeconfig() {
    let delegates = [network::bridge_chain("1.0.0")];
    let mut site = Site::with_plugin(
        json!({"type": "multus", "kubeconfig": "/tmp/gone", "delegates": delegates}),
    );
    files::copy_program(Upstream("multus").path(), "/opt/cni/bin/multus");
    site.try_pod("refused").unwrap_err().fails_with("/tmp/gone");
    site.assert_finds("error kubeconfig-missing", &["/tmp/gone"]);

    site.configure("kubeconfig", "");
    site.pod("pod");
    site.assert_silent();
}

/// Doctor's verdict on a kubeconfig must be the API server's.
fn the_api_server_refuses_an_expired_token() {
    let stable = healthy_node();
    plant(CALICO);
    let kube = Kube::start();
    let account = kube.create(
        &json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "cni"}}),
    );
    let mut config: Value = fs::read_to_string(Kube::KUBECONFIG).unwrap().parse().unwrap();
    let mut whoami = |expiry: u64| {
        let token = signed_token(&account, expiry);
        config["users"][0]["user"]["token"] = token.as_str().into();
        files::write("/tmp/kubeconfig", config.to_string());
        let args = ["--kubeconfig=/tmp/kubeconfig", "get", "--raw=/api"];
        (kube.kubectl().args(args).run(), token)
    };
    whoami(now() + 3600).0.ok();
    assert_silent(&stable);

    let (output, token) = whoami(now() - 120);
    output.fails_with("Unauthorized");
    let finding = assert_finds(&stable, "error token-expired", &["/tmp/kubeconfig", "calico"]);
    assert!(token.split('.').all(|part| !finding.to_string().contains(part)), "{finding}");
}

fn containerds_sample_hides_flannel() {
    let site = Site::new();
    site.stable.run(["install", "--native", "--only=flannel"]);
    network::write_flannel_subnet();
    let flannel = network::flannel_chain("1.0.0");
    files::write(CONFLIST, flannel.to_string());
    let mut sample = network::bridge_chain("1.0.0");
    sample["name"] = "containerd-net".into();
    sample["plugins"][0]["ipam"]["ranges"] = json!([[{"subnet": "10.88.0.0/16"}]]);
    let conflist = "/etc/cni/net.d/10-containerd-net.conflist";
    let layout = Layout { conflist: conflist.into(), ..Layout::with_bin_dir(site.stable.path()) };
    let mut containerd = Containerd::start_in(Containerd2, layout, &sample);
    // The other machine stands for a second node, which routes flannel's subnet to this one.
    site.lan.sh("ip route del default; ip route add 10.42.0.0/24 via 192.0.2.1");
    let neighbour = cni_shim_lab::traffic::NEIGHBOUR;

    let pod = containerd.run(&PodSpec::new("stray"));
    crate::outage::assert_cut_off(&pod.netns, neighbour);
    site.assert_finds("error config-sample", &[conflist, CONFLIST]);

    containerd.delete(&pod);
    sh(format!("rm {conflist}"));
    containerd.layout.conflist = CONFLIST.into();
    containerd.set_network(&flannel);
    let pod: Netns = containerd.run(&PodSpec::new("pod")).netns;
    crate::outage::assert_reaches(&pod, neighbour);
    site.assert_silent();
}
