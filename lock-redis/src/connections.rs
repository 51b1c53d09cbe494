//! Connections that each serve one call at a time, so that a WAIT holds up nobody else.

use parking_lot::Mutex;
use redis::{
    AsyncConnectionConfig, ConnectionAddr, Pipeline, RedisResult, Value, aio::MultiplexedConnection,
};

use crate::{RedisConfig, primary::Primary};

/// The idle connections of one runtime. The callers' own limits bound their number.
#[derive(Default)]
pub(crate) struct Connections(Mutex<Vec<(ConnectionAddr, Connection)>>);

pub(crate) struct Connection {
    driver: MultiplexedConnection,
    /// Set once the server has been found fit to hold locks.
    pub primary: Option<Primary>,
}

impl Connection {
    /// Gives one value for each command. A server's error is such a value.
    pub async fn send(&mut self, commands: &Pipeline) -> RedisResult<Vec<Value>> {
        self.driver.send_packed_commands(commands, 0, commands.len()).await
    }
}

/// A connection in use. Unless it is given back it is closed, along with the idle ones to the same
/// server, which are likely to be as dead.
pub(crate) struct Loan<'a> {
    pool: &'a Connections,
    address: &'a ConnectionAddr,
    connection: Option<Connection>,
}

impl Connections {
    pub async fn lend<'a>(
        &'a self,
        config: &RedisConfig,
        address: &'a ConnectionAddr,
        sentinel: bool,
    ) -> RedisResult<Loan<'a>> {
        let idle = self.0.lock().extract_if(.., |(to, _)| to == address).next();
        let connection = match idle {
            Some((_, connection)) => connection,
            None => {
                // Every caller has a deadline of its own.
                let patient = AsyncConnectionConfig::new()
                    .set_connection_timeout(None)
                    .set_response_timeout(None);
                let client = config.client(address, sentinel)?;
                let driver = client.get_multiplexed_async_connection_with_config(&patient);
                Connection { driver: Box::pin(driver).await?, primary: None }
            }
        };
        Ok(Loan { pool: self, address, connection: Some(connection) })
    }
}

impl Loan<'_> {
    pub fn connection(&mut self) -> &mut Connection {
        self.connection.as_mut().expect("a loan has its connection until it ends")
    }

    pub fn give_back(mut self) {
        self.pool.0.lock().extend(self.connection.take().map(|idle| (self.address.clone(), idle)));
    }
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        if self.connection.is_some() {
            self.pool.0.lock().retain(|(to, _)| to != self.address);
        }
    }
}
