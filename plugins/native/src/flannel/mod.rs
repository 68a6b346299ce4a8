//! flannel: hands the call to a delegate, with a configuration made from the daemon's `subnet.env`.

mod saved;

use std::collections::BTreeMap;

use cni_shim_cni::flannel::{Config, data_dir};
use serde_json::{Value, json};

use crate::bridge;
use crate::protocol::{
    Attachment, Call, Delegate, Outcome, Plugin, Result, ValidAttachments, Verb, finish_all, json,
};
use saved::{Content, Saved};

/// The key that marks the saved configuration of an ADD that failed and could not be undone.
const ADD_FAILED: &str = "cni-shim.addFailed";

pub struct Flannel;

impl Plugin for Flannel {
    fn name(&self) -> &'static str {
        "flannel"
    }

    fn add(&self, call: &Call, attachment: &Attachment) -> Result<Outcome> {
        let delegated = derive(call)?;
        let delegate = delegate_of(&delegated)?;
        let saved = Saved::new(&data_dir(call)?, &attachment.container_id);
        if let Content::Config(_) = saved.read()? {
            // The container is attached already, and stays so if this fails.
            let outcome = delegate.add(attachment, &delegated)?;
            return saved.write(&delegated).map(|()| outcome);
        }
        saved.write(&delegated).map_err(|error| error.after(saved.remove()))?;
        let added = delegate.add(attachment, &delegated);
        added.map_err(|error| error.after(undo_add(attachment, delegated, &saved)))
    }

    /// Upstream's checks nothing, and a delegate that it suits may have no CHECK that works.
    fn check(&self, _call: &Call, _attachment: &Attachment) -> Result<()> {
        Ok(())
    }

    fn del(&self, call: &Call, attachment: &Attachment) -> Result<()> {
        let saved = Saved::new(&data_dir(call)?, &attachment.container_id);
        let delegated = match saved.read()? {
            Content::Missing => return Ok(()),
            Content::Damaged => derive(call)?,
            Content::Config(delegated) => delegated,
        };
        match forward(Verb::Del(attachment), &delegated) {
            // The saved configuration may hold the mistake that failed the ADD. The operator can
            // correct only today's, so that one must be able to end the pod.
            Err(error) if delegated.get(ADD_FAILED).is_some() => {
                let corrected =
                    derive(call).ok().filter(|today| failed(today.clone()) != delegated);
                corrected.map_or(Err(error), |today| forward(Verb::Del(attachment), &today))?;
            }
            deleted => deleted?,
        }
        saved.remove()
    }

    fn bridge_of(&self, call: &Call) -> Option<String> {
        let delegated = call.decode::<Config>().ok()?.for_delegate(&call.network, None).ok()?;
        (json::text(&delegated, "type")? == "bridge").then(|| bridge::name_in(&delegated))
    }

    /// Passes GC on under today's configuration, and under each that a stale container was given.
    fn gc(&self, call: &Call, valid: &ValidAttachments) -> Result<()> {
        let config: Config = call.decode()?;
        let mut rounds = BTreeMap::<String, (Value, Vec<Saved>)>::new();
        let mut plan = |mut delegated: Value, file| {
            delegated["runtimeConfig"] = json!({});
            delegated["cniVersion"] = call.version.as_str().into();
            let round = rounds.entry(delegated.to_string()).or_insert((delegated, Vec::new()));
            round.1.extend(file);
        };
        if let Ok(env) = config.subnet_env() {
            plan(config.for_delegate(&call.network, Some(&env))?, None);
        }
        for (container_id, saved) in Saved::all(&data_dir(call)?)? {
            if !valid.contains_container(&container_id)
                && let Content::Config(delegated) = saved.read()?
                && json::text(&delegated, "name") == Some(&call.network)
            {
                plan(delegated, Some(saved));
            }
        }
        finish_all(rounds.into_values().map(|(mut delegated, files)| {
            valid.add_to(&mut delegated);
            forward(Verb::Gc, &delegated)?;
            finish_all(files.iter().map(Saved::remove))
        }))
    }
}

/// Sends the delegate a DEL. If that fails, the configuration stays saved for the runtime's DEL.
fn undo_add(attachment: &Attachment, delegated: Value, saved: &Saved) -> Result<()> {
    let ipam = json::text(&delegated["ipam"], "type").unwrap_or_default();
    match forward(Verb::Del(attachment), &delegated) {
        // An IPAM plugin that is not installed has leased nothing, and would fail every DEL.
        Err(error) if Delegate::find(ipam).is_ok() => {
            Err(error.after(saved.write(&failed(delegated))))
        }
        _ => saved.remove(),
    }
}

fn failed(mut delegated: Value) -> Value {
    delegated[ADD_FAILED] = true.into();
    delegated
}

/// The delegate's configuration, as an ADD would make it now.
fn derive(call: &Call) -> Result<Value> {
    let config: Config = call.decode()?;
    config.for_delegate(&call.network, Some(&config.subnet_env()?))
}

fn delegate_of(delegated: &Value) -> Result<Delegate> {
    Delegate::find(json::text(delegated, "type").unwrap_or_default())
}

fn forward(verb: Verb, delegated: &Value) -> Result<()> {
    delegate_of(delegated)?.call(verb, delegated)
}
