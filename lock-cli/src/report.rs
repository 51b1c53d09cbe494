//! Queues as a table or as JSON.

use std::{io::Write, time::Duration};

use fairlock::{KeyStatus, Mode, TicketStatus, Token};
use serde::Serialize;
use tabwriter::TabWriter;

use crate::output::{is_unprintable, printable};

#[derive(Serialize)]
pub struct Key<'a> {
    key: &'a str,
    holders: Vec<Ticket<'a>>,
    waiters: Vec<Ticket<'a>>,
}

#[derive(Serialize)]
struct Ticket<'a> {
    token: Token,
    #[serde(flatten)]
    mode: Mode,
    host: &'a str,
    pid: u32,
    metadata: &'a str,
    age_ms: u128,
    lease_left_ms: u128,
    revoked: bool,
}

impl<'a> From<&'a KeyStatus> for Key<'a> {
    fn from(status: &'a KeyStatus) -> Self {
        let ticket = |ticket: &'a TicketStatus| Ticket {
            token: ticket.token,
            mode: ticket.mode,
            host: &ticket.host,
            pid: ticket.pid,
            metadata: &ticket.metadata,
            age_ms: ticket.age.as_millis(),
            lease_left_ms: ticket.lease_left.as_millis(),
            revoked: ticket.revoked,
        };
        Self {
            key: &status.key,
            holders: status.holders.iter().map(ticket).collect(),
            waiters: status.waiters.iter().map(ticket).collect(),
        }
    }
}

pub fn json(value: &impl Serialize) -> String {
    let json = serde_json::to_string_pretty(value).expect("a report has only text and numbers");
    // JSON lets the control characters above U+001F through, and terminals act on some of them.
    let shown = |c: char| match is_unprintable(c) && c != '\n' {
        true => format!("\\u{:04x}", u32::from(c)),
        false => c.into(),
    };
    json.chars().chain(['\n']).map(shown).collect()
}

pub fn table(keys: &[KeyStatus]) -> String {
    let mut cells = "KEY\tSTATE\tMODE\tTOKEN\tHOST\tPID\tAGE\tLEASE LEFT\tMETADATA\n".to_owned();
    for status in keys {
        let holders = status.holders.iter().map(|ticket| ("holding".to_owned(), ticket));
        let waiters = (1..).map(|place| format!("waiting #{place}")).zip(&status.waiters);
        for (state, ticket) in holders.chain(waiters) {
            cells += &row(&status.key, &state, ticket);
        }
    }
    let mut table = TabWriter::new(Vec::new());
    table.write_all(cells.as_bytes()).expect("memory takes any write");
    let table = table.into_inner().expect("memory takes any write");
    String::from_utf8_lossy(&table).lines().map(|line| format!("{}\n", line.trim_end())).collect()
}

fn row(key: &str, state: &str, ticket: &TicketStatus) -> String {
    let mode = match ticket.mode {
        Mode::Exclusive => "exclusive".to_owned(),
        Mode::Shared => "shared".to_owned(),
        mode => format!("{} of {}", mode.weight(), mode.capacity()),
    };
    let cells = [
        printable(key),
        if ticket.revoked { "revoked" } else { state }.to_owned(),
        mode,
        ticket.token.to_string(),
        printable(&ticket.host),
        ticket.pid.to_string(),
        roughly(ticket.age),
        roughly(ticket.lease_left),
        printable(&ticket.metadata),
    ];
    cells.join("\t") + "\n"
}

/// A duration in whole seconds or, below one second, in milliseconds.
pub fn roughly(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.subsec_millis()),
        seconds => humantime::format_duration(Duration::from_secs(seconds)).to_string(),
    }
}
