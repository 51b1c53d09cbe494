use std::fmt;

use lock_core::{Backend, Result, StoreUrl};
use sqlx::{ConnectOptions, PgPool, postgres::PgConnectOptions};

use crate::schema::Schema;

/// The URL options that sqlx reads. It would only log any other, value and all.
const DRIVER_OPTIONS: [&str; 17] = [
    "sslmode",
    "ssl-mode",
    "sslrootcert",
    "ssl-root-cert",
    "ssl-ca",
    "sslcert",
    "ssl-cert",
    "sslkey",
    "ssl-key",
    "statement-cache-capacity",
    "host",
    "hostaddr",
    "port",
    "dbname",
    "user",
    "password",
    "application_name",
];

/// Where the locks are kept.
#[derive(Clone)]
#[must_use]
pub struct PostgresConfig {
    pub(crate) options: PgConnectOptions,
    pub(crate) schema: Schema,
    pub(crate) listen: bool,
}

impl PostgresConfig {
    /// The schema `fairlock` on the server that `options` lead to.
    pub fn new(options: PgConnectOptions) -> Self {
        // PgBouncer refuses extra_float_digits, and statements would put metadata in the log.
        let options = options.extra_float_digits(None).disable_statement_logging();
        Self { options, schema: Schema::default(), listen: true }
    }

    /// The schema `fairlock` on a pool's server.
    pub fn from_pool(pool: &PgPool) -> Self {
        Self::new((*pool.connect_options()).clone())
    }

    /// Reads a `postgres://` or `postgresql://` URL. Beside sqlx's options it takes `schema=NAME`
    /// and `listen=false`.
    pub fn from_url(url: &str) -> Result<Self> {
        let mut url = StoreUrl::parse(url)?;
        url.expect_scheme(Self::SCHEMES)?;
        let Ok([mut plain]) = <[_; 1]>::try_from(url.per_host().collect::<Vec<_>>()) else {
            return Err(StoreUrl::invalid("PostgreSQL takes one host, the primary"));
        };
        let (schema, listen) = (url.take("schema"), url.take_bool("listen")?);
        for name in DRIVER_OPTIONS.into_iter().chain(["options"]) {
            if let Some(value) = url.take(name) {
                plain.query_pairs_mut().append_pair(name, &value);
            }
        }
        url.finish()?;
        let options = PgConnectOptions::from_url(&plain).map_err(StoreUrl::invalid)?;
        let config = Self::new(options).listen(listen.unwrap_or(true));
        schema.map_or(Ok(config.clone()), |name| config.schema(&name))
    }

    /// Keeps the locks in another schema. Clients exclude each other only within one.
    ///
    /// # Errors
    /// [`Error::Invalid`](lock_core::Error::Invalid) unless the name is 1 to 63 bytes without `$`
    /// or control characters.
    pub fn schema(mut self, name: &str) -> Result<Self> {
        self.schema = Schema::new(name)?;
        Ok(self)
    }

    /// With `false`, waiters poll and never try `LISTEN`. A client also polls, without this, when
    /// it finds that notifications do not arrive, as behind a transaction pooler.
    pub fn listen(mut self, listen: bool) -> Self {
        self.listen = listen;
        self
    }

    /// The statements that create the schema, for a migration tool. Run them in one transaction.
    pub fn ddl(&self) -> String {
        self.schema.ddl()
    }
}

impl fmt::Debug for PostgresConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PostgresConfig")
            .field("host", &self.options.get_host())
            .field("schema", &self.schema)
            .finish_non_exhaustive()
    }
}
