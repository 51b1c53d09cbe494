use std::{fmt, time::Duration};

use percent_encoding::percent_decode_str;
use url::{Url, form_urlencoded};

use crate::{Error, Result};

/// A store's URL, which may list several hosts: `scheme://user:password@a:1,b:2/path?name=value`.
///
/// A backend takes out the options that it knows, and then calls [`finish`](Self::finish). No
/// error or `Debug` output shows the password.
#[derive(Clone)]
pub struct StoreUrl {
    /// One for each host, and never empty.
    urls: Vec<Url>,
    options: Vec<(String, String)>,
    known: Vec<&'static str>,
    /// Whether a password is among the options, so that a piece of it could pass for another.
    secret: bool,
}

impl StoreUrl {
    /// Parses `text`, ignoring spaces around it and the letter case of scheme and option names.
    pub fn parse(text: &str) -> Result<Self> {
        let urls = one_for_each_host(text.trim())?
            .iter()
            .map(|text| Url::parse(text).map_err(Self::invalid))
            .collect::<Result<Vec<_>>>()?;
        if urls[0].fragment().is_some() {
            return Err(Self::invalid("it has a `#`; write that as %23"));
        }
        let query = urls[0].query().unwrap_or_default();
        if query.contains('?') {
            return Err(Self::invalid(
                "it has a second `?`; put `&` between options, or write it as %3F",
            ));
        }
        let secret = query.to_lowercase().contains("password");
        let options = form_urlencoded::parse(query.as_bytes())
            .map(|(name, value)| (name.trim().to_lowercase(), value.into_owned()))
            .collect();
        Ok(Self { urls, options, known: Vec::new(), secret })
    }

    /// The error for a URL that a backend cannot take. `problem` must not show a password.
    pub fn invalid(problem: impl fmt::Display) -> Error {
        Error::Invalid(format!("invalid store URL: {problem}"))
    }

    /// The error for a URL that asks for TLS, in a build without the cargo `feature` for it.
    pub fn tls_needs(feature: &str) -> Error {
        Self::invalid(format!(
            "TLS needs fairlock's cargo feature `{feature}`, which this build lacks"
        ))
    }

    /// The scheme, in lower case.
    pub fn scheme(&self) -> &str {
        self.urls[0].scheme()
    }

    /// Fails unless the scheme is one of `schemes`.
    pub fn expect_scheme(&self, schemes: &[&str]) -> Result<()> {
        if schemes.contains(&self.scheme()) {
            return Ok(());
        }
        Err(Self::invalid(format!(
            "its scheme is {:?}, not one of {}",
            self.scheme(),
            schemes.join(", ")
        )))
    }

    /// One plain URL for each host, with the credentials and path but no options.
    pub fn per_host(&self) -> impl Iterator<Item = Url> {
        self.urls.iter().cloned().map(|mut url| {
            url.set_query(None);
            url
        })
    }

    /// The user name, decoded, unless it is empty.
    pub fn user(&self) -> Option<String> {
        Some(decode(self.urls[0].username())).filter(|user| !user.is_empty())
    }

    /// The password, decoded.
    pub fn password(&self) -> Option<String> {
        self.urls[0].password().map(decode)
    }

    /// The path, decoded, without the slashes around it.
    pub fn path(&self) -> String {
        decode(self.urls[0].path().trim_matches('/'))
    }

    /// Takes out an option. If it is given twice, the last one counts.
    pub fn take(&mut self, name: &'static str) -> Option<String> {
        self.known.push(name);
        self.options.extract_if(.., |(given, _)| given == name).last().map(|(_, value)| value)
    }

    /// Takes out an option and converts it. The error shows the value, so use
    /// [`take`](Self::take) for a secret.
    pub fn take_with<T, E: fmt::Display>(
        &mut self,
        name: &'static str,
        convert: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>> {
        let Some(value) = self.take(name) else { return Ok(None) };
        let refuse =
            |error: E| Self::invalid(format!("option `{name}` cannot be {value:?}: {error}"));
        convert(value.trim()).map(Some).map_err(refuse)
    }

    /// Takes out a yes-or-no option.
    pub fn take_bool(&mut self, name: &'static str) -> Result<Option<bool>> {
        self.take_with(name, |value| match value.to_lowercase().as_str() {
            "" | "true" | "yes" | "on" | "1" => Ok(true),
            "false" | "no" | "off" | "0" => Ok(false),
            _ => Err("expected true or false"),
        })
    }

    /// Takes out a duration, as [`parse_duration`](Self::parse_duration) reads it.
    pub fn take_duration(&mut self, name: &'static str) -> Result<Option<Duration>> {
        self.take_with(name, Self::parse_duration)
    }

    /// Takes out `tls_ca`, `tls_cert` and `tls_key`. It does not open the files.
    pub fn take_tls_files(&mut self) -> Result<TlsFiles> {
        let authority = self.take("tls_ca");
        let identity = match (self.take("tls_cert"), self.take("tls_key")) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(Self::invalid("give both of `tls_cert` and `tls_key`, or neither")),
        };
        Ok(TlsFiles { authority, identity })
    }

    /// Reads a duration as people write it: `500ms`, `2m`, `1h 30m`, or a number of seconds.
    pub fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
        let text = text.trim().to_lowercase();
        let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
        humantime::parse_duration(&format!("{text}{unit}"))
    }

    /// Fails if an option is left that the backend did not take.
    pub fn finish(&self) -> Result<()> {
        let Some((name, _)) = self.options.first() else { return Ok(()) };
        let known = if self.known.is_empty() { "none".to_owned() } else { self.known.join(", ") };
        let name = if self.secret {
            "(is there an `&` in the password?)".to_owned()
        } else {
            format!("{name:?}")
        };
        Err(Self::invalid(format!("unknown option {name}; `{}` takes: {known}", self.scheme())))
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("StoreUrl").field("scheme", &self.scheme()).finish_non_exhaustive()
    }
}

/// The paths of the PEM files that a URL names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct TlsFiles {
    /// `tls_ca`: the authorities to trust, in place of the system's.
    pub authority: Option<String>,
    /// `tls_cert` and `tls_key`: the client's certificate and its private key.
    pub identity: Option<(String, String)>,
}

impl TlsFiles {
    /// Whether the URL names no file.
    pub fn is_empty(&self) -> bool {
        self.authority.is_none() && self.identity.is_none()
    }
}

/// A list of hosts is no standard URL, so it is taken apart before the parser sees it.
fn one_for_each_host(text: &str) -> Result<Vec<String>> {
    let Some((scheme, rest)) = text.split_once("://") else {
        return match text.contains(':') {
            true if text.contains('@') => {
                Err(StoreUrl::invalid("it must start with a scheme and `://`"))
            }
            true => Ok(vec![text.to_owned()]),
            false => Err(StoreUrl::invalid(
                "it must start with a scheme, such as `postgres://` or `memory:`",
            )),
        };
    };
    let (authority, tail) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    // Part of a password would otherwise be read, and reported, as a host, path or option.
    if authority.contains(':') && tail.contains('@') {
        return Err(StoreUrl::invalid(
            "it has an `@` after the host; percent-encode any of `/?#@` in a password or option",
        ));
    }
    let (user, hosts) = authority.split_at(authority.rfind('@').map_or(0, |at| at + 1));
    Ok(hosts.split(',').map(|host| format!("{scheme}://{user}{}{tail}", host.trim())).collect())
}

fn decode(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_are_read_as_people_write_them() {
        for (text, millis) in
            [("500ms", 500), (" 2M ", 120_000), ("30", 30_000), ("1.5", 1500), ("1m 1s", 61_000)]
        {
            assert_eq!(StoreUrl::parse_duration(text), Ok(Duration::from_millis(millis)), "{text}");
        }
        assert!(
            ["", "-1", "soon", "nan"].iter().all(|text| StoreUrl::parse_duration(text).is_err())
        );
    }

    #[test]
    fn a_certificate_and_its_key_go_together() {
        let files = |options| StoreUrl::parse(&format!("x://host?{options}"))?.take_tls_files();
        assert!(files("").is_ok_and(|files| files.is_empty()));
        let all = files("tls_ca=a&tls_cert=b&TLS_KEY=c").expect("three files");
        assert_eq!(
            (all.authority, all.identity),
            (Some("a".into()), Some(("b".into(), "c".into())))
        );
        assert!(files("tls_cert=b").is_err() && files("tls_key=c").is_err());
    }
}
