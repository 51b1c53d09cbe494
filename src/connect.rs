//! From a URL to its backend, by way of the table in `backends.rs`.

use lock_core::{
    Backend, StoreUrl,
    engine::{Engine, Setup},
};

use crate::{BACKENDS, BoxFuture, DistributedLock, Error, Locks, Result};

/// Connects to the store that `url` names. [`BACKENDS`] lists the URLs and their cargo features.
///
/// # Errors
/// [`Error::Invalid`] names a missing cargo feature, an unknown scheme or an unknown option.
/// [`Error::Store`] says why the store could not be reached or used.
pub async fn connect(url: &str) -> Result<Locks> {
    let setup = (backend_of(url)?.calls()?.open)(url).await?;
    Ok(Locks::new(Engine::new(setup)))
}

/// Creates what the store at `url` needs, and checks what is there already. It is safe to repeat.
///
/// # Errors
/// Those of [`connect`].
pub async fn init(url: &str) -> Result<()> {
    let setup = (backend_of(url)?.calls()?.create)(url).await?;
    Engine::new(setup).close().await
}

/// The statements that [`init`] would run, or `None` if the store needs no schema. This does not
/// connect.
///
/// # Errors
/// [`Error::Invalid`], as for [`connect`].
pub fn schema(url: &str) -> Result<Option<String>> {
    (backend_of(url)?.calls()?.statements)(url)
}

/// The backend that a URL is for, whether or not this build has it.
///
/// # Errors
/// [`Error::Invalid`] if the URL is malformed, or no backend has its scheme.
pub fn backend_of(url: &str) -> Result<&'static BackendInfo> {
    let url = StoreUrl::parse(url)?;
    // What follows a `+` is a topology, which the backend checks.
    let family = url.scheme().split('+').next().unwrap_or_default();
    BACKENDS.iter().find(|backend| backend.schemes.contains(&family)).ok_or_else(|| {
        let known: Vec<_> = BACKENDS.iter().flat_map(|backend| backend.schemes).copied().collect();
        let (scheme, known) = (url.scheme(), known.join(", "));
        StoreUrl::invalid(format!("unknown scheme {scheme:?}; use one of {known}"))
    })
}

/// One of the [`BACKENDS`].
#[derive(Debug)]
pub struct BackendInfo {
    /// The store's name, as in a sentence.
    pub name: &'static str,
    /// Its URL schemes, the usual one first.
    pub schemes: &'static [&'static str],
    /// A URL to show in help.
    pub example: &'static str,
    /// Whether other processes can reach the same locks.
    pub shared: bool,
    pub(crate) feature: Feature,
}

impl BackendInfo {
    /// The cargo feature that turns it on.
    pub fn feature(&self) -> &'static str {
        self.feature.name
    }

    /// Whether this build has that feature.
    pub fn is_built(&self) -> bool {
        self.feature.calls.is_some()
    }

    fn calls(&self) -> Result<&Calls> {
        let feature = self.feature();
        self.feature.calls.as_ref().ok_or_else(|| {
            Error::Invalid(format!(
                "this URL needs fairlock's cargo feature `{feature}`, which this build lacks: add \
                 features = [\"{feature}\"] to the dependency"
            ))
        })
    }
}

#[derive(Debug)]
pub(crate) struct Feature {
    pub name: &'static str,
    /// `None` while the feature is off.
    pub calls: Option<Calls>,
}

/// Puts a [`Backend`] behind a cargo feature. It is a macro as the type exists only with that on.
macro_rules! behind {
    ($name:literal, $backend:ty) => {
        $crate::connect::Feature {
            name: $name,
            #[cfg(feature = $name)]
            calls: Some($crate::connect::Calls::of::<$backend>()),
            #[cfg(not(feature = $name))]
            calls: None,
        }
    };
}
pub(crate) use behind;

/// A [`Backend`] without its type. Each call takes a URL.
#[derive(Debug)]
pub(crate) struct Calls {
    open: fn(&str) -> BoxFuture<'_, Result<Setup>>,
    create: fn(&str) -> BoxFuture<'_, Result<Setup>>,
    statements: fn(&str) -> Result<Option<String>>,
    #[cfg(test)]
    schemes: &'static [&'static str],
}

impl Calls {
    #[allow(dead_code, reason = "a build may have no backend")]
    pub const fn of<B: Backend>() -> Self {
        Self {
            open: |url| Box::pin(async move { B::parse(url)?.open().await }),
            create: |url| Box::pin(async move { B::parse(url)?.creating().open().await }),
            statements: |url| Ok(B::parse(url)?.statements()),
            #[cfg(test)]
            schemes: B::SCHEMES,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn feature_of(url: &str) -> &'static str {
        backend_of(url).expect(url).feature()
    }

    /// The table repeats the schemes, to name the feature of a backend that is not built.
    #[test]
    fn the_table_has_the_schemes_that_the_backends_take() {
        for backend in BACKENDS {
            for scheme in backend.schemes {
                assert_eq!(feature_of(&format!("{scheme}://")), backend.feature());
            }
            let Ok(Calls { schemes: taken, .. }) = backend.calls() else { continue };
            assert!(backend.schemes.iter().all(|scheme| taken.contains(scheme)), "{backend:?}");
            // One crate may serve several rows.
            for scheme in *taken {
                let row = backend_of(&format!("{scheme}://")).expect(scheme);
                assert!(row.calls().ok().is_none_or(|calls| calls.schemes == *taken), "{scheme}");
            }
        }
    }

    #[test]
    fn each_example_is_read_by_its_backend_or_names_the_feature() {
        for backend in BACKENDS {
            assert_eq!(feature_of(backend.example), backend.feature());
            match schema(backend.example) {
                Ok(_) => assert!(backend.is_built()),
                Err(error) => {
                    let named = error.to_string().contains(&format!("`{}`", backend.feature()));
                    assert!(named && !backend.is_built(), "{error}");
                }
            }
        }
    }

    /// The command line gets its backends from this feature.
    #[test]
    fn all_backends_has_each_one_with_its_tls() {
        let manifest = include_str!("../Cargo.toml");
        let (_, rest) = manifest.split_once("\nall-backends = [").expect("the feature");
        let (listed, _) = rest.split_once(']').expect("its end");
        for feature in BACKENDS.iter().map(BackendInfo::feature) {
            let tls = if manifest.contains(&format!("\n{feature}-tls = ")) { "-tls" } else { "" };
            assert!(listed.contains(&format!("\"{feature}{tls}\"")), "no {feature}{tls}");
        }
    }
}
