//! The TLS part of a URL.

use lock_core::{Result, StoreUrl};
use redis::ConnectionAddr;

use crate::config::invalid;

/// A server's address, with the certificates that the URL's options name.
#[cfg(feature = "tls")]
pub(crate) fn address(host: String, port: u16, url: &mut StoreUrl) -> Result<ConnectionAddr> {
    use redis::{Client, ClientTlsConfig, TlsCertificates};

    // The driver panics unless the process has a provider. One that is installed already stays.
    #[allow(deprecated, reason = "the PostgreSQL backend uses ring too, and it needs no CMake")]
    rustls::crypto::ring::default_provider().install_default().ok();
    let mut file = |option| url.take_with(option, |path| std::fs::read(path));
    let root_cert = file("tls_ca")?;
    let client_tls = match (file("tls_cert")?, file("tls_key")?) {
        (Some(client_cert), Some(client_key)) => Some(ClientTlsConfig { client_cert, client_key }),
        (None, None) => None,
        _ => return Err(invalid("give both of `tls_cert` and `tls_key`, or neither")),
    };
    let address = ConnectionAddr::TcpTls { host, port, insecure: false, tls_params: None };
    let client = Client::build_with_tls(address, TlsCertificates { client_tls, root_cert });
    Ok(client.map_err(invalid)?.get_connection_info().addr().clone())
}

#[cfg(not(feature = "tls"))]
pub(crate) fn address(_: String, _: u16, _: &mut StoreUrl) -> Result<ConnectionAddr> {
    Err(invalid("TLS needs fairlock's cargo feature `redis-tls`, which this build lacks"))
}
