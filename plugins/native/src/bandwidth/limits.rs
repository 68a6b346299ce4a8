//! bandwidth's configuration, and what it comes to in the kernel's units.

use serde::Deserialize;

use crate::kernel::rtnl::TokenBucket;
use crate::protocol::{Call, Error, Result};

/// The queue holds the burst and this much traffic.
const QUEUE_MICROSECONDS: f64 = 25_000.0;
const TICKS_PER_MICROSECOND: f64 = 1000.0 / 64.0;

/// Rates are in bits a second, and bursts in bits.
#[derive(Default, Deserialize, PartialEq)]
#[serde(rename_all = "camelCase")]
struct Keys {
    ingress_rate: Option<u64>,
    ingress_burst: Option<u64>,
    egress_rate: Option<u64>,
    egress_burst: Option<u64>,
}

/// Directions are the container's.
#[derive(Debug)]
pub struct Limits {
    pub ingress: Option<TokenBucket>,
    pub egress: Option<TokenBucket>,
}

impl Limits {
    pub fn new(call: &Call) -> Result<Self> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "camelCase")]
        struct Runtime {
            runtime_config: Capabilities,
        }
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct Capabilities {
            bandwidth: Keys,
        }
        let mut keys: Keys = call.decode()?;
        if keys == Keys::default() {
            keys = call.decode::<Runtime>()?.runtime_config.bandwidth;
        }
        Ok(Self {
            ingress: bucket("ingress", keys.ingress_rate, keys.ingress_burst)?,
            egress: bucket("egress", keys.egress_rate, keys.egress_burst)?,
        })
    }

    pub fn are_none(&self) -> bool {
        self.ingress.is_none() && self.egress.is_none()
    }
}

fn bucket(direction: &str, rate: Option<u64>, burst: Option<u64>) -> Result<Option<TokenBucket>> {
    let (rate, burst) = match (rate.unwrap_or(0), burst.unwrap_or(0)) {
        (0, 0) => return Ok(None),
        (..8, _) | (_, ..8) => {
            let msg = format!("{direction}Rate and {direction}Burst must both be 8 bits or more");
            return Err(Error::new(msg).details("set both, or neither"));
        }
        (rate, burst) => (rate / 8, burst / 8),
    };
    let Some(burst) = u32::try_from(burst).ok().filter(|burst| *burst != u32::MAX) else {
        return Err(Error::new(format!("{direction}Burst must be less than 4 GiB")));
    };
    // The bursts that runtimes send overflow all three of these. Upstream's CHECK wants the very
    // numbers that its own arithmetic gives, and a pod that fails it is killed.
    let microseconds = as_in_go(f64::from(burst) * 1e6 / rate as f64);
    let buffer = as_in_go(f64::from(microseconds) * TICKS_PER_MICROSECOND);
    let limit = as_in_go(rate as f64 * QUEUE_MICROSECONDS / 1e6).wrapping_add(burst);
    Ok(Some(TokenBucket { rate, buffer, limit }))
}

/// Go's conversion to `uint32`. What is too large is capped on 32-bit Arm, and elsewhere wraps.
fn as_in_go(value: f64) -> u32 {
    if cfg!(target_arch = "arm") { value as u32 } else { value as i64 as u32 }
}

/// Whether `found` is the bucket that was `wanted`. cni-shim 0.2 capped what overflows.
pub fn agree(wanted: TokenBucket, found: TokenBucket) -> bool {
    let same = |wanted, found| wanted == found || found == u32::MAX;
    wanted.rate == found.rate
        && same(wanted.buffer, found.buffer)
        && same(wanted.limit, found.limit)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::properties::{call, damaged, seeded};

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_bucket_never_exceeds_its_burst(
            rate in (any::<u64>(), 0..64_u32).prop_map(|(bits, shift)| u64::max(bits >> shift, 8)),
            burst in 8..8 * u64::from(u32::MAX),
        ) {
            let made = bucket("egress", Some(rate), Some(burst)).unwrap().unwrap();
            let bytes = u128::from(made.buffer) * 64 * u128::from(made.rate) / 1_000_000_000;
            prop_assert!(bytes <= (burst / 8).into());
        }

        #[test]
        fn a_damaged_configuration_is_refused_or_has_a_rate(config in damaged(json!({
            "runtimeConfig": {"bandwidth": {"IngressRate": 8000, "IngressBurst": u32::MAX}},
            "egressRate": null, "egressBurst": null,
        }))) {
            if let Ok(Limits { ingress, egress }) = Limits::new(&call(config)) {
                prop_assert!(ingress.iter().chain(&egress).all(|bucket| bucket.rate > 0));
            }
        }
    }
}
