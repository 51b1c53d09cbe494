//! What can go wrong, and the exit code for each.

use std::io;

use fairlock::Error;

use crate::{output, stderr};

// These come from sysexits.h and from shells, so that they seldom clash with a command's own.
const NOTHING_TO_REVOKE: u8 = 1;
const USAGE: u8 = 64;
const STORE: u8 = 69;
pub const SYSTEM: u8 = 71;
pub const BUSY: u8 = 75;
pub const LOST: u8 = 76;
const CANNOT_RUN: u8 = 126;
const NOT_FOUND: u8 = 127;

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// A complete message of several lines, already printable.
    #[error("{0}")]
    Arguments(String),
    #[error(transparent)]
    Lock(#[from] Error),
    #[error("{0}")]
    NothingToRevoke(String),
    #[error("cannot run {program:?}: {source}")]
    Command { program: std::ffi::OsString, source: io::Error },
    #[error("cannot {action}: {source}")]
    System { action: &'static str, source: io::Error },
}

impl Failure {
    pub fn usage(problem: impl Into<String>) -> Self {
        Self::Lock(Error::Invalid(problem.into()))
    }

    /// For `map_err`, on a call to the operating system.
    pub fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { action, source: source.into() }
    }

    /// Prints the failure, and gives its exit code.
    pub fn report(&self) -> u8 {
        match self {
            Self::Arguments(message) => stderr::write(format!("{message}\n")),
            failure => output::say(failure),
        }
        self.code()
    }

    pub fn code(&self) -> u8 {
        match self {
            Self::Arguments(_)
            | Self::Lock(Error::Invalid(_) | Error::SizeMismatch { .. } | Error::Unsupported(_)) => {
                USAGE
            }
            Self::Lock(Error::Lost { .. }) => LOST,
            Self::Lock(_) => STORE,
            Self::NothingToRevoke(_) => NOTHING_TO_REVOKE,
            Self::Command { source, .. } if source.kind() == io::ErrorKind::NotFound => NOT_FOUND,
            Self::Command { .. } => CANNOT_RUN,
            Self::System { .. } => SYSTEM,
        }
    }
}
