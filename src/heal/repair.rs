//! One thing to do, as a planner hands it to the run.

use anyhow::Result;

use super::report::Item;
use super::turn::Turn;
use crate::pods::Pod;

/// Makes the repair. It may return a remark for the report.
type Work<'a> = Box<dyn Fn(&Turn) -> Result<Option<String>> + Send + Sync + 'a>;

pub struct Repair<'a> {
    pub item: Item,
    /// The pod that it works on.
    pub pod: Option<&'a Pod>,
    /// `None` if the item is only to be reported.
    pub work: Option<Work<'a>>,
}

impl<'a> Repair<'a> {
    pub fn of_pod(
        item: Item,
        pod: &'a Pod,
        work: impl Fn(&Turn) -> Result<Option<String>> + Send + Sync + 'a,
    ) -> Self {
        Self { item: item.about(&pod.id), pod: Some(pod), work: Some(Box::new(work)) }
    }

    pub fn of_node(item: Item, work: impl Fn(&Turn) -> Result<()> + Send + Sync + 'a) -> Self {
        Self { item, pod: None, work: Some(Box::new(move |turn| work(turn).map(|()| None))) }
    }
}

impl From<Item> for Repair<'_> {
    fn from(item: Item) -> Self {
        Self { item, pod: None, work: None }
    }
}
