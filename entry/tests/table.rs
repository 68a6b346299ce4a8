//! Seeded property tests of the formats that an entry reads.

use std::collections::BTreeMap;

use cni_shim_entry::head::Head;
use cni_shim_entry::route::Fault;
use cni_shim_entry::table::{self, Row, WIDTH};
use cni_shim_entry::text::{decimal, parse_decimal};
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

const NAME: &str = "[a-z0-9][a-zA-Z0-9_.-]{0,12}|[a-z]{128}";

fn rows() -> impl Strategy<Value = BTreeMap<String, Row>> {
    let row = (any::<u128>(), 0..=512u64 << 20, any::<u64>(), any::<bool>()).prop_map(
        |(digest, size, versions, matches_daemon)| Row {
            digest: format!("{digest:064x}").as_bytes().try_into().unwrap(),
            size,
            versions: format!("{versions:016x}").as_bytes().try_into().unwrap(),
            matches_daemon,
        },
    );
    prop::collection::btree_map(NAME, row, 0..24)
}

fn encode(generation: u64, rows: &BTreeMap<String, Row>) -> Vec<u8> {
    let rows: Vec<_> = rows.iter().map(|(name, row)| (name.as_str(), *row)).collect();
    table::encode(generation, &rows).unwrap()
}

fn lookup(generation: u64, bytes: &[u8], name: &str) -> Result<Option<Row>, Fault> {
    table::lookup(generation, name.as_bytes(), |line, offset| {
        let found = bytes.get(offset as usize..).and_then(|rest| rest.get(..line.len()));
        line.copy_from_slice(found.ok_or(Fault::Damaged)?);
        Ok(())
    })
}

/// Damage may hide a row behind an error, but may neither change it nor make it look absent.
fn assert_right_or_error(bytes: &[u8], rows: &BTreeMap<String, Row>) {
    for (name, row) in rows {
        let found = lookup(7, bytes, name);
        assert!(found == Ok(Some(*row)) || found == Err(Fault::Damaged), "{name}: {found:?}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 128,
        rng_seed: RngSeed::Fixed(0x7ab1e),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_table_gives_back_its_rows_and_no_others(rows in rows(), generation in any::<u64>(), other in NAME) {
        let bytes = encode(generation, &rows);
        for name in rows.keys().chain([&other]) {
            prop_assert_eq!(lookup(generation, &bytes, name), Ok(rows.get(name).copied()));
        }
    }

    #[test]
    fn changed_bytes_never_give_a_wrong_build(
        rows in rows(),
        damage in prop::collection::vec((any::<Index>(), any::<u8>()), 1..12),
    ) {
        let mut bytes = encode(7, &rows);
        for (at, byte) in damage {
            *at.get_mut(&mut bytes) = byte;
        }
        assert_right_or_error(&bytes, &rows);
    }

    #[test]
    fn a_change_to_the_text_of_a_row_is_an_error(rows in rows(), row: Index, column: Index, bit in 0..8u8) {
        prop_assume!(!rows.is_empty());
        let mut bytes = encode(7, &rows);
        let number = row.index(rows.len());
        let line = &mut bytes[(number + 1) * WIDTH..][..WIDTH];
        line[column.index(line.trim_ascii_end().len())] ^= 1 << bit;
        prop_assert_eq!(lookup(7, &bytes, rows.keys().nth(number).unwrap()), Err(Fault::Damaged));
    }

    #[test]
    fn a_cut_table_never_gives_a_wrong_build(rows in rows(), length: Index) {
        let bytes = encode(7, &rows);
        assert_right_or_error(&bytes[..length.index(bytes.len())], &rows);
    }

    #[test]
    fn misplaced_lines_never_give_a_wrong_build(rows in rows(), others in rows(), from: Index, to: Index) {
        let bytes = encode(7, &rows);
        for donor in [bytes.clone(), encode(8, &others)] {
            let mut bytes = bytes.clone();
            let at = to.index(bytes.len() / WIDTH) * WIDTH;
            let line = &donor[from.index(donor.len() / WIDTH) * WIDTH..][..WIDTH];
            bytes[at..at + WIDTH].copy_from_slice(line);
            assert_right_or_error(&bytes, &rows);
        }
    }

    #[test]
    fn a_head_is_read_back_whole_or_not_at_all(
        generation: u64, trace_from: u64, trace_until: u64, follows: bool, at: Index, byte: u8,
    ) {
        let head = Head { generation, followed: follows.then_some([b'a'; 16]), trace_from, trace_until };
        let mut line = head.encode().unwrap();
        prop_assert_eq!(Head::decode(&line), Ok(head));
        *at.get_mut(&mut line) = byte;
        prop_assert!([Ok(head), Err(Fault::Damaged)].contains(&Head::decode(&line)));
    }

    #[test]
    fn numbers_are_written_as_rust_writes_them(bits: u64, shift in 0..64u8) {
        let number = bits >> shift;
        prop_assert_eq!(decimal(number).as_bytes().to_vec(), number.to_string().into_bytes());
        prop_assert_eq!(parse_decimal(decimal(number).as_bytes()), Some(number));
    }
}
