//! host-local's configuration.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;
use std::path::PathBuf;

use cni_shim_cni::host_local::{self, RangeKeys, RangeSet};
use cni_shim_cni::json::Fields;
use serde::Deserialize;

use crate::protocol::{Call, Context, Dns, Error, Result, Route, Version, parse_cidr};

pub fn directory(call: &Call) -> Result<PathBuf> {
    host_local::directory(&call.config, &call.network)
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Keys {
    ipam: IpamKeys,
    runtime_config: Requests,
    args: Args,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct IpamKeys {
    routes: Vec<Route>,
    resolv_conf: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Args {
    cni: Requests,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Requests {
    ip_ranges: Vec<Vec<RangeKeys>>,
    ips: Vec<String>,
}

/// What ADD is to do.
#[derive(Debug)]
pub struct Config {
    pub sets: Vec<RangeSet>,
    pub requested: BTreeSet<IpAddr>,
    pub routes: Vec<Route>,
    resolv_conf: Option<PathBuf>,
}

impl Config {
    /// `ip_arg` is the `IP` of `CNI_ARGS`.
    pub fn new(call: &Call, ip_arg: Option<&str>) -> Result<Self> {
        let Keys { ipam, runtime_config, args } = call.decode()?;
        let mut sets = runtime_config.ip_ranges;
        sets.extend(host_local::configured_ranges(call.config.field("ipam"))?);
        let sets = RangeSet::all(&sets)?;
        if sets.is_empty() {
            return Err(Error::new("there is no range to allocate from").details("set ipam.ranges"));
        }
        let ipv4_sets = sets.iter().filter(|set| set.is_ipv4()).count();
        if call.version < Version::V0_3_0 && ipv4_sets.max(sets.len() - ipv4_sets) > 1 {
            return Err(Error::new("two addresses of one family need cniVersion 0.3.0 or later"));
        }

        let listed = args.cni.ips.iter().chain(&runtime_config.ips).map(String::as_str);
        let requested = listed.chain(ip_arg).map(requested_ip).collect::<Result<_>>()?;
        Ok(Self { sets, requested, routes: ipam.routes, resolv_conf: ipam.resolv_conf })
    }

    pub fn dns(&self) -> Result<Dns> {
        let Some(path) = &self.resolv_conf else { return Ok(Dns::default()) };
        let bytes = fs::read(path).cannot(format_args!("read the resolvConf {path:?}"))?;
        Ok(parse_resolv_conf(&String::from_utf8_lossy(&bytes)))
    }
}

/// A request may have a prefix length, but the range's is the one that counts.
fn requested_ip(text: &str) -> Result<IpAddr> {
    let ip = text.parse::<IpAddr>().ok().or_else(|| Some(parse_cidr(text)?.ip()));
    let invalid = || Error::new(format!("the requested address {text:?} is invalid"));
    Ok(ip.ok_or_else(invalid)?.to_canonical())
}

fn parse_resolv_conf(text: &str) -> Dns {
    let mut dns = Dns::default();
    for line in text.lines() {
        let mut words = line.split_whitespace().map(String::from);
        match words.next().as_deref() {
            Some("nameserver") => dns.nameservers.extend(words.next()),
            Some("domain") => dns.domain = words.next().unwrap_or(dns.domain),
            Some("search") => dns.search.extend(words),
            Some("options") => dns.options.extend(words),
            _ => {}
        }
    }
    dns
}
