//! Ethernet addresses.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mac(pub [u8; 6]);

impl Mac {
    /// A locally administered unicast address.
    pub fn random() -> Self {
        let [first, b, c, d, e, f, ..] = super::random().to_le_bytes();
        Self([first & !1 | 2, b, c, d, e, f])
    }

    /// Reads `02:00:5e:10:00:01`, `02-00-5e-10-00-01`, `0200.5e10.0001` or `02005e100001`.
    pub fn parse(text: &str) -> Option<Self> {
        let is_group = |group: &str, digits| {
            group.len() == digits && group.bytes().all(|digit| digit.is_ascii_hexdigit())
        };
        let (separator, _) = [(':', 2), ('-', 2), ('.', 4), (':', 12)]
            .into_iter()
            .find(|&(separator, digits)| text.split(separator).all(|g| is_group(g, digits)))?;
        let digits = Some(text.replace(separator, "")).filter(|digits| digits.len() == 12)?;
        let [_, _, bytes @ ..] = u64::from_str_radix(&digits, 16).ok()?.to_be_bytes();
        Some(Self(bytes))
    }
}

impl fmt::Display for Mac {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [a, b, c, d, e, f] = self.0;
        write!(out, "{a:02x}:{b:02x}:{c:02x}:{d:02x}:{e:02x}:{f:02x}")
    }
}
