//! The conformance suite on PostgreSQL, directly and through PgBouncer.

mod formats;
mod own;
mod pooler;
mod stored;
mod tls;

use conformance_tests::{Server, Suite};
use lock_postgres::PostgresConfig;

fn server(stem: &str) -> Option<Server> {
    Server::from_env(stem, PostgresConfig::from_url).map(|server| server.inspected(stored::rows))
}

fn main() {
    conformance_tests::count_allocations!();
    let direct = server("FAIRLOCK_POSTGRES").map(|server| server.wakeups_after("LISTEN"));
    let encrypted = server("FAIRLOCK_POSTGRES_TLS").filter(|_| cfg!(feature = "tls"));
    conformance_tests::run([
        formats::add_to(own::add_to(Suite::optional("postgres", direct))),
        pooler::add_to(Suite::optional("pgbouncer", server("FAIRLOCK_PGBOUNCER"))),
        tls::add_to(Suite::optional("encrypted", encrypted).cleared()),
    ]);
}
