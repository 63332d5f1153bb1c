pub mod capture;
pub mod delivery;
pub mod event;
pub mod kafka;
pub mod postgres;
#[cfg(test)]
mod testing;
