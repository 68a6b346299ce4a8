//! What `heal` last did, for `status`.

use std::fs;

use serde::{Deserialize, Serialize};

use super::Store;
use crate::names::Time;

const FILE: &str = "last-heal";

#[derive(Debug, Deserialize, Serialize)]
pub struct LastHeal {
    pub time: Time,
    /// How many faults it left.
    pub faults: usize,
    /// Of the latest run that repaired anything.
    pub repairs: Option<Repairs>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Repairs {
    pub time: Time,
    pub count: usize,
    /// Such as "free the address 10.42.0.7".
    pub first: String,
}

impl LastHeal {
    pub fn read(store: &Store) -> Option<Self> {
        serde_json::from_slice(&fs::read(store.path(FILE)).ok()?).ok()
    }

    /// It is only for people to read, so it is not flushed, and may be lost.
    pub fn write(&self, store: &Store) {
        let _ = serde_json::to_vec(self).map(|json| fs::write(store.path(FILE), json));
    }
}
