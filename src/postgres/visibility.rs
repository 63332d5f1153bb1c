//! Which transactions a Postgres snapshot sees.

use std::str::FromStr;

/// Which committed transactions a Postgres snapshot sees.
#[derive(Clone, Debug)]
pub struct Visibility {
    /// The snapshot sees no transaction with this id or a later one.
    xmax: u32,
    /// The earlier transactions that were still running when the snapshot was taken.
    running: Vec<u32>,
}

impl FromStr for Visibility {
    type Err = std::num::ParseIntError;

    /// Parses the output of `pg_current_snapshot()`, which is `xmin:xmax:running,running,...`.
    fn from_str(text: &str) -> Result<Visibility, Self::Err> {
        // These ids have 64 bits. The stream has only the low 32, without the epoch.
        let parse_xid = |text: &str| text.parse::<u64>().map(|xid| xid as u32);
        let mut parts = text.split([':', ',']).skip(1);
        let xmax = parse_xid(parts.next().unwrap_or_default())?;
        let running = parts.filter(|part| !part.is_empty()).map(parse_xid).collect::<Result<_, _>>()?;
        Ok(Visibility { xmax, running })
    }
}

impl Visibility {
    pub fn sees(&self, committed_xid: u32) -> bool {
        // Transaction ids wrap around, so they are compared by their signed distance, as Postgres does.
        let precedes_xmax = (committed_xid.wrapping_sub(self.xmax) as i32) < 0;
        precedes_xmax && !self.running.contains(&committed_xid)
    }
}
