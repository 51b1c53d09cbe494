//! Turning cases into named tests.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
    time::Duration,
};

use libtest_mimic::{Arguments, Trial};
use lock_core::BoxFuture;
use parking_lot::RwLock;

use crate::{Case, Fixture, Need, cases, heap, worker};

/// Cases mostly wait, so more of them run at once than there are cores.
const THREADS: usize = 6;

/// Held for writing by a case that must have the server to itself.
static SERVER: RwLock<()> = RwLock::new(());

type Body = Arc<dyn Fn(Case) -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Clone)]
pub(crate) struct Spec {
    pub name: String,
    pub needs: &'static [Need],
    pub pace: Pace,
    pub body: Body,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pace {
    /// Runs beside other cases.
    Together,
    /// Loads or breaks the server.
    Alone,
    /// Runs alone, and only when asked for.
    Soak,
}

impl Spec {
    pub fn new<F: Future<Output = ()> + Send + 'static>(
        name: &str,
        needs: &'static [Need],
        pace: Pace,
        body: impl Fn(Case) -> F + Send + Sync + 'static,
    ) -> Self {
        Self {
            name: name.to_owned(),
            needs,
            pace,
            body: Arc::new(move |case| Box::pin(body(case))),
        }
    }
}

/// The cases for one fixture.
#[must_use]
pub struct Suite {
    name: String,
    fixture: Option<Arc<dyn Fixture>>,
    specs: Vec<Spec>,
}

impl Suite {
    /// Every case, under `name::`.
    pub fn new(name: &str, fixture: impl Fixture) -> Self {
        Self::optional(name, Some(fixture))
    }

    /// Without a fixture, as when no server is configured, the cases show as ignored. They fail if
    /// they are run all the same.
    pub fn optional(name: &str, fixture: Option<impl Fixture>) -> Self {
        let fixture = fixture.map(|fixture| Arc::new(fixture) as _);
        Self { name: name.to_owned(), fixture, specs: cases::all() }
    }

    /// Leaves out the cases so far, for a fixture that suits only those added next.
    pub fn cleared(mut self) -> Self {
        self.specs.clear();
        self
    }

    /// Adds a case of the backend's own, which fails by panicking.
    pub fn with<F: Future<Output = ()> + Send + 'static>(
        mut self,
        name: &str,
        case: impl Fn(Case) -> F + Send + Sync + 'static,
    ) -> Self {
        self.specs.push(Spec::new(name, &[], Pace::Together, case));
        self
    }

    /// Adds a case that disturbs the server, so that no other runs beside it.
    pub fn with_alone<F: Future<Output = ()> + Send + 'static>(
        mut self,
        name: &str,
        case: impl Fn(Case) -> F + Send + Sync + 'static,
    ) -> Self {
        self.specs.push(Spec::new(name, &[], Pace::Alone, case));
        self
    }

    /// Runs one case, such as `fifo::waiters_are_granted_in_order`, outside any test harness.
    ///
    /// # Errors
    /// What happened, and the seed.
    pub fn run_case(&self, name: &str) -> Result<(), String> {
        let spec = self.specs.iter().find(|spec| spec.name == name);
        run_spec(&self.name, self.fixture.clone(), spec.ok_or(format!("no case is called {name}"))?)
    }

    fn trials(self) -> impl Iterator<Item = (bool, Trial)> {
        self.specs.into_iter().map(move |spec| {
            let (suite, fixture, pace) = (self.name.clone(), self.fixture.clone(), spec.pace);
            let served = fixture.as_ref().is_some_and(|fixture| {
                spec.needs.iter().all(|&need| match need {
                    Need::CountedAllocations => heap::allocated().is_some(),
                    _ => fixture.offers(need),
                })
            });
            let wanted = pace != Pace::Soak || std::env::var_os("FAIRLOCK_SOAK").is_some();
            let trial = Trial::test(format!("{suite}::{}", spec.name), move || {
                let _together = (pace == Pace::Together).then(|| SERVER.read());
                let _alone = (pace != Pace::Together).then(|| SERVER.write());
                Ok(run_spec(&suite, fixture, &spec)?)
            });
            (pace != Pace::Together, trial.with_ignored_flag(!(served && wanted)))
        })
    }
}

fn run_spec(suite: &str, fixture: Option<Arc<dyn Fixture>>, spec: &Spec) -> Result<(), String> {
    let fixture = fixture.ok_or(format!("no server is configured for {suite}"))?;
    let seed = match std::env::var("FAIRLOCK_SEED") {
        Ok(seed) => seed.trim().parse().map_err(|error| format!("FAIRLOCK_SEED: {error}"))?,
        Err(_) => fastrand::u64(..),
    };
    let limit = match spec.pace {
        Pace::Soak => Duration::from_secs(4 * 3600),
        _ => Duration::from_secs(300),
    };
    let body = (spec.body)(Case::new(suite, fixture, seed));
    let ended = catch_unwind(AssertUnwindSafe(|| {
        runtime().block_on(async { tokio::time::timeout(limit, body).await })
    }));
    let problem = match ended {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(_)) => format!("the case was still running after {limit:?}"),
        Err(panic) => match panic.downcast::<String>() {
            Ok(message) => *message,
            Err(panic) => panic.downcast_ref::<&str>().unwrap_or(&"it panicked").to_string(),
        },
    };
    Err(format!("{problem}\nrepeat with FAIRLOCK_SEED={seed}"))
}

fn runtime() -> tokio::runtime::Runtime {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(2).enable_all().build().expect("a runtime can be built")
}

/// Runs the suites as this program's tests, with the usual command line, and exits.
pub fn run(suites: impl IntoIterator<Item = Suite>) -> ! {
    if let Some((name, job)) = worker::assignment() {
        let fixture = suites.into_iter().find(|suite| suite.name == name).and_then(|s| s.fixture);
        runtime().block_on(job.run(fixture.expect("a worker has its parent's suites")));
        std::process::exit(0);
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(THREADS);
    let mut trials: Vec<_> = suites.into_iter().flat_map(Suite::trials).collect();
    trials.sort_by_key(|&(alone, _)| alone);
    libtest_mimic::run(&arguments, trials.into_iter().map(|(_, trial)| trial).collect()).exit()
}
