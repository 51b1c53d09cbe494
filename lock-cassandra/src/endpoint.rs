//! Where sessions come from.

use std::{sync::Arc, time::Duration};

use lock_core::{Result, StoreError, StoreUrl};
use scylla::client::{session::Session, session_builder::SessionBuilder};
use tokio::time::timeout;

use crate::{failure, tls};

const DEFAULT_PORT: u16 = 9042;
pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(crate) enum Endpoint {
    Own(Arc<SessionBuilder>),
    Shared(Arc<Session>),
}

impl Endpoint {
    /// The application's session, or a new one whose tasks are on the current runtime.
    pub async fn open(
        &self,
        adjust: impl FnOnce(SessionBuilder) -> SessionBuilder,
    ) -> Result<Arc<Session>, StoreError> {
        let builder = match self {
            Self::Own(builder) => adjust((**builder).clone()),
            Self::Shared(session) => return Ok(session.clone()),
        };
        // Boxed, as the driver's future is large enough to slow down every caller's build.
        let built = timeout(CONNECT_TIMEOUT, Box::pin(builder.build())).await;
        let built = built.map_err(|_| StoreError::silence(CONNECT_TIMEOUT))?;
        built.map(Arc::new).map_err(failure::of_connecting)
    }
}

/// Takes the hosts, the login and the TLS options from a URL.
pub(crate) fn builder(url: &mut StoreUrl) -> Result<SessionBuilder> {
    let hosts: Vec<_> = url.per_host().collect();
    // The driver reaches the nodes that it discovers on one port, so `a,b:9142` means it for both.
    let port = hosts.iter().find_map(|host| host.port()).unwrap_or(DEFAULT_PORT);
    let mut builder = SessionBuilder::new();
    for host in &hosts {
        let name = host.host_str().filter(|name| !name.is_empty());
        let name = name.ok_or_else(|| StoreUrl::invalid("a host is missing"))?;
        builder = builder.known_node(format!("{name}:{}", host.port().unwrap_or(port)));
    }
    match (url.user(), url.password()) {
        (Some(user), password) => builder = builder.user(user, password.unwrap_or_default()),
        (None, Some(_)) => return Err(StoreUrl::invalid("it has a password but no user")),
        (None, None) => {}
    }
    tls::configure(builder, url)
}
