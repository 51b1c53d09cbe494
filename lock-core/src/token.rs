use std::fmt;

use serde::{Deserialize, Serialize};

/// A fencing token. Each exclusive grant's token is above every earlier grant's for that key.
///
/// Tokens are not consecutive. Pass one along with each write, and have the resource refuse a
/// token below the highest that it has seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Token(u64);

impl Token {
    /// Wraps a number that a store issued.
    pub const fn new(value: u64) -> Self {
        Self(value)
    }

    /// The token as a number. Every token that a store issues also fits an `i64`.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl From<u64> for Token {
    fn from(value: u64) -> Self {
        Self(value)
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}
