//! Sources: from a directory, a file or an archive to verified builds.

mod archive;
pub mod checksum;
mod files;
pub mod foreign;
mod import;
pub mod label;
mod open;
mod select;
mod stage;

pub use self::import::{Extent, Import, Offer};
pub use self::open::Source;
pub use self::select::{NAMES_MAX, Selection, Skipped, is_temporary};
pub use self::stage::Stage;
