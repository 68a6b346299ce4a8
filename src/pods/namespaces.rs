//! The network namespaces around the node, and what is in them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::net::IpAddr;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;

use cni_shim_kernel::netns::Netns;
use cni_shim_kernel::rtnl::{Link, Rtnl};
use ipnetwork::IpNetwork;

use super::mounts::{MountView, Mounts};
use crate::answer::Answer;
use crate::os;

/// A namespace other than the node's own.
#[derive(Default)]
pub struct Namespace {
    /// Its interfaces, if this process could enter it.
    pub links: Option<Vec<Link>>,
    /// Its addresses but for loopback and link-local ones, if they could be read.
    pub addresses: Option<Vec<IpAddr>>,
    /// The node's links that lead to it.
    pub host_links: Vec<String>,
    /// The subnets of the bridges that those links are ports of.
    pub subnets: Vec<IpNetwork>,
}

impl Namespace {
    pub fn has_address(&self, address: IpAddr) -> bool {
        self.addresses.as_ref().is_some_and(|all| all.contains(&address))
    }

    /// Whether it has an interface that leads out of it, as a veth or a macvlan does.
    pub fn is_connected(&self) -> bool {
        !self.host_links.is_empty() || self.links.iter().flatten().any(|it| it.peer_netns.is_some())
    }
}

/// What is at the path that a runtime gave for a namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Found {
    /// The namespace at this index of [`Namespaces::all`].
    Namespace(usize),
    /// This process may not look.
    Unknown,
    /// The file that is left when a namespace is unmounted, or the node's own namespace.
    OtherFile,
    Nothing,
}

pub struct Namespaces {
    pub all: Vec<Namespace>,
    pub host_links: Vec<Link>,
    pub host_addresses: Vec<IpAddr>,
    /// Unless this is known, a namespace that was not found may still exist.
    pub sight: Answer<()>,
    by_path: BTreeMap<String, Found>,
}

impl Namespaces {
    /// Reads the namespaces at `paths`, and every other that a mount, a process or a link leads to.
    ///
    /// A thread of its own enters them. Otherwise whatever ends the processes of a pod's namespace
    /// could find this one there, and a failure to leave would strand it.
    pub fn read<'a>(paths: impl Iterator<Item = &'a str>) -> Self {
        let paths = BTreeSet::from_iter(paths);
        let read = thread::scope(|scope| {
            thread::Builder::new().spawn_scoped(scope, || Self::read_here(paths)).ok()?.join().ok()
        });
        read.unwrap_or_else(|| Self::none(Answer::unknown("no thread could be started to look")))
    }

    fn none(sight: Answer<()>) -> Self {
        let (all, host_links, host_addresses, by_path) = Default::default();
        Self { all, host_links, host_addresses, sight, by_path }
    }

    fn read_here(paths: BTreeSet<&str>) -> Self {
        let Ok(mut reader) = Reader::start() else {
            return Self::none(Answer::unknown("the node's links cannot be listed"));
        };
        // After the links, so that the namespace of each link that was listed is mounted by now.
        let mounts = Mounts::read();
        for path in paths {
            let found = match reader.visit(path.as_ref()) {
                found @ Found::Namespace(_) => found,
                found => mounts
                    .find(path.as_ref())
                    .map_or(found, |it| reader.visit(&it).min(Found::Unknown)),
            };
            reader.found.by_path.insert(path.into(), found);
        }
        let of_processes = os::processes().map(|(_, dir)| dir.join("ns/net"));
        for path in mounts.all().chain(of_processes) {
            reader.visit(&path);
        }
        let has_hidden = reader.follow_links();

        let is_blind = match mounts.view {
            MountView::Node => false,
            MountView::ContainerInit => has_hidden,
            MountView::Nobody => true,
        };
        if is_blind {
            reader.found.sight = Answer::unknown(
                "this process cannot see the runtime's namespaces; run it on the node itself, or \
                 with --root from a pod with hostNetwork",
            );
        }
        reader.found
    }

    /// Whether an interface has the address, on the node or in a namespace.
    pub fn is_used(&self, address: IpAddr) -> bool {
        self.host_addresses.contains(&address) || self.all.iter().any(|it| it.has_address(address))
    }

    pub fn at(&self, path: &str) -> Found {
        self.by_path.get(path).copied().unwrap_or(Found::Unknown)
    }
}

struct Reader {
    host: Rtnl,
    /// The addresses of the node's links, each with the link's index.
    host_subnets: Vec<(u32, IpNetwork)>,
    by_inode: BTreeMap<(u64, u64), Found>,
    /// By the ID under which the node's links know a namespace.
    by_id: BTreeMap<i32, usize>,
    found: Namespaces,
}

impl Reader {
    fn start() -> anyhow::Result<Self> {
        let host = Rtnl::open()?;
        // Listing the links is what gives their peers' namespaces an ID.
        let host_links = host.links()?;
        let host_subnets =
            Vec::from_iter(host.all_addresses()?.iter().map(|it| (it.link, it.cidr)));
        let host_addresses = host_subnets.iter().map(|(_, subnet)| subnet.ip()).collect();
        let own = Path::new("/proc/self/ns/net").metadata()?;
        Ok(Self {
            host,
            host_subnets,
            by_inode: BTreeMap::from([((own.dev(), own.ino()), Found::OtherFile)]),
            by_id: BTreeMap::new(),
            found: Namespaces { host_links, host_addresses, ..Namespaces::none(Answer::Known(())) },
        })
    }

    fn visit(&mut self, path: &Path) -> Found {
        let inode = match path.metadata() {
            Ok(file) => (file.dev(), file.ino()),
            Err(error) if error.kind() == ErrorKind::NotFound => return Found::Nothing,
            Err(_) => return Found::Unknown,
        };
        if let Some(known) = self.by_inode.get(&inode) {
            return *known;
        }
        let netns = match Netns::open_if_alive(&path.to_string_lossy()) {
            Ok(Some(netns)) => netns,
            Ok(None) => return Found::OtherFile,
            Err(_) => return Found::Unknown,
        };
        let mut namespace = Namespace::default();
        if let Ok(inside) = netns.enter(Rtnl::open) {
            namespace.links = inside.links().ok();
            let addresses = inside.all_addresses().ok();
            namespace.addresses = addresses.map(|all| of_pods(all.iter().map(|it| it.cidr)));
        }
        let index = self.found.all.len();
        self.found.all.push(namespace);
        self.by_id.extend(self.host.id_of(&netns).ok().flatten().map(|id| (id, index)));
        self.by_inode.insert(inode, Found::Namespace(index));
        Found::Namespace(index)
    }

    /// Notes where each of the node's links leads. Returns whether one leads to a namespace that
    /// no path led to.
    fn follow_links(&mut self) -> bool {
        let Namespaces { all, host_links, .. } = &mut self.found;
        let visited = all.len();
        for link in host_links.iter() {
            let Some(id) = link.peer_netns else { continue };
            let known = self.by_id.get(&id).copied();
            let mut addresses = known.and_then(|index| all[index].addresses.clone());
            if addresses.is_none() {
                match self.host.addresses_behind(id) {
                    // The kernel is taking the namespace down, and the link will go with it.
                    Ok(None) => continue,
                    Ok(Some(found)) => addresses = Some(of_pods(found.iter().map(|it| it.cidr))),
                    Err(_) => {}
                }
            }
            let index = known.unwrap_or_else(|| {
                all.push(Namespace::default());
                *self.by_id.entry(id).or_insert(all.len() - 1)
            });
            let of_bridge = self.host_subnets.iter().filter(|(it, _)| Some(*it) == link.master);
            all[index].subnets.extend(of_bridge.map(|(_, subnet)| *subnet));
            all[index].host_links.push(link.name.clone());
            all[index].addresses = addresses;
        }
        all.len() > visited
    }
}

/// Leaves out the addresses that an interface has with no help from IPAM.
fn of_pods(addresses: impl Iterator<Item = IpNetwork>) -> Vec<IpAddr> {
    let is_automatic = |address: &IpAddr| match address {
        IpAddr::V4(address) => address.is_loopback(),
        IpAddr::V6(address) => address.is_loopback() || address.is_unicast_link_local(),
    };
    addresses.map(|it| it.ip()).filter(|it| !is_automatic(it)).collect()
}
