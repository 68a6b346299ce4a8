//! The names for which a pod that has failed gets the build of another generation.

use crate::text::{TAG, Text, decimal, parse_decimal, tag};

/// Each name's tag and generation, as in `91c3:7,0be2:7,`. It has room for about 16.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Steering(pub Text<128>);

impl Steering {
    /// If there is no room for `name`, it keeps its usual build.
    pub fn add(&mut self, name: &[u8], generation: u64) {
        let mut longer = self.0;
        if longer.push(tag(name)).push(":").push(decimal(generation)).push(",").as_c_str().is_some()
        {
            self.0 = longer;
        }
    }

    pub fn of(&self, name: &[u8]) -> Option<u64> {
        self.pairs().find(|(known, _)| *known == tag(name)).map(|(_, generation)| generation)
    }

    pub fn generations(&self) -> impl Iterator<Item = u64> {
        self.pairs().map(|(_, generation)| generation)
    }

    pub fn is_empty(&self) -> bool {
        self.0.as_bytes().is_empty()
    }

    fn pairs(&self) -> impl Iterator<Item = (&[u8], u64)> {
        let pairs = self.0.as_bytes().split(|byte| *byte == b',');
        pairs.filter_map(|pair| Some((pair.get(..TAG)?, parse_decimal(pair.get(TAG + 1..)?)?)))
    }
}
