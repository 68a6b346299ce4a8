//! Which other builds a pod may get after it has failed on the active ones.

use super::{Layers, Manifest, Standing, State};
use crate::names::{Digest, PluginName};

impl State {
    /// The generation with the other build of `name` for a pod that has failed on the `active` one.
    /// `retained` is oldest first.
    ///
    /// That is a build which real pods rejected, if its source still offers it. Or else, while the
    /// active build is unproven, it is the one before.
    pub fn alternative<'a>(
        &self,
        active: &Layers,
        retained: &[&'a Manifest],
        name: &PluginName,
    ) -> Option<&'a Manifest> {
        let own = digest_of(active, name)?;
        let latest = |is_wanted: &dyn Fn(&Digest, &Standing) -> bool| {
            retained.iter().copied().rfind(|manifest| {
                let other = digest_of(&manifest.layers, name).filter(|other| *other != own);
                other.is_some_and(|other| is_wanted(other, self.standings.of(name, other)))
                    && self.may_serve(&manifest.layers, active)
            })
        };
        latest(&|digest, standing| standing.has_failed_pods() && self.is_offered(name, digest))
            .or_else(|| {
                (*self.standings.of(name, own) == Standing::Unproven).then_some(())?;
                latest(&|_, standing| *standing == Standing::Proven)
                    .or_else(|| latest(&|_, standing| !standing.is_rejected()))
            })
    }

    /// Whether the build is the latest that k3s, a package or an installer has brought.
    pub fn is_offered(&self, name: &PluginName, digest: &Digest) -> bool {
        let of_k3s = self.offered.k3s.iter().map(|release| &release.sha256);
        let mut offered = of_k3s.chain(self.offered.files.get(name).map(|file| &file.sha256));
        offered.any(|offered| offered.as_ref() == Some(digest))
    }

    /// A pod gets a whole generation. So that must have every build of the operator's, which may be
    /// a security fix, and none that was rolled back or failed a check.
    fn may_serve(&self, other: &Layers, active: &Layers) -> bool {
        active.names().all(|name| match (active.top(name), digest_of(other, name)) {
            (Some(wish), Some(digest)) if wish.row.build.digest != *digest => {
                let standing = self.standings.of(name, digest);
                !wish.origin.is_operator()
                    && (standing.has_failed_pods() || !standing.is_rejected())
            }
            _ => true,
        })
    }
}

fn digest_of<'a>(layers: &'a Layers, name: &PluginName) -> Option<&'a Digest> {
    layers.top(name).map(|wish| &wish.row.build.digest)
}
