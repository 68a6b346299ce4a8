//! Makes time pass for a pod, by rewriting its records as `docs/format.md` describes them.

use std::fs;
use std::path::Path;

pub const WIDTH: usize = 512;
/// The fields with the times of the first ADD and the first DEL.
const TIMES: [usize; 2] = [2, 3];

/// Moves all that the file of records at `path` tells of `seconds` into the past.
pub fn age(path: &Path, seconds: i64) {
    let aged = |record: &str| {
        let mut fields: Vec<_> = record.split_whitespace().skip(1).map(String::from).collect();
        for index in TIMES {
            if let Ok(time) = fields[index].parse::<i64>() {
                fields[index] = (time - seconds).to_string();
            }
        }
        line(WIDTH, &fields.join(" "))
    };
    let records: String = fs::read_to_string(path).unwrap().lines().map(aged).collect();
    fs::write(path, records).unwrap();
}

/// A line of `width` bytes that starts with the checksum of `fields`.
pub fn line(width: usize, fields: &str) -> String {
    let body = format!(" {fields}");
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    let checksum = body.bytes().fold(0xcbf2_9ce4_8422_2325, step);
    format!("{:1$}\n", format!("{checksum:016x}{body}"), width - 1)
}
