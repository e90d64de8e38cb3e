//! One file of models for each piece of shared state.

mod inbox;
mod quota;
mod ring;
mod slots;
