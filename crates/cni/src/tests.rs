use std::net::IpAddr;

use ipnetwork::IpNetwork;
use proptest::collection::{btree_map, vec};
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::call::only_arg;
use super::*;
use crate::properties::{damaged, recased, seeded};

fn cidr() -> impl Strategy<Value = IpNetwork> {
    (any::<IpAddr>(), 0..=32_u8).prop_map(|(ip, prefix)| IpNetwork::new(ip, prefix).unwrap())
}

fn outcome() -> impl Strategy<Value = Outcome> {
    let gateway = || option::of(any::<IpAddr>());
    let interface = (".*", ".*").prop_map(|(name, sandbox)| Interface::new(&name, "", &sandbox));
    let ip = (option::of(-1..4_i64), cidr(), gateway())
        .prop_map(|(interface, address, gateway)| IpConfig { interface, address, gateway });
    let route = (cidr(), gateway(), any::<u32>(), any::<Option<u8>>())
        .prop_map(|(dst, gw, mtu, scope)| Route { mtu, scope, ..Route::new(dst, gw) });
    let dns = vec(".*", 0..2).prop_map(|search| Dns { search, ..Dns::default() });
    (vec(interface, 0..3), vec(ip, 1..4), vec(route, 0..3), dns)
        .prop_map(|(interfaces, ips, routes, dns)| Outcome { interfaces, ips, routes, dns })
}

fn version() -> impl Strategy<Value = Version> {
    select(Version::V0_1_0.and_later()).prop_map(|name| Version::parse(Some(name)).unwrap())
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_result_survives_each_version_as_far_as_that_can_hold_it(
        outcome in outcome(), version in version(), bits in any::<u64>(),
    ) {
        let encoded = outcome.encode(version).unwrap();
        let decoded = Outcome::decode(&recased(&encoded, bits), version).unwrap();
        prop_assert_eq!(decoded.encode(version).unwrap(), encoded);
        prop_assert!(version < Version::V0_3_0 || decoded == outcome);
    }

    #[test]
    fn a_damaged_result_is_refused_or_can_be_passed_on(
        document in outcome().prop_flat_map(|outcome| damaged(outcome.encode(Version::LATEST).unwrap())),
    ) {
        if let Ok(outcome) = Outcome::decode(&document, Version::LATEST) {
            let passed_on = outcome.encode(Version::LATEST).unwrap();
            prop_assert_eq!(Outcome::decode(&passed_on, Version::LATEST).unwrap(), outcome);
        }
    }

    #[test]
    fn unknown_args_are_refused_unless_ignored(
        pairs in btree_map("IP|K8S_[A-C]", "[^;=]+", 1..4), ignore in any::<bool>(),
    ) {
        let args: String = pairs.iter().map(|(key, value)| format!("{key}={value};")).collect();
        let args = format!("{args}IgnoreUnknown={ignore}");
        let accepted = ignore || pairs.keys().all(|key| key == "IP");
        let expected = accepted.then(|| pairs.get("IP").map(String::as_str));
        prop_assert_eq!(only_arg(&args, "IP").ok(), expected);
    }

    #[test]
    fn an_accepted_network_name_is_one_path_component(name in r"[a./\x00-]{0,4}|.*") {
        if let Ok(call) = Call::new(serde_json::json!({"name": name}), Version::V0_1_0) {
            let path = std::path::Path::new(&call.network);
            prop_assert!(path.file_name() == Some(path.as_os_str()) && !name.contains('\0'));
        }
    }
}
