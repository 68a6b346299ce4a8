//! One configuration, run through both sets of plugins.

use std::collections::{BTreeMap, BTreeSet};

use cni_shim_lab::{Attachment, Caller, Netns, Output, leftovers, sh};
use serde_json::Value;

use super::snapshot::Facts;
use crate::support::{go, list, native, on_fresh_host};

/// The intended differences in state, which the parent module lists.
const INTENDED: [&str; 7] = [
    "/ifalias",
    "/num_tx_queues",
    "/num_rx_queues",
    "/host/sysctl/ipv6/conf/cni0/accept_dad",
    "/nodad",
    "/tentative",
    "/options/actions/1/",
];

pub struct Case {
    name: String,
    list: Value,
    /// The error code of the last pod's ADD, if it is to fail.
    refusal: Option<u64>,
    pods: usize,
    attachment: Attachment,
    before: String,
    damage: String,
    go_can_check: bool,
    compare_results: bool,
}

/// ADD succeeds. Each set then checks and deletes what the other added.
pub fn good(name: impl Into<String>, plugins: impl IntoIterator<Item = Value>) -> Case {
    Case {
        name: name.into(),
        list: list(plugins),
        refusal: None,
        pods: 1,
        attachment: Attachment::new("", ""),
        before: String::new(),
        damage: String::new(),
        go_can_check: true,
        compare_results: true,
    }
}

/// ADD fails with the code that the Go plugins have for their own errors.
pub fn bad(name: impl Into<String>, plugins: impl IntoIterator<Item = Value>) -> Case {
    good(name, plugins).code(999)
}

impl Case {
    pub fn code(self, code: u64) -> Self {
        Self { refusal: Some(code), ..self }
    }

    pub fn version(mut self, version: impl Into<Value>) -> Self {
        self.list["cniVersion"] = version.into();
        self
    }

    pub fn network(mut self, name: &str) -> Self {
        self.list["name"] = name.into();
        self
    }

    pub fn pods(self, pods: usize) -> Self {
        Self { pods, ..self }
    }

    pub fn args(mut self, args: &str) -> Self {
        self.attachment.args = args.into();
        self
    }

    pub fn ifname(mut self, ifname: &str) -> Self {
        self.attachment.ifname = ifname.into();
        self
    }

    /// A script that prepares the host.
    pub fn before(self, script: impl Into<String>) -> Self {
        Self { before: script.into(), ..self }
    }

    /// A script after which CHECK must fail. `$port` is the host's end of the veth pair.
    pub fn damage(self, script: &str) -> Self {
        Self { damage: script.into(), ..self }
    }

    /// Go's CHECK fails on this configuration even after Go's own ADD.
    pub fn unchecked_by_go(self) -> Self {
        Self { go_can_check: false, ..self }
    }

    pub fn but_for_the_result(self) -> Self {
        Self { compare_results: false, ..self }
    }

    /// One line for each way in which the two sets disagree, or depart from what is expected.
    pub fn faults(&self) -> Vec<String> {
        let mut faults = Vec::new();
        let theirs = on_fresh_host(self.pods, |pods| self.run(false, pods, &mut faults));
        let ours = on_fresh_host(self.pods, |pods| self.run(true, pods, &mut faults));
        for key in BTreeSet::from_iter(theirs.keys().chain(ours.keys())) {
            let (theirs, ours) = (theirs.get(key), ours.get(key));
            if theirs != ours && !INTENDED.iter().any(|part| key.contains(part)) {
                faults.push(format!("{key}: {theirs:?} after Go's ADD, {ours:?} after native"));
            }
        }
        faults.iter().map(|fault| format!("{}: {fault}", self.name)).collect()
    }

    fn run(
        &self,
        natively: bool,
        pods: &[Netns],
        faults: &mut Vec<String>,
    ) -> BTreeMap<String, String> {
        let (adder, other) = if natively { (native(), go()) } else { (go(), native()) };
        let mut facts = Facts::default();
        let mut added = Vec::new();
        sh(&self.before);
        for (number, pod) in (1..).zip(pods) {
            let attachment = self.attachment_of(pod);
            let refusal = self.refusal.filter(|_| number == pods.len());
            let before = (natively && refusal.is_some()).then(leftovers);
            match adder.add(&self.list, &attachment) {
                Ok(result) if refusal.is_none() => {
                    if self.compare_results {
                        facts.note(&format!("result{number}"), &result);
                    }
                    added.push((attachment, result));
                }
                Err(output) if refusal.is_some() && output.json()["code"].as_u64() == refusal => {
                    let is_alone = self.list["plugins"].as_array().unwrap().len() == 1;
                    if is_alone && before.is_some_and(|before| before != leftovers()) {
                        faults.push(format!("the failed ADD left {:?}", leftovers()));
                    }
                    return BTreeMap::new();
                }
                unexpected => {
                    faults.push(format!("ADD, native {natively}: {unexpected:?}"));
                    return BTreeMap::new();
                }
            }
        }
        facts.observe("added", pods);
        faults.extend(self.check(&added[0]));
        for (attachment, result) in &added {
            // Runtimes repeat DEL, the second time with no namespace.
            for attachment in [attachment, &Attachment { netns: "".into(), ..attachment.clone() }] {
                faults.extend(other.del(&self.list, attachment, Some(result)).err().map(describe));
            }
        }
        facts.observe("deleted", pods);
        facts.finish()
    }

    fn check(&self, (attachment, result): &(Attachment, Value)) -> Vec<String> {
        let mut expected = (self.list["cniVersion"].as_str() < Some("0.4.0")).then_some(1);
        if !self.damage.is_empty() {
            sh(format!("port={}; {}", result["interfaces"][1]["name"], self.damage));
            expected = Some(999);
        }
        let fault = |caller: Caller| {
            let failure = caller.check(&self.list, attachment, result).err();
            let code = failure.as_ref().map(|output| output.json()["code"].as_u64().unwrap_or(0));
            (code != expected).then(|| format!("CHECK by {:?}: {failure:?}", caller.path))
        };
        self.go_can_check.then(go).into_iter().chain([native()]).filter_map(fault).collect()
    }

    fn attachment_of(&self, pod: &Netns) -> Attachment {
        let Attachment { container_id, netns, .. } = pod.attachment();
        Attachment { container_id, netns, ..self.attachment.clone() }
    }
}

fn describe(output: Output) -> String {
    format!("{output:?}")
}
