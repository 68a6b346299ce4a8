//! What one look at the node found.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Result;
use cni_shim_kernel::rtnl::Link;

use super::pod::{Pod, State};
use super::rules::SharedRules;
use crate::answer::{Answer, Gap};

pub struct Pods {
    /// By container ID.
    pub all: Vec<Pod>,
    /// The leases and the firewall plugin's rules that lead to no container, each judged as a pod
    /// that has nothing else.
    pub nameless: Vec<Pod>,
    /// The files of the caches that are not JSON, and that no known pod is named in.
    pub unclaimed_files: Vec<PathBuf>,
    /// How many cache files of ended pods were not read, since they are too many for one look.
    pub backlog: usize,
    /// The bandwidth plugin's links that no pod's traffic goes through.
    pub idle_links: Answer<Vec<Link>>,
    /// Where this is unknown, so are the rules of each pod.
    pub rules: Answer<SharedRules>,
    /// Known if every namespace of the node was seen. Otherwise no pod is called dead.
    pub sight: Answer<()>,
    /// Known if every running call was seen.
    pub calls: Answer<()>,
    /// What else could not be read.
    pub unread: Vec<Gap>,
    /// Why the records could not be read, as by a user other than root.
    pub unread_records: Option<anyhow::Error>,
}

impl Default for Pods {
    /// The pods of a machine that is no node.
    fn default() -> Self {
        Self {
            all: Vec::new(),
            nameless: Vec::new(),
            unclaimed_files: Vec::new(),
            backlog: 0,
            idle_links: Answer::Known(Vec::new()),
            rules: Answer::Known(SharedRules::default()),
            sight: Answer::Known(()),
            calls: Answer::Known(()),
            unread: Vec::new(),
            unread_records: None,
        }
    }
}

impl Pods {
    pub fn get(&self, container: &str) -> Option<&Pod> {
        let found = self.all.binary_search_by(|pod| pod.id.container.as_str().cmp(container));
        self.all.get(found.ok()?)
    }

    /// The pods that are live, or may be.
    pub fn not_dead(&self) -> impl Iterator<Item = &Pod> {
        self.all.iter().filter(|pod| pod.state != State::Dead)
    }

    /// The sandboxes of the one pod that `word` names.
    pub fn named(&self, word: &str) -> Result<Vec<&Pod>> {
        crate::text::of_pod(&self.all, word, |pod| (&pod.id.container, pod.id.name.as_deref()))
    }

    /// All that this look could not tell.
    pub fn gaps(&self) -> Vec<Gap> {
        let answers = [
            self.sight.gap("which pods are alive"),
            self.rules.gap("the rules of pods"),
            self.calls.gap("the plugin calls that are running"),
            self.idle_links.gap("the bandwidth plugin's links"),
        ];
        let untrusted = self.all.iter().flat_map(|pod| &pod.cached).filter(|it| !it.is_trusted);
        let dirs = BTreeSet::from_iter(untrusted.filter_map(|cached| cached.path.parent()));
        let untrusted = dirs.into_iter().map(|dir| {
            let dir = dir.display();
            let why = format!(
                "users other than root can write it or its files, which say what runs as root; if \
                 you trust them, run `chown -R root {dir} && chmod -R go-w {dir}`"
            );
            Gap::new(format!("the pods in {dir}"), why)
        });
        answers.into_iter().flatten().chain(untrusted).chain(self.unread.clone()).collect()
    }
}
