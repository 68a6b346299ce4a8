//! When the token in a plugin's kubeconfig expires.

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde_json::Value;

use crate::names::Time;
use crate::node::input;

/// The expiry of the current user's token, if that is a JWT and the user's only credential.
pub fn token_expiry(kubeconfig: &Path) -> Option<Time> {
    let config = input::yaml(&input::read(kubeconfig).ok()?).ok()?.into_iter().next()?;
    let context = named(&config["contexts"], &config["current-context"])?;
    let user = &named(&config["users"], &context["context"]["user"])?["user"];
    let text = |key: &str| user[key].as_str().filter(|text| !text.is_empty());
    if text("client-certificate").or(text("client-certificate-data")).is_some() {
        return None;
    }
    // Kubernetes clients prefer the file, whose path is relative to the kubeconfig.
    let token = match text("tokenFile") {
        Some(file) => input::read(&kubeconfig.with_file_name(file)).ok()?,
        None => text("token")?.into(),
    };
    let claims = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').nth(1)?).ok()?;
    serde_json::from_slice::<Value>(&claims).ok()?["exp"].as_u64().map(Time)
}

fn named<'a>(list: &'a Value, name: &Value) -> Option<&'a Value> {
    list.as_array()?.iter().find(|item| item["name"] == *name)
}
