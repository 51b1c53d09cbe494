//! Plays one schedule.

use std::{panic::resume_unwind, sync::Arc};

use futures_util::future::join_all;
use lock_core::{
    Error, Loss,
    engine::{Engine, Setup},
    prelude::*,
    store::Cas,
};
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Handle},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};

use crate::{
    actor::{Actor, KEYS},
    host::{Process, ms},
    monitor::Monitor,
    network::Link,
    schedule::{CALM, ClientPlan, LEASE, Schedule, StoreKind, Trouble},
    stores::{BatchStore, Node, Server},
};

/// Far longer than all the holds and leases of a schedule, one after another.
const DRAINED: u64 = 300 * LEASE;
/// Above the longest that a client waits for a batch before it sends it again.
const LONGEST_TIMEOUT: u64 = 8000;

/// Gives the number of grants, and of guards that were lost.
pub fn play(kind: StoreKind, schedule: &Schedule) -> (u64, u64) {
    let runtime = Builder::new_current_thread().enable_time().start_paused(true).build();
    runtime.expect("a runtime").block_on(async {
        let server = Server::new();
        let monitor = Arc::new(Mutex::new(Monitor::new(server.clone())));
        let mut random = fastrand::Rng::with_seed(schedule.seed);
        let crash = schedule.store_crash.filter(|_| kind == StoreKind::Batch);
        let clients = schedule.clients.iter().map(|plan| {
            let actor = connect(kind, plan, &server, &monitor, random.fork());
            live(actor, plan, crash.is_none())
        });
        let crash = async {
            let Some(at) = crash else { return };
            sleep(ms(at)).await;
            server.crash();
        };
        let ended =
            timeout(ms(DRAINED), async { tokio::join!(biased; join_all(clients), crash).0 }).await;
        let crashed = ended.expect("once the faults stop, every request ends");

        // A late copy of a join can arrive two leases after the calm, and be kept for a few more.
        sleep(ms(CALM + 8 * LEASE)).await;
        for key in KEYS {
            let mut tickets = server.tickets(key);
            tickets.retain(|ticket| ticket.deadline > server.now());
            assert_eq!(tickets, [], "nothing accumulates: the store drains");
        }
        for (process, tasks) in crashed.into_iter().flatten() {
            tasks.iter().for_each(JoinHandle::abort);
            process.resume();
        }
        sleep(ms(4 * LEASE)).await;
        assert_eq!(
            Handle::current().metrics().num_alive_tasks(),
            0,
            "nothing accumulates: tasks end"
        );
        let monitor = monitor.lock();
        (monitor.grants, monitor.losses)
    })
}

fn connect(
    kind: StoreKind,
    plan: &ClientPlan,
    server: &Server,
    monitor: &Arc<Mutex<Monitor>>,
    mut random: fastrand::Rng,
) -> Actor {
    let most_drift = if kind == StoreKind::Batch { 0.05 } else { 0.019 };
    let (process, now) =
        (Process::new(1.0 + plan.drift * most_drift, random.u64(..)), Instant::now());
    let partition = match plan.trouble {
        Some((at, Trouble::Partition(lasting))) => Some(now + ms(at)..now + ms(at + lasting)),
        _ => None,
    };
    let random = Arc::new(Mutex::new(random));
    let link = Link { lossiness: plan.lossiness, calm: now + ms(CALM), partition, random };
    let (host, server) = (Arc::new(process.clone()), server.clone());
    let setup = match kind {
        StoreKind::Batch => {
            Setup::new(BatchStore { server: server.clone(), link, process: process.clone() })
        }
        StoreKind::CompareAndSet => {
            Setup::new(Cas::on(Node { server: server.clone(), link: Some(link) }, host.clone()))
        }
    };
    let locks = Engine::new(setup.host(host));
    let (healthy, pushed) = (plan.is_healthy(), kind == StoreKind::Batch);
    Actor { locks, process, healthy, pushed, server, monitor: monitor.clone() }
}

/// Runs one client to its end, or gives back its process and tasks if it crashed.
async fn live(
    actor: Actor,
    plan: &ClientPlan,
    store_keeps_leaves: bool,
) -> Option<(Process, Vec<JoinHandle<()>>)> {
    let start = |actions: &Vec<_>| actor.process.run(actor.clone().run(actions.clone()));
    let tasks: Vec<_> = plan.tasks.iter().map(start).collect();
    if let Some((at, trouble @ (Trouble::Pause(_) | Trouble::Crash))) = plan.trouble {
        sleep(ms(at)).await;
        actor.process.pause();
        let Trouble::Pause(lasting) = trouble else { return Some((actor.process, tasks)) };
        let guards = actor.monitor.lock().guards_of(&actor.process);
        let outlasted = guards
            .into_iter()
            .filter(|guard| actor.process.really(guard.valid_for()) < ms(lasting));
        let outlasted: Vec<_> = outlasted.map(|guard| Arc::downgrade(&guard)).collect();
        sleep(ms(lasting)).await;
        actor.process.resume();
        sleep(ms(1)).await;
        let revived =
            outlasted.iter().filter_map(|guard| guard.upgrade()).any(|guard| guard.is_held());
        assert!(!revived, "a guard whose time passed in a pause is lost for good");
    }
    for ended in join_all(tasks).await {
        ended.unwrap_or_else(|error| resume_unwind(error.into_panic()));
    }
    if actor.healthy && store_keeps_leaves && !plan.may_keep() {
        sleep(ms(LEASE / 2)).await;
        let own = |ticket: &lock_core::store::Ticket| ticket.client == actor.locks.client();
        let tickets = KEYS.iter().flat_map(|key| actor.server.tickets(key)).filter(own);
        let left: Vec<_> = tickets.filter(|ticket| ticket.deadline > actor.server.now()).collect();
        assert!(left.is_empty(), "drop cleans up: {left:?} stayed");
    }
    if !actor.healthy {
        sleep(ms(CALM + LONGEST_TIMEOUT)).await;
        let request = Request::new(KEYS[0]).lease(ms(LEASE));
        let recovered = actor.locks.lock(request).await;
        let revoked = matches!(recovered, Err(Error::Lost { loss: Loss::Revoked, .. }));
        assert!(
            recovered.is_ok() || revoked,
            "once the faults stop, a client works: {recovered:?}"
        );
    }
    None
}
