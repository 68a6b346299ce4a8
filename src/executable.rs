//! Judges a program by its headers, without running it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use object::elf::{self, ELFMAG};
use object::read::elf::{FileHeader, ProgramHeader};
use object::{NativeEndian, ReadCache};

use crate::os;

/// The entry program, from the build script. It is also the sample of this machine's ELF format.
pub static ENTRY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/entry"));

#[cfg(target_pointer_width = "64")]
type Header = elf::FileHeader64<NativeEndian>;
#[cfg(target_pointer_width = "32")]
type Header = elf::FileHeader32<NativeEndian>;

/// Fails unless `path` is a whole ELF executable for this machine, or a script, and its
/// interpreter is there. Errors are sentences about "it".
pub fn check_format(path: &Path) -> Result<()> {
    let file = os::open_regular(path)?;
    // The kernel reads no more of a script's first line.
    let mut start = Vec::new();
    (&file).take(256).read_to_end(&mut start)?;
    ensure!(!start.is_empty(), "it is empty; download or copy it again");
    match start.strip_prefix(b"#!") {
        Some(line) => check_script(line),
        None if start.starts_with(&ELFMAG) => check_elf(file, &start),
        None => bail!("it is neither an ELF executable nor a script that starts with #!"),
    }
}

/// Like [`check_format`], for a file that is run where it is, and so needs its own mode.
pub fn check_program(path: &Path) -> Result<()> {
    ensure!(path.exists(), "it is missing");
    ensure!(path.metadata()?.mode() & 0o111 != 0, "it is not executable");
    check_format(path)
}

pub fn is_script(path: &Path) -> bool {
    let mut start = [0; 2];
    os::open_regular(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *b"#!"
}

fn check_script(text: &[u8]) -> Result<()> {
    let line = text.split(|byte| *byte == b'\n').next().unwrap_or_default();
    ensure!(!line.ends_with(b"\r"), "it is a script with CRLF line ends; convert them to LF");
    let interpreter = line.trim_ascii_start().split(u8::is_ascii_whitespace).next();
    check_interpreter("script", interpreter.unwrap_or_default())
}

fn check_elf(file: File, start: &[u8]) -> Result<()> {
    let size = file.metadata()?.len();
    let cut_short = || format!("it is truncated, at {size} bytes; download or copy it again");
    let (found, wanted) = (Machine::of(start).with_context(cut_short)?, Machine::of(ENTRY));
    ensure!(
        Some(found) == wanted,
        "it is built for another architecture ({}); use a build for {}",
        found.name(),
        std::env::consts::ARCH
    );

    let data = &ReadCache::new(file);
    let header = Header::parse(data).ok().with_context(cut_short)?;
    let kind = header.e_type(NativeEndian);
    ensure!([elf::ET_EXEC, elf::ET_DYN].contains(&kind), "it is an ELF file, but no executable");
    // This count says that the real one stands elsewhere, and may be any size.
    ensure!(header.e_phnum(NativeEndian) != elf::PN_XNUM, "it has too many ELF segments");
    let segments = header.program_headers(NativeEndian, data).ok().with_context(cut_short)?;

    let sections =
        u64::from(header.e_shnum(NativeEndian)) * u64::from(header.e_shentsize(NativeEndian));
    let sections = (widen(header.e_shoff(NativeEndian)), sections);
    let mut ranges = segments.iter().map(|it| it.file_range(NativeEndian)).chain([sections]);
    let is_inside =
        |(offset, length): (u64, u64)| length == 0 || offset.saturating_add(length) <= size;
    ensure!(ranges.all(is_inside), cut_short());

    let is_path =
        |it: &&<Header as FileHeader>::ProgramHeader| it.file_range(NativeEndian).1 <= 4096;
    let mut interpreters =
        segments.iter().filter(is_path).map(|it| it.interpreter(NativeEndian, data));
    let interpreter = interpreters.find_map(|interpreter| interpreter.ok()?);
    interpreter.map_or(Ok(()), |interpreter| check_interpreter("ELF", interpreter))
}

fn widen(word: impl Into<u64>) -> u64 {
    word.into()
}

fn check_interpreter(kind: &str, interpreter: &[u8]) -> Result<()> {
    let path = Path::new(OsStr::from_bytes(interpreter));
    ensure!(
        path.is_absolute() && path.is_file(),
        "its {kind} interpreter {path:?} is missing on this machine; install that, or use a static build"
    );
    Ok(())
}

/// The class, byte order and machine of an ELF file of any class and byte order.
#[derive(Clone, Copy, PartialEq)]
struct Machine([u8; 2], u16);

impl Machine {
    fn of(start: &[u8]) -> Option<Self> {
        let [_, _, _, _, class, order, .., low, high] = *start.first_chunk::<20>()?;
        let number = u16::from_le_bytes([low, high]);
        Some(Self([class, order], if order == 2 { number.swap_bytes() } else { number }))
    }

    fn name(self) -> String {
        let names = [
            (3, "x86"),
            (21, "ppc64"),
            (22, "s390x"),
            (40, "arm"),
            (62, "x86_64"),
            (183, "aarch64"),
            (243, "riscv"),
        ];
        let name = names.iter().find(|(number, _)| *number == self.1);
        let name = name.map_or_else(|| format!("machine {}", self.1), |(_, name)| name.to_string());
        format!("{name}, {}-bit", if self.0[0] == 1 { 32 } else { 64 })
    }
}
