//! `status`, `list` and `revoke`.

use fairlock::{DistributedLock, LockExt, Token, limits};

use crate::{args::Format, failure::Failure, output::print, report, store::Store};

pub async fn status(store: &Store, key: &str, format: Format) -> Result<(), Failure> {
    limits::check_key(key)?;
    let status = store.ask(async |locks| locks.status(key).await).await?;
    print(match format.json {
        true => report::json(&report::Key::from(&status)),
        false if status.is_free() => format!("key {key:?} is free\n"),
        false => report::table(&[status]),
    })
}

pub async fn list(store: &Store, prefix: &str, format: Format) -> Result<(), Failure> {
    limits::check_prefix(prefix)?;
    let keys = store.ask(async |locks| locks.list(prefix).await).await?;
    print(match format.json {
        true => report::json(&keys.iter().map(report::Key::from).collect::<Vec<_>>()),
        false if !keys.is_empty() => report::table(&keys),
        false if prefix.is_empty() => "no key is in use\n".to_owned(),
        false => format!("no key that starts with {prefix:?} is in use\n"),
    })
}

pub async fn revoke(store: &Store, key: &str, token: Option<u64>) -> Result<(), Failure> {
    limits::check_key(key)?;
    let revoked = store.ask(async |locks| match token.map(Token::new) {
        Some(token) => Ok(Vec::from_iter(locks.revoke(key, token).await?.then_some(token))),
        None => locks.revoke_holders(key).await,
    });
    let revoked = revoked.await?;
    if revoked.is_empty() {
        return Err(Failure::NothingToRevoke(match token {
            Some(token) => format!("key {key:?} has no holder or waiter with token {token}"),
            None => format!("key {key:?} has no holder"),
        }));
    }
    let lines = revoked.iter().map(|token| format!("revoked token {token} on key {key:?}\n"));
    print(lines.collect::<String>())
}
