//! A URL's TLS options.

use lock_core::{Result, StoreUrl};
use scylla::client::session_builder::SessionBuilder;

use crate::config::invalid_url;

/// Naming any file turns TLS on.
pub(crate) fn configure(builder: SessionBuilder, url: &mut StoreUrl) -> Result<SessionBuilder> {
    let (asked, authority) = (url.take_bool("tls")?, url.take("tls_ca"));
    let identity = match (url.take("tls_cert"), url.take("tls_key")) {
        (Some(certificate), Some(key)) => Some((certificate, key)),
        (None, None) => None,
        _ => return Err(invalid_url("`tls_cert` and `tls_key` go together")),
    };
    match (asked, authority.is_some() || identity.is_some()) {
        (Some(false), true) => Err(invalid_url("it names TLS files, but has `tls=false`")),
        (None | Some(false), false) => Ok(builder),
        _ => encrypt(builder, authority, identity),
    }
}

#[cfg(not(feature = "tls"))]
fn encrypt(
    _: SessionBuilder,
    _: Option<String>,
    _: Option<(String, String)>,
) -> Result<SessionBuilder> {
    Err(invalid_url("TLS needs fairlock's cargo feature `cassandra-tls`, which this build lacks"))
}

#[cfg(feature = "tls")]
fn encrypt(
    builder: SessionBuilder,
    authority: Option<String>,
    identity: Option<(String, String)>,
) -> Result<SessionBuilder> {
    use std::{fmt::Display, sync::Arc};

    use rustls::{
        ClientConfig, RootCertStore,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    };

    let unusable =
        |file: &str, why: &dyn Display| invalid_url(format!("cannot use {file:?}: {why}"));
    let certificates = |file: &str| {
        let read =
            CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        match read.map_err(|error| unusable(file, &error))? {
            none if none.is_empty() => Err(unusable(file, &"it has no PEM certificate")),
            some => Ok(some),
        }
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &authority {
        Some(file) => certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    // The provider is named, because the process's default may be unset or ambiguous.
    let config = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(invalid_url)?
        .with_root_certificates(roots);
    let config = match identity {
        None => config.with_no_client_auth(),
        Some((certificate, file)) => {
            let key =
                PrivateKeyDer::from_pem_file(&file).map_err(|error| unusable(&file, &error))?;
            let config = config.with_client_auth_cert(certificates(&certificate)?, key);
            config.map_err(|error| unusable(&file, &error))?
        }
    };
    Ok(builder.tls_context(Some(Arc::new(config))))
}
