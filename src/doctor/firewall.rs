//! Does the node's firewall reject the pods' connections?

use std::fs::File;
use std::io::{BufRead, BufReader};

use cni_shim_kernel::firewall::{self, Connection, Destination};
use cni_shim_kernel::nftables::Ruleset;
use cni_shim_kernel::rtnl::Link;
use ipnetwork::IpNetwork;

use super::network::Host;
use super::routed::Routed;
use super::{Finding, Id};

/// The port of Kubernetes' API server under k3s, RKE2, k0s and kubeadm.
const API_PORT: u16 = 6443;

/// Judges the connections of the subnet `pods`, which enter the node on `from`.
pub fn check(
    host: &Host,
    ruleset: &Ruleset,
    from: &Link,
    pods: IpNetwork,
    network: &Routed,
) -> Vec<Finding> {
    let rejecter = |to| firewall::rejecting_chain(ruleset, &Connection { source: pods, from, to });
    let finding = |cause: String, what_to_allow: String| {
        let remedy = format!(
            "allow {what_to_allow}, ahead of any rule that rejects; under firewalld, run \
             `firewall-cmd --permanent --zone=trusted --add-source={pods}` and reload it"
        );
        Finding::new(Id::FirewallRejects, network.place.clone(), cause, remedy)
    };
    let forwarding = || format!("forwarding from {pods} and to it");

    let mut findings = Vec::new();
    if let Some(uplink) = host.uplink_of(pods)
        && let Some(chain) = rejecter(Destination::Behind(uplink))
    {
        findings.push(match rejecter(Destination::Anywhere) {
            Some(chain) => {
                let cause = format!(
                    "{chain} rejects every TCP connection that a pod opens through this node"
                );
                finding(cause, forwarding()).error()
            }
            None => {
                let cause = format!(
                    "{chain} rejects the TCP connections that pods open through {}",
                    uplink.name
                );
                finding(cause, forwarding())
            }
        });
    }
    // The API server's Service has one family, which in a cluster with both is usually IPv4.
    if (pods.is_ipv4() || network.gateways.iter().all(IpNetwork::is_ipv6))
        && let Some(chain) = rejecter(Destination::Node(API_PORT))
        && is_listened_on(API_PORT)
    {
        let cause = format!(
            "{chain} rejects the pods' connections to this node's API server, on port {API_PORT}"
        );
        findings.push(finding(cause, format!("input from {pods}")));
    }
    findings
}

/// Whether a program listens on this TCP port of every address of the node.
fn is_listened_on(port: u16) -> bool {
    const LISTENING: &str = "0A";
    ["/proc/self/net/tcp6", "/proc/self/net/tcp"].into_iter().flat_map(File::open).any(|file| {
        let lines = BufReader::new(file).lines().map_while(Result::ok).skip(1);
        // Listeners come first, and a busy node has very many connections after them.
        let mut listeners =
            lines.take_while(|line| line.split_whitespace().nth(3) == Some(LISTENING));
        let wanted = format!(":{port:04X}");
        listeners.any(|line| {
            line.split_whitespace()
                .nth(1)
                .is_some_and(|local| local.trim_start_matches('0') == wanted)
        })
    })
}
