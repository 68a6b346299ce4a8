//! The one encoding of everything that an entry reads: lines of a fixed width, so that any of them
//! is a single `pread` away, and of plain text, so that `cat` shows them.
//!
//! A line is a checksum and its fields, separated by spaces and padded to the final newline.

use crate::text::{Text, fingerprint};

/// Stands for a field that has no value.
pub const ABSENT: &[u8] = b"-";

const CHECKSUM: usize = 16;

/// Whether `field` can stand in a line: it is not empty, and all visible ASCII.
pub fn is_field(field: &[u8]) -> bool {
    !field.is_empty() && field.iter().all(u8::is_ascii_graphic)
}

/// Makes a line, if the fields are valid and fit. `seed` ties the checksum to the line's place.
pub fn encode<const WIDTH: usize>(seed: u64, fields: &[&[u8]]) -> Option<[u8; WIDTH]> {
    let mut body = Text::<WIDTH>::new();
    for field in fields {
        body.push(" ").push(is_field(field).then_some(field)?);
    }
    let body = body.as_c_str()?.to_bytes();

    let mut line = [b' '; WIDTH];
    let (newline, rest) = line.split_last_mut()?;
    let (checksum, rest) = rest.split_first_chunk_mut::<CHECKSUM>()?;
    *checksum = fingerprint(seed, body);
    rest.get_mut(..body.len())?.copy_from_slice(body);
    *newline = b'\n';
    Some(line)
}

/// The first `COUNT` fields of an intact line. A later release may add more after them, and those
/// that an earlier one did not write are [`ABSENT`].
pub fn decode<const COUNT: usize>(seed: u64, line: &[u8]) -> Option<[&[u8]; COUNT]> {
    let (checksum, rest) = line.strip_suffix(b"\n")?.split_first_chunk::<CHECKSUM>()?;
    let body = rest.trim_ascii_end();
    if *checksum != fingerprint(seed, body) {
        return None;
    }
    let mut fields = [ABSENT; COUNT];
    for (field, word) in fields.iter_mut().zip(body.split(|byte| *byte == b' ').skip(1)) {
        *field = word;
    }
    Some(fields)
}
