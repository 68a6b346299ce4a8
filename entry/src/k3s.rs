//! What tells one release of k3s from the next.
//!
//! On a host, k3s moves the link `data/current`. Its container image, which k3d runs, has no such
//! link: a new image brings another `/bin/cni`, and `data/cni` stays as it is on a volume.

use crate::layout::{K3S_IMAGE_MULTICALL, K3S_MULTICALL};
use crate::site::Site;
use crate::sys;
use crate::text::{Fingerprint, Text, decimal, fingerprint};

/// How much of the target of k3s's link is compared.
const FOLLOWED_MAX: usize = 1024;

/// What the state keeps of the target of k3s's `current` link, or of an [`image_release`].
pub fn followed(target: &[u8]) -> Fingerprint {
    fingerprint(0, target.get(..FOLLOWED_MAX).unwrap_or(target))
}

/// In k3s's image, what tells one release from the next: the size and time of its `/bin/cni`.
/// Unlike the inode, both stay the same when a container is made again from the same image.
pub fn image_release(site: &mut Site) -> Option<Text<48>> {
    let link = site.at_top(&[K3S_MULTICALL.as_bytes()]).ok()?;
    let mut target = [0; K3S_IMAGE_MULTICALL.len() + 1];
    if sys::read_link(link, &mut target).ok()? != K3S_IMAGE_MULTICALL.as_bytes() {
        return None;
    }
    let (stat, mut release) = (sys::stat(link).ok()?, Text::new());
    release.push(decimal(stat.size)).push(" ").push(decimal(stat.modified));
    Some(release)
}
