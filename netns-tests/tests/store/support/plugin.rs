//! A plugin that only says which build it is.
//!
//! Each build is a copy of this program that ends with a NUL and two lines: its label, and the
//! cniVersions that it speaks. It prints its label, and its request on standard error. Then it runs
//! the first name in `DELEGATES` from `CNI_PATH`, as flannel runs bridge and bridge runs its IPAM.
//! A label such as `v1.9.1` is also the version in its banner.

use std::env;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::Path;
use std::process::{Command, ExitCode, Stdio};

fn main() -> io::Result<ExitCode> {
    let (mut program, mut end) = (File::open("/proc/self/exe")?, Vec::new());
    program.seek(SeekFrom::End(-256))?;
    program.read_to_end(&mut end)?;
    let trailer = String::from_utf8_lossy(end.rsplit(|byte| *byte == 0).next().unwrap_or_default());
    let mut lines = trailer.lines();
    let (label, versions) = (lines.next().unwrap_or_default(), lines.next().unwrap_or_default());

    let variable = |name| env::var(name).unwrap_or_default();
    match &*variable("CNI_COMMAND") {
        "" if label.starts_with('v') => eprintln!("CNI recording plugin {label}"),
        "" => eprintln!("CNI recording plugin"),
        "VERSION" => println!(r#"{{"cniVersion":"1.0.0","supportedVersions":{versions}}}"#),
        _ => {
            println!("{label}");
            io::copy(&mut io::stdin(), &mut io::stderr())?;
            if let Some((name, rest)) = variable("DELEGATES").split_once(';') {
                let mut delegate = Command::new(Path::new(&variable("CNI_PATH")).join(name));
                let status = delegate.env("DELEGATES", rest).stdin(Stdio::null()).status()?;
                return Ok(ExitCode::from(u8::from(!status.success())));
            }
        }
    }
    Ok(ExitCode::SUCCESS)
}
