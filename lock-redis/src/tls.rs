//! The TLS part of a URL.

use lock_core::{Result, StoreUrl};
use redis::ConnectionAddr;

/// A server's address, with the certificates that the URL's options name.
#[cfg(feature = "tls")]
pub(crate) fn address(host: String, port: u16, url: &mut StoreUrl) -> Result<ConnectionAddr> {
    use redis::{Client, ClientTlsConfig, TlsCertificates};

    // The driver panics unless the process has a provider. One that is installed already stays.
    #[allow(deprecated, reason = "the PostgreSQL backend uses ring too, and it needs no CMake")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let read = |option: &str, path: &str| {
        let unreadable =
            |error| StoreUrl::invalid(format!("option `{option}` cannot be {path:?}: {error}"));
        std::fs::read(path.trim()).map_err(unreadable)
    };
    let files = url.take_tls_files()?;
    let root_cert = files.authority.map(|path| read("tls_ca", &path)).transpose()?;
    let client_tls = match files.identity {
        Some((certificate, key)) => Some(ClientTlsConfig {
            client_cert: read("tls_cert", &certificate)?,
            client_key: read("tls_key", &key)?,
        }),
        None => None,
    };
    let address = ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None };
    let client = Client::build_with_tls(address, TlsCertificates { client_tls, root_cert });
    Ok(client.map_err(StoreUrl::invalid)?.get_connection_info().addr().clone())
}

#[cfg(not(feature = "tls"))]
pub(crate) fn address(_: String, _: u16, _: &mut StoreUrl) -> Result<ConnectionAddr> {
    Err(StoreUrl::tls_needs("redis-tls"))
}
