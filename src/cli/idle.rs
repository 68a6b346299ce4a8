//! `cni-shim idle`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Exit, output};
use crate::idle::{self, Settings};

#[derive(clap::Args)]
pub struct Args {
    /// Run heal now, and then this often, such as 5m
    #[arg(long, value_name = "DURATION", value_parser = super::trace::parse_span)]
    heal_every: Option<Duration>,

    /// Serve /metrics for Prometheus at IP:PORT, or at :PORT on every address
    #[arg(long, value_name = "ADDRESS", value_parser = parse_address)]
    metrics: Option<SocketAddr>,
}

/// The options that say which node and directories are meant, as they were given.
pub struct Places {
    pub root: Option<PathBuf>,
    pub dir: Option<PathBuf>,
    pub conf_dir: Option<PathBuf>,
}

pub fn run(args: Args, places: Places, own_path: PathBuf) -> Result<Exit> {
    let root = places.root.clone().unwrap_or_else(|| "/".into());
    let given = [("--root", places.root), ("--dir", places.dir), ("--conf-dir", places.conf_dir)];
    let options = given.into_iter().filter_map(|(name, path)| Some([name.into(), path?.into()]));
    let settings = Settings {
        program: own_path,
        options: options.flatten().collect(),
        root,
        heal_every: args.heal_every,
        metrics: args.metrics,
    };
    idle::run(settings, output::say).map(|()| Exit::Done)
}

fn parse_address(text: &str) -> Result<SocketAddr> {
    let parse = || {
        let (host, port) = text.rsplit_once(':')?;
        let ip: IpAddr = match host.trim_matches(['[', ']']) {
            // IPv6's wildcard takes IPv4's connections too, but some nodes have IPv6 turned off.
            "" if UdpSocket::bind((Ipv6Addr::UNSPECIFIED, 0)).is_ok() => {
                Ipv6Addr::UNSPECIFIED.into()
            }
            "" => Ipv4Addr::UNSPECIFIED.into(),
            "localhost" => Ipv4Addr::LOCALHOST.into(),
            ip => ip.parse().ok()?,
        };
        Some(SocketAddr::new(ip, port.parse().ok()?))
    };
    parse()
        .context("give an IP address and a port, as in 127.0.0.1:9743, or :9743 for every address")
}
