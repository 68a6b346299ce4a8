//! How an entry learns that pods start, though it never sees a result.
//!
//! `cni-shim` writes this file once a pod has started, and removes it when one fails. While it
//! describes the node as it is now, no call is traced.

use crate::layout::{RUNTIMES, STARTED};
use crate::line;
use crate::site::Site;
use crate::sys::{self, Access, File};
use crate::text::{Fingerprint, Text, decimal, parse_decimal};

pub const WIDTH: usize = 384;

pub struct Started {
    pub generation: u64,
    /// The fingerprint of the [watched](crate::watch) paths.
    pub node: Fingerprint,
    /// The path of a started pod's file in libcni's cache, before and after its container ID.
    pub cache: [Text<WIDTH>; 2],
}

impl Started {
    #[inline(never)]
    pub fn read(site: &mut Site) -> Option<Self> {
        let mut content = [0; WIDTH];
        site.open(&[STARTED.as_bytes()], Access::Read).ok()?.read_at(&mut content, 0).ok()?;
        let [generation, node, before, after] = line::decode(0, &content)?;
        let cache = [Text::of(before)?, Text::of(after)?];
        Some(Self { generation: parse_decimal(generation)?, node: node.try_into().ok()?, cache })
    }

    pub fn encode(&self) -> Option<[u8; WIDTH]> {
        let [before, after] = self.cache.each_ref().map(Text::as_bytes);
        line::encode(0, &[decimal(self.generation).as_bytes(), &self.node, before, after])
    }

    /// Whether the container's ADD has succeeded. A runtime follows one that fails with a DEL too.
    pub fn is_cached(&self, container: &[u8]) -> bool {
        let [mut path, after] = self.cache;
        path.push(container).push(after).as_c_str().is_some_and(|path| sys::stat(path).is_ok())
    }
}

/// Whether the process `pid` is a container runtime. What cnitool or a test calls is no real pod.
#[cold]
#[inline(never)]
pub fn is_runtime(pid: u64) -> bool {
    let (mut path, mut name) = (Text::<40>::new(), [0; 16]);
    let path = path.push("/proc/").push(decimal(pid)).push("/comm").as_c_str().unwrap_or_default();
    let length = File::open(path, Access::Read).and_then(|file| file.read_at(&mut name, 0));
    let name = name.get(..length.unwrap_or(0)).unwrap_or_default().trim_ascii_end();
    RUNTIMES.iter().any(|runtime| runtime.as_bytes() == name)
}
