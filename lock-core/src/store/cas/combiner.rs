//! Putting the reads or writes of many keys into one call.
//!
//! Each key stays a batch of its own, so one that is backing off holds up no other.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::{sync::oneshot, task::yield_now};

use crate::StoreError;

type Answer<A> = Result<A, StoreError>;

pub(super) struct Combiner<Q, A>(Mutex<Waiting<Q, A>>);

struct Waiting<Q, A> {
    serial: u64,
    questions: BTreeMap<u64, (Q, oneshot::Sender<Answer<A>>)>,
}

impl<Q, A> Combiner<Q, A> {
    pub fn new() -> Self {
        Self(Mutex::new(Waiting { serial: 0, questions: BTreeMap::new() }))
    }

    /// Asks `question` in one `call` with up to `most` that are asked at the same moment.
    pub async fn ask<F: Future<Output = Vec<Answer<A>>>>(
        &self,
        question: Q,
        most: usize,
        call: impl FnOnce(Vec<Q>) -> F,
    ) -> Answer<A> {
        let (answer, answered) = oneshot::channel();
        let own = {
            let Waiting { serial, questions } = &mut *self.0.lock();
            *serial += 1;
            questions.insert(*serial, (question, answer));
            *serial
        };
        // The others that are ready get their turn, and the first to come back calls for all.
        yield_now().await;
        let (questions, askers): (Vec<_>, Vec<_>) = {
            let questions = &mut self.0.lock().questions;
            let own = questions.remove(&own);
            let room = if own.is_some() { most - 1 } else { 0 };
            let others = std::iter::from_fn(|| questions.pop_first()).map(|(_, other)| other);
            own.into_iter().chain(others.filter(|(_, to)| !to.is_closed()).take(room)).unzip()
        };
        if !questions.is_empty() {
            let answers = call(questions).await;
            // Answers are matched by position. One that shifted would be another key's.
            if answers.len() == askers.len() {
                askers.into_iter().zip(answers).for_each(|(to, answer)| drop(to.send(answer)));
            } else {
                let unfit = StoreError::permanent("the store left keys unanswered");
                askers.into_iter().for_each(|to| drop(to.send(Err(unfit.clone()))));
            }
        }
        let cut_short = |_| Err(StoreError::transient("a call for several keys timed out"));
        answered.await.unwrap_or_else(cut_short)
    }
}
