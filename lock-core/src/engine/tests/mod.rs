//! Each layer below the driver on its own, with no runtime. Times are in milliseconds.

mod client;
mod key;
mod lease;
mod ticket;

use std::time::Duration;

use super::{
    ticket::{Origin, Plan},
    time::Time,
};
use crate::{
    Mode, StoreError, Token,
    store::{Outcome, Waiting},
};

const LEASE: u64 = 960;

fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

fn at(millis: u64) -> Time {
    Time::ZERO + ms(millis)
}

/// An exclusive request with no limits.
fn plan() -> Plan {
    Plan {
        origin: Origin::Fresh,
        mode: Mode::Exclusive,
        label: "".into(),
        lease: ms(LEASE),
        is_try: false,
        timeout: Duration::MAX,
        expiry: Duration::MAX,
        min_hold: Duration::ZERO,
        hands_over: true,
    }
}

fn granted(token: u64) -> Outcome {
    Outcome::Granted(Token::new(token))
}

/// Directly behind the token before it.
fn waiting(token: u64) -> Outcome {
    let follows = Some(Token::new(token - 1));
    Outcome::Waiting(Waiting { follows, ..Waiting::new(Token::new(token), ms(LEASE)) })
}

fn failure() -> StoreError {
    StoreError::transient("connection reset")
}
