//! The services that this node offers, and every session that passes through it.

mod calls;
mod command;
mod conductor;
mod first_starts;
mod gate;
mod health;
mod offering;
mod pool;
mod probe;
mod registry;
mod sessions;
mod slots;
mod url;
mod view;

pub use self::{
    conductor::{Terms, conduct},
    registry::{AddError, Registry},
    sessions::Sessions,
    view::{Health, Listing, Offer, Role, ServiceView, SessionView, Tool},
};
