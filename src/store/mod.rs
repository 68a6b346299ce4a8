//! A stable directory and the store inside it. `docs/format.md` describes the files.
//!
//! Anyone may read. Only [`crate::change`] writes, under the [`lock`], except for the files that
//! calls keep: attachment records, the trace and the marks that they leave.

mod alternative;
pub mod attachments;
pub mod attempt;
mod build;
mod bundle;
mod dir;
pub mod disk;
mod format1;
mod generation;
mod inheritance;
pub mod last_heal;
mod layers;
mod load;
pub mod lock;
pub mod place;
pub mod program;
mod removal;
mod reserve;
mod setup;
mod standing;
mod state;
pub mod sweep;
pub mod top;

pub use self::build::{BUILD_FILE, Build, Builds, Depth, hash, hash_file};
pub use self::bundle::Bundle;
pub use self::dir::{FORMAT, Store};
pub use self::generation::Manifest;
pub use self::layers::{Layers, Origin, Row, Table, Wish};
pub use self::standing::{Judge, Standing};
pub use self::state::{Event, LOG_MAX, OfferedDeclaration, OfferedFile, OfferedRelease, State};
