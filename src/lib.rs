pub mod capture;
pub mod delivery;
pub mod event;
#[cfg(test)]
mod testing;
