#![doc = include_str!("../../docs/distributed.md")]

mod collectives;
mod group;
mod host;

pub use group::{Group, run};
