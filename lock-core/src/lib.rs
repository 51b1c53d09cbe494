//! The [`DistributedLock`] trait, its [`Guard`], and the engine that backends share.
//!
//! Applications usually depend on the `fairlock` crate, which re-exports these types. A backend
//! implements [`store::Store`] or [`store::CasStore`] and hands it to an [`engine::Engine`], or
//! implements [`DistributedLock`] and [`Hold`] on its own.

pub mod engine;
mod error;
mod ext;
mod guard;
mod handle;
mod leader;
mod lock;
mod locks;
mod multi;
mod request;
mod status;
pub mod store;
mod store_url;
mod telemetry;
mod token;

pub use async_trait::async_trait;
pub use error::{BoxError, Error, Loss, Result, RunError, StoreError};
pub use ext::LockExt;
pub use guard::{Guard, Hold};
pub use handle::Handle;
pub use leader::{LeaderWatch, Leadership};
pub use lock::{BoxFuture, DistributedLock, Forward};
pub use locks::Locks;
pub use multi::GuardSet;
pub use request::{Mode, Request, limits};
pub use status::{KeyStatus, TicketStatus};
pub use store_url::StoreUrl;
pub use token::Token;

/// The traits and types that most callers need.
pub mod prelude {
    pub use crate::{DistributedLock, Guard, LockExt, Locks, Request};
}
