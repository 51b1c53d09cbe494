//! The [`DistributedLock`] trait, its [`Guard`], and the engine that backends share.
//!
//! Applications depend on the `fairlock` crate, which re-exports what they need of this one.
//! [`engine`], [`store`], [`Backend`] and [`StoreUrl`] are for backends alone, and are not among
//! that. A backend implements [`store::Store`] or [`store::CasStore`] and hands it to an
//! [`engine::Engine`], or implements [`DistributedLock`] and [`Hold`] on its own.

mod backend;
pub mod engine;
mod error;
mod ext;
mod guard;
mod handle;
mod host;
mod leader;
pub mod limits;
mod lock;
mod locks;
mod mode;
mod multi;
mod request;
mod setup;
mod small_set;
mod status;
pub mod store;
mod store_url;
mod telemetry;
mod token;

pub use async_trait::async_trait;
pub use backend::Backend;
pub use error::{BoxError, Error, Loss, Result, RunError, StoreError};
pub use ext::LockExt;
pub use guard::{Guard, Hold};
pub use handle::Handle;
pub use leader::{LeaderWatch, Leadership};
pub use lock::DistributedLock;
pub use locks::{Forward, Locks};
pub use mode::Mode;
pub use multi::GuardSet;
pub use request::Request;
pub use status::{KeyStatus, TicketStatus};
pub use store_url::{StoreUrl, TlsFiles};
pub use token::Token;

/// A boxed future that can move between threads.
pub type BoxFuture<'a, T> = std::pin::Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// The traits and types that most callers need.
pub mod prelude {
    pub use crate::{DistributedLock, Guard, LockExt, Locks, Request};
}
