//! The names that an entry and `cni-shim` agree on. `docs/format.md` describes each file.

/// The version of the lines that an entry reads. The store's other files have a format number of
/// their own, so that they can change while entries of any release go on serving calls.
pub const LINE_FORMAT: u64 = 1;

/// The command line, in the stable directory.
pub const COMMAND: &str = "cni-shim";
/// The store, in the stable directory.
pub const STORE: &str = ".cni-shim";
/// The link that k3s moves on an upgrade, beside the stable directory.
pub const K3S_CURRENT: &str = "current";
/// k3s's multicall binary, and the link to it that k3s keeps in the stable directory.
pub const K3S_MULTICALL: &str = "cni";
/// Where that link leads in k3s's container image.
pub const K3S_IMAGE_MULTICALL: &str = "/bin/cni";

// In the store.
pub const STATE: &str = "state";
pub const GENERATIONS: &str = "generations";
pub const BUILDS: &str = "builds";
pub const ATTACHMENTS: &str = "attachments";
pub const TALLY: &str = "tally";
pub const STARTED: &str = "started";
pub const WATCH: &str = "watch";

/// The lookup table, in a generation's directory.
pub const TABLE: &str = "table";

/// An entry hands a call over as `cni-shim --serve-entry ENTRY ARGV...`. It says nothing else, so
/// that an entry of one release and the `cni-shim` of another always understand each other.
pub const SERVE_FLAG: &core::ffi::CStr = c"--serve-entry";

/// An entry asks for a pod's original chain to get its DEL as `cni-shim --tear-down ENTRY ARGV...`.
pub const TEAR_DOWN_FLAG: &core::ffi::CStr = c"--tear-down";
/// An entry reports a pod's first ADD, or a DEL, as `cni-shim --note-call ENTRY ARGV...`.
pub const NOTE_FLAG: &core::ffi::CStr = c"--note-call";
/// An entry starts `cni-shim heal --on-call PID`, with the process that has called it.
pub const ON_CALL_FLAG: &core::ffi::CStr = c"--on-call";

/// What the processes that call plugins for real workloads are named.
pub const RUNTIMES: [&str; 6] =
    ["containerd", "crio", "cri-dockerd", "k3s-agent", "k3s-server", "nomad"];

/// The longest plugin name.
pub const NAME_MAX: usize = 128;

/// No entry is larger, not even a portable one with a static libc.
pub const ENTRY_MAX: u64 = 2 << 20;

/// Every entry holds this text in upper case. It is lower case here so that a program which looks
/// for the mark does not carry it.
pub const MARK: [u8; 32] = *b"cni-shim entry, mark 7c1e94b05a3";

/// Whether `text` is a letter or digit followed by letters, digits, `_`, `.` and `-`: the
/// specification's rule for container IDs, which also makes it safe as a file name.
pub fn is_identifier(text: &[u8]) -> bool {
    text.first().is_some_and(u8::is_ascii_alphanumeric)
        && text.iter().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(byte))
}
