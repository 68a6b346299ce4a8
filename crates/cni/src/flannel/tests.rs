use proptest::prelude::*;

use super::*;
use crate::properties::{call, damaged, seeded};

const LINES: [&str; 6] = [
    "FLANNEL_NETWORK=10.42.0.0/16,10.43.0.0/16",
    "FLANNEL_SUBNET=10.42.3.1/24",
    "FLANNEL_IPV6_NETWORK=fd00::/56",
    "FLANNEL_IPV6_SUBNET=fd00::1/64",
    "FLANNEL_MTU=1450",
    "FLANNEL_IPMASQ=true",
];

fn env() -> SubnetEnv {
    SubnetEnv::parse(&LINES.join("\n")).unwrap()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn the_order_of_lines_and_other_lines_do_not_matter(
        lines in Just(LINES).prop_shuffle(),
        other in "(FLANNEL_MTU_|#|FLANNEL_SUBNET)[^=\r\n]*",
    ) {
        prop_assert_eq!(SubnetEnv::parse(&lines.join(&format!("\r\n{other}\n"))), Ok(env()));
    }

    #[test]
    fn a_damaged_file_is_refused_or_has_a_subnet(at in 0..150_usize, cut in 0..40_usize, put in ".?") {
        let mut text = LINES.join("\n");
        text.replace_range(at..text.len().min(at + cut), &put);
        if let Ok(env) = SubnetEnv::parse(&text) {
            prop_assert!(!env.subnets.is_empty() && !env.networks.is_empty());
            prop_assert!(env.subnets.iter().all(|subnet| subnet.ip() == subnet.network()));
        }
    }

    #[test]
    fn a_damaged_configuration_is_refused_or_keeps_to_the_nodes_subnets(config in damaged(json!({
        "delegate": {"type": "bridge", "mtu": 1400},
        "ipam": {"ranges": [], "routes": [{"dst": "10.9.0.0/16"}]},
        "runtimeConfig": {"mac": "02:00:00:00:00:01"},
    }))) {
        let call = call(config);
        if let Ok(delegated) = call.decode::<Config>().and_then(|it| it.for_delegate("net", Some(&env()))) {
            let ranges = json!([[{"subnet": "10.42.3.0/24"}], [{"subnet": "fd00::/64"}]]);
            prop_assert_eq!(&delegated["ipam"]["ranges"], &ranges);
            prop_assert_eq!(&delegated["name"], "net");
        }
    }
}
