//! Groups more items than fit in memory, by a hash of each.
//!
//! Items collect in a buffer. A full buffer is sorted by hash, and is appended to a temporary file as one *run*.
//! Reading merges the runs. The file has no name, so the system frees it even if the process is killed.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use outfall_core::fault::{Code, Fault};

const RUN_BYTES: usize = 4 << 20;
/// The runs share this much buffer while they are merged.
const MERGE_BYTES: usize = 2 << 20;
/// Each run gets at least this much, so memory grows by this much for each run beyond 16 GiB of items.
const MIN_READ_BYTES: usize = 512;

/// Collects items that have `N` numbers each.
pub struct Spill<const N: usize> {
    file: File,
    runs: Vec<Range<u64>>,
    /// The encoded items that are not in a run yet.
    buffer: Vec<u8>,
    /// The hash of each item in `buffer`, and its place there.
    index: Vec<(u64, Range<usize>)>,
}

/// One entry. The caller decides what its fields mean.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item<const N: usize> {
    pub kind: u8,
    pub numbers: [u64; N],
    pub bytes: Vec<u8>,
}

impl<const N: usize> Spill<N> {
    pub fn new() -> Result<Self, Fault> {
        let file = tempfile::tempfile().map_err(fault)?;
        Ok(Spill { file, runs: Vec::new(), buffer: Vec::new(), index: Vec::new() })
    }

    pub fn push(&mut self, hash: u64, kind: u8, numbers: [u64; N], bytes: &[u8]) -> Result<(), Fault> {
        let start = self.buffer.len();
        self.buffer.push(kind);
        self.buffer.extend_from_slice(numbers.map(u64::to_le_bytes).as_flattened());
        self.buffer.extend((bytes.len() as u32).to_le_bytes());
        self.buffer.extend_from_slice(bytes);
        self.index.push((hash, start..self.buffer.len()));
        if self.buffer.len() >= RUN_BYTES {
            tokio::task::block_in_place(|| self.write_run()).map_err(fault)?;
        }
        Ok(())
    }

    fn write_run(&mut self) -> io::Result<()> {
        self.index.sort_unstable_by_key(|(hash, place)| (*hash, place.start));
        let start = self.runs.last().map_or(0, |run| run.end);
        let length = self.buffer.len() + self.index.len() * size_of::<u64>();
        let mut writer = BufWriter::new(&self.file);
        for (hash, place) in self.index.drain(..) {
            writer.write_all(&hash.to_le_bytes())?;
            writer.write_all(&self.buffer[place])?;
        }
        writer.flush()?;
        self.buffer.clear();
        self.runs.push(start..start + length as u64);
        Ok(())
    }

    /// Starts reading. This call and those of [`Groups`] block on the file.
    pub fn into_groups(mut self) -> Result<Groups<N>, Fault> {
        self.write_run().map_err(fault)?;
        let file = Arc::new(self.file);
        let read_bytes = (MERGE_BYTES / self.runs.len()).max(MIN_READ_BYTES);
        let open = |rest| BufReader::with_capacity(read_bytes, Run { file: file.clone(), rest });
        let mut groups = Groups { runs: self.runs.into_iter().map(open).collect(), heads: BinaryHeap::new() };
        for run in 0..groups.runs.len() {
            groups.read_head(run).map_err(fault)?;
        }
        Ok(groups)
    }
}

/// The part of a run that has not been read yet.
struct Run {
    file: Arc<File>,
    rest: Range<u64>,
}

impl Read for Run {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.rest.end - self.rest.start).min(out.len() as u64) as usize;
        let count = self.file.read_at(&mut out[..wanted], self.rest.start)?;
        self.rest.start += count as u64;
        Ok(count)
    }
}

/// The items of a [`Spill`], grouped by hash.
pub struct Groups<const N: usize> {
    runs: Vec<BufReader<Run>>,
    /// The hash of each unfinished run's next item, with the run's index. Among equal hashes, the oldest run is first.
    heads: BinaryHeap<Reverse<(u64, usize)>>,
}

impl<const N: usize> Groups<N> {
    /// Returns the items that have the next hash, in the order in which they were pushed. Read all of them before
    /// the next call.
    pub fn next_group(&mut self) -> Option<impl Iterator<Item = Result<Item<N>, Fault>>> {
        let Reverse((hash, _)) = *self.heads.peek()?;
        Some(std::iter::from_fn(move || {
            let Reverse((_, run)) = *self.heads.peek().filter(|Reverse(head)| head.0 == hash)?;
            self.heads.pop();
            Some(self.read_item(run).map_err(fault))
        }))
    }

    fn read_head(&mut self, run: usize) -> io::Result<()> {
        let reader = &mut self.runs[run];
        if !reader.fill_buf()?.is_empty() {
            let mut hash = [0; 8];
            reader.read_exact(&mut hash)?;
            self.heads.push(Reverse((u64::from_le_bytes(hash), run)));
        }
        Ok(())
    }

    fn read_item(&mut self, run: usize) -> io::Result<Item<N>> {
        let reader = &mut self.runs[run];
        let mut kind = [0];
        reader.read_exact(&mut kind)?;
        let mut numbers = [[0; 8]; N];
        reader.read_exact(numbers.as_flattened_mut())?;
        let mut length = [0; 4];
        reader.read_exact(&mut length)?;
        let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
        reader.read_exact(&mut bytes)?;
        self.read_head(run)?;
        Ok(Item { kind: kind[0], numbers: numbers.map(u64::from_le_bytes), bytes })
    }
}

fn fault(error: io::Error) -> Fault {
    Fault::new(
        Code::Internal,
        format!("could not use temporary files: {error}"),
        "Set TMPDIR to a folder with about 250 bytes free for each row and each record.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_of_one_hash_come_back_together_and_in_order() {
        let mut spill = Spill::new().unwrap();
        let item =
            |n: u64| Item { kind: n as u8, numbers: [n % 3, n, u64::MAX], bytes: vec![7; n as usize % 9000] };
        for item in (0..5000).map(item) {
            spill.push(item.numbers[0], item.kind, item.numbers, &item.bytes).unwrap();
        }
        assert!(spill.runs.len() > 1);
        let mut groups = spill.into_groups().unwrap();
        for first in 0..3 {
            assert!(groups.next_group().unwrap().map(Result::unwrap).eq((first..5000).step_by(3).map(item)));
        }
        assert!(groups.next_group().is_none());
    }
}
