//! Observes the runtime and its network configurations.

use std::io::ErrorKind;
use std::path::Path;

use crate::change::request::{Options, Request};
use crate::change::snapshot::Snapshot;
use crate::netconf;
use crate::node::{self, libcni};
use crate::pods;
use crate::trial::Subjects;

pub fn read(options: &Options, request: &Request, snapshot: &mut Snapshot) {
    let Snapshot { dir: stable, store, configurations, warnings, .. } = snapshot;
    let runtimes = node::runtimes(Some(stable));
    let runtime = runtimes.iter().find(|runtime| runtime.uses(stable));
    if let Some(likeliest) = runtime.or(runtimes.first()).filter(|_| request.upgrades_self()) {
        warnings.extend(likeliest.doubts(stable));
        warnings.extend(likeliest.assumption.clone().filter(|_| !store.state.is_managed()));
    }

    configurations.given_dir = options.conf_dir.clone();
    configurations.dir = store.state.conf_dir(options.conf_dir.as_ref(), runtime);
    let Some(dir) = &configurations.dir else { return };
    let unchecked = |path: &Path, why: String| format!("{} is not checked: {why}", path.display());
    let files = netconf::read_dir(dir, stable, runtime).unwrap_or_else(|error| {
        // A new node has no such directory until its network provider starts.
        let is_news = error.kind() != ErrorKind::NotFound;
        warnings.extend(is_news.then(|| unchecked(dir, error.to_string())));
        Vec::new()
    });
    let cached = libcni::delegates();
    configurations.networks = Subjects::of_node(stable, Some(dir), runtime, &files, &cached).all;
    for file in files {
        match file.network.as_ref().err().or(file.broken_delegate.as_ref()) {
            None => configurations.files.push(file.path),
            Some(error) if file.needs.is_empty() => {
                warnings.push(unchecked(&file.path, format!("{error:#}")));
            }
            Some(error) => {
                warnings
                    .push(format!("{} is checked only in part: {error:#}", file.path.display()));
                configurations.files.push(file.path);
            }
        }
        configurations.needs.extend(file.needs);
    }
    let bin_dirs = runtime.map_or(vec![stable.clone()], |runtime| runtime.bin_dirs.clone());
    let delegated = pods::delegated_needs(cached, &configurations.needs, stable, &bin_dirs);
    configurations.needs.extend(delegated);
}
