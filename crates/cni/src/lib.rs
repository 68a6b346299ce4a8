//! The CNI protocol, as both cni-shim and the native plugins speak it.

pub mod call;
mod error;
pub mod json;
mod outcome;
mod version;

pub use call::{Attachment, Call, INTERFACE_NAME_RULE, ValidAttachments, is_interface_name};
pub use error::{Code, Context, Error, Result, finish_all};
pub use outcome::{Dns, Interface, IpConfig, Outcome, Route, parse_cidr};
pub use version::Version;
