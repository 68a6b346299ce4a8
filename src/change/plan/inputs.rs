//! All that a plan depends on.

use crate::change::request::Request;
use crate::change::rulings::Rulings;
use crate::change::snapshot::Snapshot;

#[derive(Clone, Copy)]
pub struct Inputs<'a> {
    pub snapshot: &'a Snapshot,
    pub request: &'a Request,
    pub rulings: &'a Rulings,
}
