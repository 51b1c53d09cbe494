//! Getting script calls to the right servers, and acknowledged by their replicas.
//!
//! The driver's cluster client is not used. A `WAIT` counts only the writes of its own connection,
//! and the quorum must be that of the very server that was written to. That client shares
//! connections, follows redirections and retries by itself, so it could show neither.

use std::{sync::Arc, sync::atomic::Ordering::Relaxed, time::Duration};

use futures_util::future::join_all;
use lock_core::{StoreError, store::micros};
use redis::{Cmd, ConnectionAddr, Pipeline, RedisError, Value};
use tokio::time::{Instant, timeout_at};

use crate::{
    config::Kind,
    connections::Connections,
    failure::{explain, replica, unreadable},
    primary::Primary,
    scripts::Script,
    topology::{Map, Node, Topology},
    wire::{self, Answer},
};

/// A redirection, a missing script there, and one to spare.
const ROUNDS: usize = 4;

/// One run of a script on one shard.
pub(crate) struct Call<'a> {
    pub script: &'static Script,
    pub shard: usize,
    pub keys: Vec<&'a str>,
    pub input: Vec<u8>,
    /// Whether replicas must acknowledge it.
    pub durable: bool,
}

/// Where a call goes next, and how.
#[derive(Clone, Copy)]
struct Route {
    call: usize,
    node: usize,
    asking: bool,
    with_source: bool,
}

/// One runtime's way to the servers.
pub(crate) struct Router {
    pub topology: Arc<Topology>,
    pub connections: Connections,
}

/// Acts on a visit that fails, or is dropped for its silence: the map may be out of date, and the
/// server's other connections are likely to be as dead.
struct Doubt<'a>(Option<(&'a Router, &'a ConnectionAddr)>);

impl Drop for Doubt<'_> {
    fn drop(&mut self) {
        if let Some((router, at)) = self.0 {
            router.topology.doubt();
            router.connections.close_idle(at);
        }
    }
}

impl Router {
    /// Gives each call's answer. Calls for one server share a round trip.
    pub async fn run(
        &self,
        calls: &[Call<'_>],
        timeout: Duration,
    ) -> Result<Vec<Result<Answer, StoreError>>, StoreError> {
        let started = Instant::now();
        let map = self.topology.map(&self.connections, timeout).await?;
        let route = |(call, Call { shard, .. }): (usize, &Call)| Route {
            call,
            node: map.owners[*shard],
            asking: false,
            with_source: false,
        };
        let mut routes: Vec<Route> = calls.iter().enumerate().map(route).collect();
        let mut answers: Vec<_> = calls.iter().map(|_| None).collect();
        for round in 1..=ROUNDS {
            routes.sort_by_key(|route| route.node);
            let visits: Vec<&[Route]> = routes.chunk_by(|a, b| a.node == b.node).collect();
            let (map, alone) = (&map, visits.len() == 1);
            let replies = join_all(visits.iter().map(|&routes| async move {
                let visit = self.visit(&map.primaries[routes[0].node], routes, calls, timeout);
                if alone {
                    return visit.await;
                }
                // Calls span servers only when connecting, or if the map has just changed. A silent
                // one must not cost the others their answers, so it is given up a little early.
                let visit = timeout_at(started + timeout * 7 / 8, visit).await;
                visit.unwrap_or_else(|_| Err(StoreError::silence(started.elapsed())))
            }));
            let mut again = Vec::new();
            for (routes, replies) in visits.iter().zip(replies.await) {
                let mut replies = replies.map(Vec::into_iter);
                for &route in *routes {
                    let reply = replies.as_mut().map(Iterator::next);
                    answers[route.call] = Some(match reply {
                        Ok(Some(Value::BulkString(bytes))) => {
                            self.accept(&calls[route.call], bytes)
                        }
                        Ok(Some(Value::ServerError(error))) => {
                            let error = RedisError::from(error);
                            let next = self.reroute(map, route, &error).filter(|_| round < ROUNDS);
                            if let Some(next) = next {
                                again.push(next);
                                continue;
                            }
                            let at = &map.primaries[route.node].address;
                            Err(explain(&self.topology.config, at, error))
                        }
                        Ok(_) => Err(unreadable()),
                        Err(error) => Err(error.clone()),
                    });
                }
            }
            routes = again;
            if routes.is_empty() {
                break;
            }
        }
        Ok(answers.into_iter().flatten().collect())
    }

    fn accept(&self, call: &Call, bytes: Vec<u8>) -> Result<Answer, StoreError> {
        let answer = Answer::new(bytes)?;
        self.topology.shards[call.shard].last_seen.store(answer.now, Relaxed);
        Ok(answer)
    }

    fn reroute(&self, map: &Map, route: Route, error: &RedisError) -> Option<Route> {
        let asking = match error.code()? {
            // EVAL caches the script too, and needs no right to SCRIPT LOAD.
            "NOSCRIPT" => return Some(Route { with_source: true, ..route }),
            code => code == "ASK",
        };
        self.topology.doubt();
        // A node that is no primary on the map has an unknown quorum, so it waits for the next map.
        let (name, _) = error.redirect_node()?;
        let node = map.primaries.iter().position(|node| node.names.iter().any(|n| n == name))?;
        Some(Route { node, asking, ..route })
    }

    /// Gives one value for each route.
    async fn visit(
        &self,
        node: &Node,
        routes: &[Route],
        calls: &[Call<'_>],
        timeout: Duration,
    ) -> Result<Vec<Value>, StoreError> {
        let (config, at) = (&self.topology.config, &node.address);
        let failed = |error| explain(config, at, error);
        let mut doubt = Doubt(Some((self, at)));
        let mut connection = self.connections.take(config, at, false).await.map_err(failed)?;
        let primary = match connection.primary {
            Some(primary) => primary,
            None => Box::pin(Primary::inspect(&mut connection, config, at)).await?,
        };
        connection.primary = Some(primary);

        let mut commands = Pipeline::with_capacity(routes.len() + 1);
        for (position, route) in routes.iter().enumerate() {
            if route.asking {
                commands.cmd("ASKING");
            }
            let with_source = route.with_source && position == 0;
            commands.add_command(self.command(&calls[route.call], with_source, node, primary));
        }
        let durable = routes.iter().any(|route| calls[route.call].durable);
        let quorum = if durable { node.quorum() } else { 0 };
        if quorum > 0 {
            commands.cmd("WAIT").arg(quorum).arg((micros(timeout) / 2000).max(1));
        }
        let mut values = connection.send(&commands).await.map_err(failed)?;

        let waited = values.pop_if(|_| quorum > 0);
        // Replies are matched by position. One that shifted would grant another shard's key.
        let mut is_call =
            routes.iter().flat_map(|route| route.asking.then_some(false).into_iter().chain([true]));
        values.retain(|_| is_call.next().unwrap_or(true));
        if values.len() != routes.len() {
            return Err(unreadable());
        }
        if values
            .iter()
            .any(|value| matches!(value, Value::ServerError(e) if e.code() == "READONLY"))
        {
            // The connection goes, because the server's name may lead elsewhere by now.
            return Err(replica(config, at));
        }
        self.connections.give_back(at, connection);
        doubt.0 = None;
        let applied = values.iter().any(|value| matches!(value, Value::BulkString(_)));
        if let Some(waited) = waited.filter(|_| applied) {
            check_quorum(node, waited).inspect_err(|_| self.topology.doubt())?;
        }
        Ok(values)
    }

    fn command(&self, call: &Call, with_source: bool, node: &Node, primary: Primary) -> Cmd {
        let (config, shard) = (&self.topology.config, &self.topology.shards[call.shard]);
        let known = wire::numbers(&[
            micros(config.max_lease),
            config.restart_wait.into(),
            node.replicas as u64,
            primary.id,
            primary.since,
            primary.replicas,
            shard.last_seen.load(Relaxed),
            (matches!(config.kind, Kind::Sentinel { .. }) && config.replicas.is_none()).into(),
        ]);
        let bytes = call.input.len() + call.keys.iter().map(|key| key.len()).sum::<usize>();
        let mut command = Cmd::with_capacity(call.keys.len() + 8, bytes + 256);
        match with_source {
            true => command.arg("EVAL").arg(call.script.source),
            false => command.arg("EVALSHA").arg(&*call.script.hash),
        };
        command.arg("2").arg(&shard.names).arg(known).arg(&call.input).arg("\0").arg(&call.keys);
        command
    }
}

fn check_quorum(node: &Node, waited: Value) -> Result<(), StoreError> {
    let Node { address, replicas, .. } = node;
    let problem = match redis::from_redis_value::<usize>(waited.clone()) {
        Ok(count) if count >= node.quorum() => return Ok(()),
        Ok(count) => format!(
            "{count} of its {replicas} replicas acknowledged the write, and {} must",
            node.quorum()
        ),
        // A server that is demoted ends its WAITs with an error, as does one that forbids them.
        Err(_) => format!("WAIT gave {waited:?}"),
    };
    Err(StoreError::transient(format!(
        "Redis at {address} cannot show that it is still the primary: {problem}"
    )))
}
