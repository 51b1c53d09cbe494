//! A URL's TLS options.

use lock_core::{Result, StoreUrl, TlsFiles};
use scylla::client::session_builder::SessionBuilder;

/// Naming any file turns TLS on.
pub(crate) fn configure(builder: SessionBuilder, url: &mut StoreUrl) -> Result<SessionBuilder> {
    let (asked, files) = (url.take_bool("tls")?, url.take_tls_files()?);
    match (asked, files.is_empty()) {
        (Some(false), false) => Err(StoreUrl::invalid("it names TLS files, but has `tls=false`")),
        (None | Some(false), true) => Ok(builder),
        _ => encrypt(builder, files),
    }
}

#[cfg(not(feature = "tls"))]
fn encrypt(_: SessionBuilder, _: TlsFiles) -> Result<SessionBuilder> {
    Err(StoreUrl::tls_needs("cassandra-tls"))
}

#[cfg(feature = "tls")]
fn encrypt(builder: SessionBuilder, files: TlsFiles) -> Result<SessionBuilder> {
    use std::{fmt::Display, sync::Arc};

    use rustls::{
        ClientConfig, RootCertStore,
        crypto::aws_lc_rs,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    };

    let unusable =
        |file: &str, why: &dyn Display| StoreUrl::invalid(format!("cannot use {file:?}: {why}"));
    let certificates = |file: &str| {
        let read =
            CertificateDer::pem_file_iter(file).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        match read.map_err(|error| unusable(file, &error))? {
            none if none.is_empty() => Err(unusable(file, &"it has no PEM certificate")),
            some => Ok(some),
        }
    };
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(match &files.authority {
        Some(file) => certificates(file)?,
        None => rustls_native_certs::load_native_certs().certs,
    });
    // The provider is named, because the process's default may be unset or ambiguous.
    let config = ClientConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()))
        .with_safe_default_protocol_versions()
        .map_err(StoreUrl::invalid)?
        .with_root_certificates(roots);
    let config = match files.identity {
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
