//! Agrees on a version of the protocol with a server.
//!
//! A server may offer other tools, or behave otherwise, by what its client speaks and can do. So the proxy greets a
//! server as its own client greeted it.

use std::time::Duration;

use super::inbox::Failed;
use super::peer::{Outgoing, Peer, Timeouts};
use crate::mcp::protocol::{
    self, HANDSHAKE_VERSIONS, LATEST_HANDSHAKE_VERSION, List, Object, STATELESS_VERSION,
    answered_with, meta,
};
use crate::record::Json;

/// How long `server/discover` is waited for, since a server that does not know it may never answer.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// What a server is told of the client.
#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ClientTraits {
    pub(crate) prefers_stateless: bool,
    /// Its `elicitation` capability.
    pub(crate) elicitation: Option<Json>,
}

impl ClientTraits {
    /// For a connection that any client may come to use.
    pub(crate) fn any() -> Self {
        let modes = Object::default()
            .with("form", Object::default())
            .with("url", Object::default());
        Self {
            prefers_stateless: false,
            elicitation: Some(modes.into()),
        }
    }

    /// Sampling and roots are never offered, since no gate would see them.
    fn capabilities(&self) -> Object {
        let mut capabilities = Object::default();
        if let Some(elicitation) = &self.elicitation {
            capabilities.set("elicitation", elicitation.clone());
        }
        capabilities
    }

    /// Adds what a stateless request says in place of a handshake.
    pub(super) fn introduce(&self, mut fields: Object) -> Object {
        fields.set(meta::VERSION, STATELESS_VERSION);
        fields.set(meta::CAPABILITIES, self.capabilities());
        if fields.get(meta::CLIENT).is_none() {
            fields.set(meta::CLIENT, protocol::implementation("toolgate"));
        }
        fields
    }
}

/// What a server says of itself.
pub(super) struct Greeting {
    pub(super) version: String,
    pub(super) capabilities: Object,
    pub(super) instructions: String,
    /// What it was told.
    pub(super) client: ClientTraits,
}

impl Greeting {
    pub(super) fn is_stateless(&self) -> bool {
        self.version == STATELESS_VERSION
    }

    fn of(version: String, result: &Object, client: &ClientTraits) -> Self {
        Self {
            version,
            capabilities: result.object("capabilities"),
            instructions: result.text("instructions").unwrap_or_default(),
            client: client.clone(),
        }
    }
}

/// Why one way of greeting did not work.
enum Rebuff {
    /// The server speaks these versions, and not the one that it was asked for.
    Versions(Vec<String>),
    /// It would not, in these words. The other way may work.
    Refused(String),
    Failed(String),
}

/// The error says what is wrong, as the end of a sentence about the server.
pub(super) async fn greet(
    peer: &Peer,
    client: &ClientTraits,
    timeout: Duration,
) -> Result<(), String> {
    let greeting = agree(peer, client, timeout).await?;
    let meta = greeting
        .is_stateless()
        .then(|| client.introduce(Object::default()));
    let announces_changes = List::ALL.into_iter().any(|list| {
        let capability = greeting.capabilities.object(list.name());
        capability.read("listChanged") == Some(true)
    });
    if let Some(session) = peer.remote() {
        session.set_version(&greeting.version);
    }
    let _ = peer.greeting.set(greeting);
    if meta.is_none() {
        let initialized = protocol::notification("notifications/initialized", Object::default());
        peer.send(initialized)
            .await
            .map_err(|failed| failed.to_string())?;
    }
    // In the older versions a server may also put its questions on this stream.
    if announces_changes || meta.is_none() {
        peer.listen(meta).await;
    }
    Ok(())
}

async fn agree(peer: &Peer, client: &ClientTraits, timeout: Duration) -> Result<Greeting, String> {
    if client.prefers_stateless
        && let Ok(greeting) = discover(peer, client, PROBE_TIMEOUT).await
    {
        return Ok(greeting);
    }
    let first = match initialize(peer, client, timeout).await {
        Ok(greeting) => return Ok(greeting),
        Err(Rebuff::Failed(problem)) => return Err(problem),
        Err(rebuff) => rebuff,
    };
    let second = match discover(peer, client, PROBE_TIMEOUT.max(timeout / 10)).await {
        Ok(greeting) => return Ok(greeting),
        Err(rebuff) => rebuff,
    };
    if let Some(session) = peer.remote()
        && session.speaks_legacy_sse().await
    {
        let problem = "speaks only the HTTP+SSE transport of 2024, which toolgate does not; give its streamable HTTP \
                       address, which often ends in /mcp, or run a bridge to it as a `command`";
        return Err(problem.into());
    }
    Err(match (first, second) {
        (Rebuff::Versions(theirs), _) | (_, Rebuff::Versions(theirs)) => format!(
            "speaks version {} of the protocol, and toolgate speaks {}",
            theirs.join(", "),
            protocol::versions().join(", ")
        ),
        (Rebuff::Refused(problem) | Rebuff::Failed(problem), _) => problem,
    })
}

async fn initialize(
    peer: &Peer,
    client: &ClientTraits,
    timeout: Duration,
) -> Result<Greeting, Rebuff> {
    let params = Object::default()
        .with("protocolVersion", LATEST_HANDSHAKE_VERSION)
        .with("capabilities", client.capabilities())
        .with("clientInfo", protocol::implementation("toolgate"));
    let result = ask(peer, Outgoing::new("initialize", params, within(timeout))).await?;
    match result.text("protocolVersion") {
        Some(version) if HANDSHAKE_VERSIONS.contains(&version.as_str()) => {
            Ok(Greeting::of(version, &result, client))
        }
        Some(version) => Err(Rebuff::Versions(vec![version])),
        None => Err(Rebuff::Failed(
            "did not start as the protocol says: it named no version".into(),
        )),
    }
}

async fn discover(
    peer: &Peer,
    client: &ClientTraits,
    timeout: Duration,
) -> Result<Greeting, Rebuff> {
    let mut request = Outgoing::new("server/discover", Object::default(), within(timeout));
    request.meta = client.introduce(Object::default());
    let result = ask(peer, request).await?;
    match result.read::<Vec<String>>("supportedVersions") {
        Some(versions) if versions.iter().any(|version| version == STATELESS_VERSION) => {
            Ok(Greeting::of(STATELESS_VERSION.into(), &result, client))
        }
        Some(versions) => Err(Rebuff::Versions(versions)),
        None => Err(Rebuff::Refused("named no version".into())),
    }
}

fn within(timeout: Duration) -> Timeouts {
    Timeouts {
        silence: timeout,
        total: timeout.saturating_mul(2),
    }
}

async fn ask(peer: &Peer, request: Outgoing<'_>) -> Result<Object, Rebuff> {
    let (problem, error) = match peer.request(request).await {
        Ok(Ok(result)) => {
            let unreadable =
                |error| Rebuff::Failed(format!("did not start as the protocol says: {error}"));
            return Object::of(&result).map_err(unreadable);
        }
        Ok(Err(error)) => (answered_with(&error), Some(error)),
        Err(Failed::Refused { problem, error }) => (problem, error),
        Err(failed) => return Err(Rebuff::Failed(failed.to_string())),
    };
    let supported =
        error.and_then(|error| Object::of(&error).ok()?.object("data").read("supported"));
    Err(supported.map_or(Rebuff::Refused(problem), Rebuff::Versions))
}
