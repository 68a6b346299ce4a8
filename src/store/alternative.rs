//! Which other build a pod may get after it has failed on the active one.

use super::{Layers, Manifest, Standing, State};
use crate::names::{Digest, PluginName};

impl State {
    /// The generation with the other build of `name` for a pod that has failed on the `active` one.
    /// `retained` is oldest first.
    ///
    /// That is a build which real pods rejected, if its source still offers it. Or else, while the
    /// active build is unproven, it is the one before. The operator's build has none, since it may
    /// be a security fix.
    pub fn alternative<'a>(
        &self,
        active: &Layers,
        retained: &[&'a Manifest],
        name: &PluginName,
    ) -> Option<&'a Manifest> {
        let own = &active.top(name).filter(|wish| !wish.origin.is_operator())?.row.build.digest;
        let latest = |is_wanted: &dyn Fn(&Digest, &Standing) -> bool| {
            retained.iter().copied().rfind(|manifest| {
                let other = manifest.layers.top(name).map(|wish| &wish.row.build.digest);
                other.is_some_and(|it| it != own && is_wanted(it, self.standings.of(name, it)))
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
}
