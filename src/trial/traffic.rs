//! The hosts of a trial, and connections between them.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use cni_shim_kernel::netns::Netns;
use cni_shim_kernel::rtnl::Rtnl;
use cni_shim_kernel::sysctl;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, unshare};

const OWN_NETNS: &str = "/proc/self/ns/net";

/// However little patience is left, a condition is tried this often.
const MIN_TRIES: u32 = 3;

/// A network namespace that listens on a port. No two hosts have the same port, so a connection
/// that is accepted has reached the right one.
pub struct Host {
    pub netns: Netns,
    pub path: String,
    pub port: u16,
    listeners: Vec<TcpListener>,
}

impl Host {
    /// The throwaway node, which is the namespace that this process is in.
    pub fn node(port: u16) -> Result<Self> {
        Rtnl::open()?.set_up("lo", true)?;
        Self::at(OWN_NETNS.into(), port)
    }

    /// A new namespace, mounted where a runtime would.
    pub fn create(name: &str, port: u16) -> Result<Self> {
        let path = format!("/run/netns/{name}");
        fs::create_dir_all("/run/netns")?;
        File::create(&path)?;
        // `enter` returns to the node's namespace, whichever this process has moved to.
        Netns::open(OWN_NETNS)?.enter(|| -> Result<()> {
            unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
            mount(Some(OWN_NETNS), Path::new(&path), None::<&str>, MsFlags::MS_BIND, None::<&str>)
                .context("cannot mount a network namespace")
        })?;
        Self::at(path, port)
    }

    fn at(path: String, port: u16) -> Result<Self> {
        let mut host = Self { netns: Netns::open(&path)?, path, port, listeners: Vec::new() };
        // Looking for duplicate IPv6 addresses takes seconds, and there can be none.
        host.netns.enter(|| -> Result<()> {
            sysctl::try_set("ipv6/conf/default/accept_dad", "0");
            Ok(())
        })?;
        host.listen(port)?;
        Ok(host)
    }

    /// Accepts connections to `port`, in both families if the kernel has both.
    pub fn listen(&mut self, port: u16) -> Result<()> {
        let anywhere: [SocketAddr; 2] =
            [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
        let listener =
            self.netns.enter(|| TcpListener::bind(&anywhere[..]).context("cannot listen"));
        self.listeners.push(listener?);
        Ok(())
    }

    pub fn connect(&self, ip: IpAddr, port: u16, patience: &mut Patience) -> Result<()> {
        let to = SocketAddr::new(ip, port);
        self.netns.enter(|| {
            patience
                .retry(|limit| Ok(TcpStream::connect_timeout(&to, limit).map(drop)?))
                .with_context(|| format!("no connection to {to}"))
        })
    }
}

/// How long to wait for a condition. One wait in vain uses it up, so that many failures cost no
/// more time than one.
pub struct Patience(pub Duration);

impl Patience {
    /// Repeats `attempt` until it succeeds. It is told how long it may take.
    pub fn retry(&mut self, mut attempt: impl FnMut(Duration) -> Result<()>) -> Result<()> {
        let (start, mut tries) = (Instant::now(), 0);
        loop {
            tries += 1;
            let outcome = attempt(Duration::from_millis(40) * tries);
            if outcome.is_ok() || tries >= MIN_TRIES && start.elapsed() >= self.0 {
                return outcome.inspect_err(|_| self.0 = Duration::ZERO);
            }
            thread::sleep(Duration::from_millis(2) * tries);
        }
    }
}
