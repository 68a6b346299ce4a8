use crate::fault::{Fault, error, harmless, warning};

const STORE: &str = "/opt/cni/bin/.cni-shim";

/// Moves the stable directory to a small file system of its own.
const OWN_MOUNT: &str =
    "mv $BIN old; mkdir $BIN; mount -t tmpfs -o mode=755,size=128m none $BIN; cp -a old/. $BIN";

/// Makes `/opt/cni` k3s's `data`, with a release that bundles ptp.
const K3S: &str = r#"
    release() {
        plugin /opt/$1/bin/cni; ln -s cni /opt/$1/bin/ptp; ln -sfn /opt/$1 /opt/cni/current
    }
    release a; $BIN/cni-shim sync; network '"type": "ptp"'
"#;

pub fn faults() -> Vec<Fault> {
    [store(), entries(), foreign_files(), mounts()].into_iter().flatten().collect()
}

fn store() -> Vec<Fault> {
    let build = |name| format!("$(realpath $($BIN/cni-shim which {name}))");
    let too_old = "release b; sed -i s/1.0.0/0.2.0/g /opt/b/bin/cni";
    let call = format!(
        "CNI_COMMAND=ADD CNI_CONTAINERID=pod CNI_IFNAME=lo $BIN/loopback </dev/null; flock {STORE}/watch true"
    );
    let untried = "mv $NET hidden; plugin new/bridge; echo '#' >>new/bridge
        $BIN/cni-shim install new; mv hidden $NET";
    let rejected = "ln -sf /tmp/source/macvlan $BIN/bridge; $BIN/cni-shim adopt bridge --no-trial
        sed -i s/1.0.0/0.2.0/g source/macvlan; $BIN/cni-shim sync";
    let outdated = r#"for major in 1 2; do
            plugin v$major/ptp; sed -i "2i [ -n \"\$CNI_COMMAND\" ] || exec echo ptp v$major.0.0" v$major/ptp
        done
        ln -s /tmp/v2/ptp $BIN; $BIN/cni-shim install v1 --as old@1"#;
    vec![
        warning(
            "not-installed",
            "plain_files",
            "$BIN/cni-shim uninstall; cp $NATIVE $BIN/loopback",
        )
        .with_native()
        .cured_by("install"),
        error(
            "store-damaged",
            "table",
            format!("sed -i s/bridge/bridgf/ {STORE}/generations/*/table"),
        )
        .cured_by("sync"),
        error("store-damaged", "state", format!(": >{STORE}/state")).cured_by("sync"),
        error("store-damaged", "manifest", format!("rm {STORE}/generations/*/manifest.json"))
            .says("rollback"),
        warning("store-damaged", "records", format!("rmdir {STORE}/attachments")).cured_by("sync"),
        error(
            "build-damaged",
            "same_size",
            format!("sed -i 's/# bridge/# BRIDGE/' {}", build("bridge")),
        )
        .says("bridge in fake@1 was altered")
        .cured_by("sync"),
        error("build-damaged", "missing", format!("rm {}", build("host-local"))).cured_by("sync"),
        warning("build-damaged", "unused", format!(": >{}", build("macvlan"))).says("0 bytes"),
        warning("sync-refused", "too_old", format!("{K3S} {too_old}; {call}"))
            .says("cniVersion 1.0.0"),
        warning("build-untried", "no_configuration", untried).cured_by("sync --no-trial"),
        warning("build-rejected", "too_old", rejected).says("does not speak cniVersion 1.0.0"),
        warning("build-outdated", "hides_a_package", outdated).says("ptp 1.0.0 of old@1 hides"),
        warning("permissions-unsafe", "store", format!("chmod o+w {STORE}/builds")).says("757"),
        warning("permissions-unsafe", "parent", "chown 1001 /opt/cni").says("user 1001"),
    ]
}

fn entries() -> Vec<Fault> {
    vec![
        error("entry-missing", "in_use", "rm $BIN/portmap").says("bin/portmap").cured_by("sync"),
        warning("entry-missing", "unused", "rm $BIN/macvlan"),
        warning("entry-missing", "command", "rm $BIN/cni-shim").cured_by("install"),
        error("entry-damaged", "mode", "chmod -x $BIN/bridge")
            .says("not executable")
            .cured_by("sync"),
        error("entry-damaged", "emptied", ": >$BIN/bridge").says("empty").says("delete it"),
        warning("entry-damaged", "hard_link", "ln $BIN/bridge /opt/copy").cured_by("sync"),
        warning("entry-overwritten", "by_an_installer", "cp -f source/macvlan $BIN/bridge")
            .cured_by("adopt bridge"),
        harmless("overwritten_with_the_same_build", "cp -f source/bridge $BIN/bridge"),
        warning("link-dangling", "foreign", "ln -s gone $BIN/cilium-cni").says("gone"),
        error("link-dangling", "over_an_entry", "ln -sf /gone $BIN/bridge").cured_by("sync"),
        warning("link-absolute", "foreign", "ln -s /tmp/source/bridge $BIN/ptp")
            .cured_by("adopt ptp"),
    ]
}

fn foreign_files() -> Vec<Fault> {
    let ptp = |script| format!(r#"plugin $BIN/ptp; network '"type": "ptp"'; {script}"#);
    vec![
        error("plugin-broken", "not_executable", ptp("chmod -x $BIN/ptp")).says("not executable"),
        error("plugin-broken", "truncated", ptp("head -c 999 /bin/sh >$BIN/ptp")).says("truncated"),
        error("plugin-broken", "failing", ptp("echo 'exit 3' >>$BIN/ptp")).says("failed VERSION"),
        error("version-unspoken", "foreign", ptp("sed -i s/1.0.0/0.2.0/g $BIN/ptp"))
            .says("/opt/cni/bin/ptp"),
    ]
}

fn mounts() -> Vec<Fault> {
    vec![
        error("mount-noexec", "remounted", format!("{OWN_MOUNT}; mount -o remount,noexec $BIN")),
        warning("mount-read-only", "remounted", format!("{OWN_MOUNT}; mount -o remount,ro $BIN")),
        warning("disk-full", "blocks", format!("{OWN_MOUNT}; ! cat /dev/zero >$BIN/filler"))
            .says("prune"),
    ]
}
