//! Writing to standard output and standard error, which may be closed or be a terminal.

use std::{
    fmt::Display,
    io::{self, Write},
};

use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::{
    filter::filter_fn,
    fmt::format::{DefaultFields, FormatFields, Writer},
    layer::{Context, Layer, SubscriberExt},
};

use crate::{failure::Failure, stderr};

/// Writes a result to standard output. A reader that has gone, as `head` does, is no failure.
pub fn print(result: impl AsRef<[u8]>) -> Result<(), Failure> {
    let mut stdout = io::stdout();
    match stdout.write_all(result.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.map_err(Failure::system("write the output")),
    }
}

/// Writes one line to standard error.
pub fn say(message: impl Display) {
    stderr::write(format!("fairlock: {}\n", printable(&message.to_string())));
}

/// Whether a terminal would act on a character, or reorder the text around it.
pub fn is_unprintable(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Escapes text that came from a user or from the store.
pub fn printable(text: &str) -> String {
    let shown = |c: char| if is_unprintable(c) { c.escape_default().to_string() } else { c.into() };
    text.chars().map(shown).collect()
}

/// Shows the library's warnings, such as why a grant is withheld.
pub fn show_warnings() {
    let wanted = |event: &Metadata<'_>| {
        // The event with a `held` field tells of a loss, which `run` reports in its own words.
        *event.level() <= Level::WARN
            && event.target().starts_with("lock_")
            && event.fields().field("held").is_none()
    };
    let subscriber = tracing_subscriber::registry().with(Warnings.with_filter(filter_fn(wanted)));
    tracing::subscriber::set_global_default(subscriber).ok();
}

struct Warnings;

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut text = String::new();
        if DefaultFields::new().format_fields(Writer::new(&mut text), event).is_ok() {
            say(format_args!("warning: {text}"));
        }
    }
}
