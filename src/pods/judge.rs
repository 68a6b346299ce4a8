//! Decides whether a pod is live, dead or unsure, from what was read.
//!
//! Any one sign of life is enough for live. Dead takes proof against all of them, and no step
//! trusts the clock, a cache's silence or an address that is missing from its interface.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use super::files::{Lease, is_generated};
use super::namespaces::{Found, Namespace, Namespaces};
use super::pod::{Pod, State};
use crate::answer::Answer;
use crate::catalog::RuleKind;

pub struct Verdict {
    pub state: State,
    pub reason: String,
    /// The index of the namespace that is known to be the pod's, by its path or by its link.
    pub namespace: Option<usize>,
}

pub struct Judge<'a> {
    pods: &'a [Pod],
    namespaces: &'a Namespaces,
    grace: Duration,
    /// The networks that a configuration or a cache names.
    networks: &'a BTreeSet<&'a str>,
    /// The container that each lease names.
    lessees: BTreeSet<(IpAddr, &'a str)>,
    /// The namespaces that have each address.
    holders: BTreeMap<IpAddr, Vec<usize>>,
    /// For each pod, the namespace that is known to be its own.
    homes: Vec<Option<usize>>,
    /// Those same namespaces.
    claimed: BTreeSet<usize>,
    /// The namespaces that are connected to something, and that no known pod explains.
    strays: Vec<&'a Namespace>,
    /// The addresses of the pods that have a namespace, each with one such pod.
    users: BTreeMap<IpAddr, &'a Pod>,
}

impl<'a> Judge<'a> {
    pub fn new(
        pods: &'a [Pod],
        namespaces: &'a Namespaces,
        networks: &'a BTreeSet<&'a str>,
        grace: Duration,
    ) -> Self {
        let leases = |pod: &'a Pod| pod.leases.iter().map(|it| (it.address, &*pod.id.container));
        let mut judge = Self {
            pods,
            namespaces,
            grace,
            networks,
            lessees: pods.iter().flat_map(leases).collect(),
            holders: BTreeMap::new(),
            homes: Vec::new(),
            claimed: BTreeSet::new(),
            strays: Vec::new(),
            users: BTreeMap::new(),
        };
        for (index, namespace) in namespaces.all.iter().enumerate() {
            for address in namespace.addresses.iter().flatten() {
                judge.holders.entry(*address).or_default().push(index);
            }
        }
        judge.homes = judge.find_homes();
        judge.claimed = judge.homes.iter().flatten().copied().collect();
        for (pod, _) in pods.iter().zip(&judge.homes).filter(|(_, home)| home.is_some()) {
            judge.users.extend(pod.addresses().into_iter().map(|address| (address, pod)));
        }
        let named = pods.iter().filter(|pod| !pod.id.container.is_empty());
        let known = BTreeSet::from_iter(named.flat_map(Pod::addresses));
        let is_stray = |(index, namespace): &(usize, &Namespace)| {
            !judge.claimed.contains(index)
                && !namespace.addresses.iter().flatten().any(|address| known.contains(address))
                && (namespace.is_connected() || namespace.links.is_none())
        };
        judge.strays = namespaces.all.iter().enumerate().filter(is_stray).map(|it| it.1).collect();
        judge
    }

    pub fn verdict(&self, index: usize) -> Verdict {
        let (pod, namespace) = (&self.pods[index], self.homes[index]);
        let (state, reason) = if namespace.is_some() {
            (State::Live, "its namespace exists".into())
        } else if let Some(address) = self.address_in_unclaimed_namespace(pod) {
            (State::Live, format!("a namespace has its address {address}"))
        } else if self.found(pod) == Some(Found::OtherFile) && !pod.holds_anything() {
            (State::Live, "the file of its namespace exists".into())
        } else if let Some(doubt) = self.doubt(pod) {
            (State::Unsure, doubt)
        } else {
            let reason = match self.found(pod) {
                Some(Found::Namespace(_)) => "its namespace's path has passed to another pod",
                Some(_) => "its namespace is gone",
                None if pod.addresses().is_empty() => "no namespace can be its own",
                None => "no namespace has its address",
            };
            (State::Dead, reason.into())
        };
        Verdict { state, reason, namespace }
    }

    /// The strongest sign of life at any path that was given for the pod's namespace.
    fn found(&self, pod: &Pod) -> Option<Found> {
        pod.netns_paths().map(|path| self.namespaces.at(path)).min()
    }

    /// A path counts first. A link counts only if it leads to no other pod's namespace, because
    /// Calico gives every sandbox of one pod the same link name.
    fn find_homes(&self) -> Vec<Option<usize>> {
        let at_path = |pod| match self.found(pod) {
            Some(Found::Namespace(index)) => Some(index),
            _ => None,
        };
        let mut claimants = BTreeMap::<usize, Vec<&Pod>>::new();
        for (pod, index) in self.pods.iter().filter_map(|pod| Some((pod, at_path(pod)?))) {
            claimants.entry(index).or_default().push(pod);
        }
        let all = self.namespaces.all.iter().enumerate();
        let by_link: BTreeMap<&str, usize> = all
            .filter(|(index, _)| !claimants.contains_key(index))
            .flat_map(|(index, it)| it.host_links.iter().map(move |link| (link.as_str(), index)))
            .collect();
        let home = |pod| {
            let own = at_path(pod).filter(|index| {
                !self.is_of_earlier_boot(pod, *index)
                    && !claimants[index].iter().any(|rival| self.has_displaced(rival, pod, *index))
            });
            own.or_else(|| pod.host_links().find_map(|link| by_link.get(link).copied()))
        };
        self.pods.iter().map(home).collect()
    }

    /// Whether the interface that both pods claim in a namespace is provably `rival`'s.
    fn has_displaced(&self, rival: &Pod, pod: &Pod, index: usize) -> bool {
        rival.id != pod.id
            && !pod.addresses().is_empty()
            && !pod.interfaces().is_disjoint(&rival.interfaces())
            && self.is_inside(rival, index)
            && !self.is_inside(pod, index)
    }

    /// Whether the pod's path led to this namespace only by chance, as `/proc/PID` can after a
    /// reboot. The clock alone proves nothing, so the namespace must also lack all trace of it.
    fn is_of_earlier_boot(&self, pod: &Pod, index: usize) -> bool {
        let namespace = &self.namespaces.all[index];
        pod.macs().next().is_some()
            && namespace.links.is_some()
            && !self.is_inside(pod, index)
            && !pod.host_links().any(|link| namespace.host_links.iter().any(|it| it == link))
            && !pod.is_recent(Duration::MAX)
    }

    /// Whether the namespace has the pod's hardware address, or one of its own IP addresses.
    fn is_inside(&self, pod: &Pod, index: usize) -> bool {
        let namespace = &self.namespaces.all[index];
        let macs = || namespace.links.iter().flatten().map(|link| link.mac.to_string());
        pod.macs().any(|own| macs().any(|mac| mac.eq_ignore_ascii_case(own)))
            || self.own_addresses(pod).any(|address| namespace.has_address(address))
    }

    /// The pod's addresses, without those that have since been leased to another.
    fn own_addresses(&self, pod: &Pod) -> impl Iterator<Item = IpAddr> {
        pod.addresses().into_iter().filter(|address| {
            let leases = self.lessees.range((*address, "")..);
            // An empty lease names nobody.
            let mut lessees =
                leases.take_while(|it| it.0 == *address).filter(|it| !it.1.is_empty());
            self.lessees.contains(&(*address, &pod.id.container)) || lessees.next().is_none()
        })
    }

    fn address_in_unclaimed_namespace(&self, pod: &Pod) -> Option<IpAddr> {
        self.own_addresses(pod).find(|address| self.is_in_unclaimed_namespace(*address))
    }

    fn is_in_unclaimed_namespace(&self, address: IpAddr) -> bool {
        self.holders.get(&address).into_iter().flatten().any(|it| !self.claimed.contains(it))
    }

    /// Why a pod that shows no sign of life cannot be called dead.
    fn doubt(&self, pod: &Pod) -> Option<String> {
        let found = self.found(pod);
        if let Some(call) = pod.calls.first() {
            return Some(format!("its {} is running", call.command));
        }
        if let Answer::Unknown(doubt) = &self.namespaces.sight {
            return Some(doubt.to_string());
        }
        if found == Some(Found::Unknown) {
            return Some("this process may not open its namespace".into());
        }
        // Freeing such a lease would let a second pod get the address.
        for address in pod.leases.iter().map(|lease| lease.address) {
            if let Some(user) = self.users.get(&address) {
                return Some(format!("its lease is all that reserves {address} for {}", user.id));
            }
            if self.holders.contains_key(&address)
                || self.namespaces.host_addresses.contains(&address)
            {
                return Some(format!("an interface has {address}, which is leased to it"));
            }
        }
        // The firewall plugin's rules serve whoever has their address.
        let accepts = pod.rules.iter().filter(|rule| rule.kind == RuleKind::Firewall);
        if let Some(used) =
            accepts.filter_map(|it| it.address).find(|it| self.namespaces.is_used(*it))
        {
            return Some(format!("an interface has {used}"));
        }
        if found.is_none()
            && pod.addresses().is_empty()
            && pod.rules.is_empty()
            && pod.saved.is_empty()
        {
            return Some("neither its namespace nor its address is known".into());
        }
        // Its lease was lost, and the address given again: the namespace may still be its own.
        if let Some(address) =
            pod.addresses().into_iter().find(|it| self.is_in_unclaimed_namespace(*it))
        {
            return Some(format!("a namespace that no known pod has uses its address {address}"));
        }
        // host-local also serves daemons and virtual machines, and people reserve addresses by hand.
        let id = &pod.id.container;
        if !pod.leases.is_empty()
            && pod.cached.is_empty()
            && pod.rules.is_empty()
            && pod.saved.is_empty()
        {
            if !id.is_empty() && !is_generated(id) && pod.id.name.is_none() {
                return Some(
                    "its lease has no ID that a runtime makes, so it may be a reservation".into(),
                );
            }
            let is_sandbox_id = id.is_empty() || id.len() == 64;
            let is_configured = |it: &Lease| self.networks.contains(it.network().as_str());
            if found.is_none() && !is_sandbox_id && !pod.leases.iter().any(is_configured) {
                return Some(
                    "no configuration names its network, so it may not be a pod at all".into(),
                );
            }
        }
        if found.is_none() && pod.is_recent(self.grace) {
            return Some("its namespace is not known, and its ADD may not be over".into());
        }
        // gVisor takes the address off the interface, so such a pod looks like any stray.
        let addresses = pod.addresses();
        let could_be_its_own = |stray: &&Namespace| {
            stray.addresses.as_ref().is_none_or(Vec::is_empty)
                || stray
                    .subnets
                    .iter()
                    .any(|it| addresses.is_empty() || addresses.iter().any(|own| it.contains(*own)))
        };
        let is_identified = found.is_some() && pod.macs().next().is_some() || !pod.holds_anything();
        let stray =
            self.strays.iter().copied().find(could_be_its_own).filter(|_| !is_identified)?;
        Some(match stray.host_links.first() {
            Some(link) => format!("the namespace behind the link {link} may be its own"),
            None => "a namespace that no known pod has may be its own".into(),
        })
    }
}
