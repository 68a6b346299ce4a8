//! The first line of the state file: all of the store's changing state that an entry needs.

use crate::layout::{LINE_FORMAT, STATE};
use crate::line::{self, ABSENT};
use crate::route::Fault;
use crate::site::Site;
use crate::sys::Access;
use crate::text::{Fingerprint, Text, decimal, parse_decimal};

pub const WIDTH: usize = 128;
/// The most seconds for which calls are traced, if tracing has an end.
pub const TRACE_MAX: u64 = 24 * 60 * 60;
/// The end of tracing that is always on: the last second of the year 9999.
pub const NEVER: u64 = 253_402_300_799;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Head {
    /// The active generation.
    pub generation: u64,
    /// The fingerprint of what k3s's `current` link named at the last sync, if k3s is followed.
    pub followed: Option<Fingerprint>,
    /// Calls are traced between these Unix times. The first is 0 if it is unknown.
    pub trace_from: u64,
    pub trace_until: u64,
}

impl Head {
    pub fn read(site: &mut Site) -> Result<Self, Fault> {
        let mut line = [0; WIDTH];
        let file = site.open(&[STATE.as_bytes()], Access::Read).map_err(Fault::Unreadable)?;
        file.read_at(&mut line, 0).map_err(Fault::Unreadable)?;
        Self::decode(&line)
    }

    pub fn is_tracing(&self, now: u64) -> bool {
        let from = self.trace_from.max(self.trace_until.saturating_sub(TRACE_MAX));
        (from..self.trace_until).contains(&now) || self.trace_until == NEVER
    }

    pub fn decode(line: &[u8]) -> Result<Self, Fault> {
        let [format] = line::decode(0, line).ok_or(Fault::Damaged)?;
        if parse_decimal(format) != Some(LINE_FORMAT) {
            return Err(Fault::NewerFormat);
        }
        let fields = || {
            let [_, generation, followed, trace_until, trace_from] = line::decode(0, line)?;
            Some(Self {
                generation: parse_decimal(generation)?,
                followed: followed.try_into().ok(),
                trace_from: parse_decimal(trace_from).unwrap_or(0),
                trace_until: parse_decimal(trace_until)?,
            })
        };
        fields().ok_or(Fault::Damaged)
    }

    pub fn encode(&self) -> Option<[u8; WIDTH]> {
        let numbers =
            [LINE_FORMAT, self.generation, self.trace_until, self.trace_from].map(decimal);
        let [format, generation, trace_until, trace_from] = numbers.each_ref().map(Text::as_bytes);
        let followed = self.followed.as_ref().map_or(ABSENT, |followed| followed);
        line::encode(0, &[format, generation, followed, trace_until, trace_from])
    }
}
