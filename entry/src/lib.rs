//! The entry: the small program that a runtime executes in place of a plugin.
//!
//! This crate is built in two ways. As a library it gives `cni-shim` and the native plugins the
//! very code that an entry runs, so that they cannot disagree with it. With `--cfg entry_program`,
//! which the build script of `cni-shim` passes, it is the entry itself; `--cfg entry_tuned` then
//! drops the standard library and libc. Only [`hosted`] allocates, and only [`sys`] is unsafe.
//!
//! Start reading at `program.rs`, then [`route`]. The API is internal to this workspace.

#![cfg_attr(entry_tuned, no_std)]
#![cfg_attr(entry_program, no_main)]
#![deny(unsafe_code)]

pub mod call;
#[cfg(entry_program)]
mod errand;
pub mod head;
#[cfg(not(entry_program))]
pub mod hosted;
pub mod k3s;
pub mod layout;
pub mod line;
#[cfg(entry_program)]
mod program;
pub mod record;
pub mod route;
pub mod site;
pub mod started;
pub mod steering;
pub mod successor;
#[allow(unsafe_code)]
pub mod sys;
pub mod table;
pub mod tally;
pub mod text;
pub mod watch;
