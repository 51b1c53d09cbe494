//! The suite that holds a fairlock backend to its promises.
//!
//! Add this crate as a dev-dependency, declare a test target with `harness = false`, and hand
//! [`run`] a [`Fixture`]. `cargo test` then shows one named test for each case. Cases that the
//! fixture cannot serve show as ignored.
//!
//! ```no_run
//! use conformance_tests::{Client, Fixture, Suite};
//! use lock_core::{BoxError, async_trait};
//! use lock_memory::MemoryStore;
//!
//! struct Memory(MemoryStore);
//!
//! #[async_trait]
//! impl Fixture for Memory {
//!     async fn client(&self) -> Result<Client, BoxError> {
//!         let client = self.0.client();
//!         Ok(Client::new(client.clone(), move |severed| client.set_reachable(!severed)))
//!     }
//! }
//!
//! conformance_tests::count_allocations!();
//! conformance_tests::run([Suite::new("memory", Memory(MemoryStore::new()))]);
//! ```
//!
//! For a backend on a server, [`Server`] is a ready fixture. It puts a [`Relay`] before each
//! client, and adds the cases that cut links and kill processes.
//!
//! A fixture that offers [stores](Fixture::store) also gets the differential case, which sends the
//! same random batches to them and to [`Queue`](lock_core::store::Queue).
//!
//! | Variable | Effect |
//! |---|---|
//! | `FAIRLOCK_SEED` | Repeats the random choices of a failed run, which prints its seed. |
//! | `FAIRLOCK_SOAK` | If set, the long fault run is not ignored. |

mod case;
mod cases;
pub mod faults;
mod fixture;
#[doc(hidden)]
pub mod heap;
mod relay;
mod server;
mod severable;
mod suite;
mod worker;

pub use case::{Case, Pending};
pub use fixture::{Client, Fixture, Need, Scale, Stored};
pub use relay::Relay;
pub use server::Server;
pub use suite::{Suite, run};
