//! Observes who asks for a change, for the log of changes.

use std::{env, fs};

use nix::unistd::getuid;

use crate::change::request::Request;
use crate::text;

/// For people to read. It is no proof: root can set the variables, and write the log.
pub fn read(request: &Request) -> String {
    if request.is_on_call() {
        return "a CNI call".into();
    }
    let name = env::var("SUDO_USER").ok().filter(|name| !name.is_empty()).unwrap_or_else(|| {
        // The user who logged in, also after `su`. A service has none, which reads as the maximum.
        let login = fs::read_to_string("/proc/self/loginuid").ok().and_then(|it| it.parse().ok());
        name_of(login.filter(|uid| *uid != u32::MAX).unwrap_or(getuid().as_raw()))
    });
    let place = if env::var_os("KUBERNETES_SERVICE_HOST").is_some() { " in a pod" } else { "" };
    text::excerpt(&name, 64) + place
}

/// libc's own lookup would load the node's libraries into a static program.
fn name_of(uid: u32) -> String {
    let (users, uid) = (fs::read_to_string("/etc/passwd").unwrap_or_default(), uid.to_string());
    let user = users.lines().find(|line| line.split(':').nth(2) == Some(&uid));
    user.and_then(|line| line.split(':').next()).map_or(format!("uid {uid}"), String::from)
}
