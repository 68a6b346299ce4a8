//! Byte strings without an allocator.

use core::ffi::CStr;

/// At most `N - 1` bytes, always followed by a NUL. What does not fit is dropped and remembered.
#[derive(Clone, Copy, Debug)]
pub struct Text<const N: usize> {
    bytes: [u8; N],
    len: usize,
    overflowed: bool,
}

impl<const N: usize> Text<N> {
    pub const fn new() -> Self {
        Self { bytes: [0; N], len: 0, overflowed: false }
    }

    /// A copy of `bytes`, if they fit.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        let mut text = Self::new();
        text.push(bytes);
        (!text.overflowed).then_some(text)
    }

    pub fn push(&mut self, bytes: impl AsRef<[u8]>) -> &mut Self {
        self.push_bytes(bytes.as_ref());
        self
    }

    fn push_bytes(&mut self, bytes: &[u8]) {
        let end = self.len + bytes.len();
        match self.bytes.get_mut(self.len..=end).and_then(<[u8]>::split_last_mut) {
            Some((nul, room)) => {
                room.copy_from_slice(bytes);
                *nul = 0;
                self.len = end;
            }
            None => self.overflowed = true,
        }
    }

    /// Keeps the first `len` bytes, and forgets that later ones overflowed.
    pub fn truncate(&mut self, len: usize) -> &mut Self {
        self.len = self.len.min(len);
        self.overflowed = false;
        self.push("")
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.len).unwrap_or_default()
    }

    /// The text as a C string, unless some of it was dropped.
    pub fn as_c_str(&self) -> Option<&CStr> {
        CStr::from_bytes_with_nul(self.bytes.get(..=self.len)?).ok().filter(|_| !self.overflowed)
    }
}

impl<const N: usize> Default for Text<N> {
    fn default() -> Self {
        Self::new()
    }
}

impl<const N: usize> PartialEq for Text<N> {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl<const N: usize> AsRef<[u8]> for Text<N> {
    fn as_ref(&self) -> &[u8] {
        self.as_bytes()
    }
}

/// `number` in decimal digits.
pub fn decimal(number: u64) -> Text<21> {
    let mut text = Text::new();
    for place in (0..=number.checked_ilog10().unwrap_or(0)).rev() {
        text.push([b'0' + (number / 10u64.pow(place) % 10) as u8]);
    }
    text
}

pub fn parse_decimal(digits: &[u8]) -> Option<u64> {
    digits.first()?;
    digits.iter().try_fold(0u64, |number, digit| {
        number.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into())
    })
}

/// The 64-bit FNV-1a hash of `bytes`, started from its offset basis XOR `seed`, in hex.
/// It tells damage and change; it is no defence against forgery.
pub fn fingerprint(seed: u64, bytes: &[u8]) -> Fingerprint {
    let hash = hash(seed, bytes);
    core::array::from_fn(|digit| b"0123456789abcdef"[(hash >> (60 - 4 * digit)) as usize & 15])
}

pub fn hash(seed: u64, bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325 ^ seed, |hash, byte| {
        (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3)
    })
}

pub type Fingerprint = [u8; 16];

/// How many digits a [`tag`] has.
pub const TAG: usize = 4;

/// The end of a name's fingerprint, which stands for the name where there is little room.
pub fn tag(name: &[u8]) -> [u8; TAG] {
    let [.., a, b, c, d] = fingerprint(0, name);
    [a, b, c, d]
}
