//! The scripts against lock-core's [`Queue`], on random batches and the server's own time.

use std::{collections::HashMap, sync::Arc, time::Duration};

use fastrand::Rng;
use lock_core::{
    Token,
    store::{ClientId, Join, KeyOps, Now, Op, Outcome, Queue, TicketId},
};

use crate::{
    RedisConfig, connections::Connections, router::Router, store::apply_call, topology::Topology,
};

/// The reference's token for each that the server issued. The numbers differ.
type Tokens = HashMap<Token, Token>;

/// One operation, for the server and for the reference. `variety` limits the kinds.
fn random_op(random: &mut Rng, variety: u8, ids: u64, queue: &Queue, tokens: &Tokens) -> [Op; 2] {
    let tickets: Vec<_> = queue.tickets().collect();
    let ticket = if random.bool() { tickets.first() } else { random.choice(&tickets) };
    let any = TicketId(1, random.u64(..ids));
    // No client has an ownerless id.
    let id = ticket
        .filter(|ticket| ticket.id.0 != 0 && random.u8(..8) > 0)
        .map_or(any, |ticket| ticket.id);
    let pair = tokens.iter().find(|(_, ours)| ticket.is_some_and(|t| t.token == **ours));
    let pair = pair.map_or([Token::new(1); 2], |(&theirs, &ours)| [theirs, ours]);
    let longest = if random.u8(..10) == 0 { 10 } else { 500 };
    let lease = Duration::from_millis(random.u64(1..longest));
    let (kind, named, only_if_free) = (random.u8(..variety), random.bool(), random.u8(..5) == 0);
    let capacity = if variety > 12 && random.u8(..20) == 0 { 4 } else { 3 };
    let weight = if variety > 12 { random.u32(1..=3) } else { 3 };
    pair.map(|token| match kind {
        0..=3 => {
            let mut join = Join::new(any, lock_core::Mode::of(weight, capacity), lease);
            join.only_if_free = only_if_free;
            Op::Join(join)
        }
        4..=6 => Op::Leave { id, token: named.then_some(token), durable: false },
        7 => Op::Renew { id, token: named.then_some(token), lease, min_hold: Duration::ZERO },
        8 => Op::Check { id, token },
        9 => Op::Renew { id, token: None, lease, min_hold: lease / 2 },
        10 => Op::Revoke { token },
        _ => Op::Transfer { from: id, to: any, token, lease },
    })
}

#[tokio::test]
#[ignore = "needs FAIRLOCK_REDIS_URL"]
async fn scripts_match_the_reference() {
    let url = std::env::var("FAIRLOCK_REDIS_URL").expect("a server");
    let config = RedisConfig::from_url(&url).unwrap().prefix("fairlock-reference").unwrap();
    let topology = Arc::new(Topology::new(config.restart_wait(false)));
    let router = Router { topology, connections: Connections::default() };
    for _ in 0..300 {
        let seed = fastrand::u64(..);
        let (mut random, mut queue, mut tokens) =
            (Rng::with_seed(seed), Queue::default(), Tokens::new());
        let variety = random.choice([7, 9, 9, 12, 13]).unwrap();
        let ids = random.choice([6, 1 << 40]).unwrap();
        let most_ops = random.choice([4, 4, 12]).unwrap();
        for _ in 0..100 {
            let steps = 0..random.usize(1..most_ops);
            let ops = steps.map(|_| random_op(&mut random, variety, ids, &queue, &tokens).into());
            let (ops, our_ops): (Vec<_>, Vec<_>) = ops.unzip();
            let key = KeyOps { key: seed.to_string().into(), ops };
            let call = apply_call(ClientId(1), 0, &[&key]);
            let mut answer =
                router.run(&[call], Duration::from_secs(10)).await.unwrap().remove(0).unwrap();
            let expected =
                queue.apply(ClientId(1), &our_ops, Now::exactly(answer.now), &mut Vec::new());
            for ours in expected {
                let theirs = answer.outcome().unwrap();
                let context = format!("{theirs:?} for {ours:?} in {our_ops:?}, leaving {queue:?}");
                let Some((token, our_token)) = theirs.token().zip(ours.token()) else {
                    assert_eq!(theirs, ours, "{context}");
                    continue;
                };
                assert_eq!(*tokens.entry(token).or_insert(our_token), our_token, "{context}");
                // Nothing is promised of a ticket that left in the same batch.
                if queue.tickets().any(|ticket| ticket.token == our_token) {
                    let granted = |outcome: &Outcome| matches!(outcome, Outcome::Granted(_));
                    assert_eq!(granted(&theirs), granted(&ours), "{context}");
                }
                if let Outcome::Waiting(waiting) = theirs {
                    let ahead = || queue.tickets().filter(|ticket| ticket.token < our_token);
                    let follows = waiting.follows.map(|token| tokens[&token]);
                    assert!(ahead().all(|t| follows.is_none_or(|f| t.token <= f)), "{context}");
                    let recheck = answer.now + lock_core::store::micros(waiting.recheck);
                    assert!(ahead().all(|ticket| recheck <= ticket.deadline), "{context}");
                }
            }
        }
    }
}
