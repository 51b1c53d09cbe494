//! The whole engine, on stores that misbehave in one way each.

mod cas;
mod driver;
mod scripted;
