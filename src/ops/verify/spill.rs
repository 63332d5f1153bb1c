//! Groups more items than fit in memory. Each item is appended to one of many temporary files, chosen by a hash.
//! The files are then read one at a time.

use std::fs::{File, OpenOptions};
use std::io::{self, BufRead, BufReader, Read, Write};

use outfall_core::fault::{Code, Fault};
use tempfile::TempDir;

const FILES: usize = 1024;
const BUFFER_BYTES: usize = 16 * 1024;

pub struct Spill {
    folder: TempDir,
    /// For each file, the items that have not been written to it yet.
    buffers: Vec<Vec<u8>>,
}

/// One entry. The caller decides what its fields mean.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub kind: u8,
    pub numbers: [u64; 3],
    pub bytes: Vec<u8>,
}

impl Spill {
    pub fn new() -> Result<Spill, Fault> {
        Ok(Spill {
            folder: tempfile::Builder::new().prefix("outfall-verify.").tempdir().map_err(fault)?,
            buffers: vec![Vec::new(); FILES],
        })
    }

    pub fn push(&mut self, hash: u64, kind: u8, numbers: [u64; 3], bytes: &[u8]) -> Result<(), Fault> {
        let file = hash as usize % FILES;
        let buffer = &mut self.buffers[file];
        buffer.push(kind);
        for number in numbers {
            buffer.extend(number.to_le_bytes());
        }
        buffer.extend((bytes.len() as u32).to_le_bytes());
        buffer.extend_from_slice(bytes);
        if buffer.len() >= BUFFER_BYTES {
            let path = self.folder.path().join(file.to_string());
            let append = || {
                OpenOptions::new().create(true).append(true).open(path)?.write_all(&std::mem::take(buffer))
            };
            tokio::task::block_in_place(append).map_err(fault)?;
        }
        Ok(())
    }

    /// Returns the groups. Items with the same hash are in the same group, in the order in which they were pushed.
    pub fn groups(&self) -> impl Iterator<Item = Result<impl Iterator<Item = Result<Item, Fault>>, Fault>> {
        self.buffers.iter().enumerate().map(|(file, buffer)| {
            let written: Box<dyn Read> = match File::open(self.folder.path().join(file.to_string())) {
                Ok(file) => Box::new(file),
                // The whole group is still in its buffer.
                Err(error) if error.kind() == io::ErrorKind::NotFound => Box::new(io::empty()),
                Err(error) => return Err(fault(error)),
            };
            let mut reader = BufReader::new(written.chain(&buffer[..]));
            Ok(std::iter::from_fn(move || read_item(&mut reader).map_err(fault).transpose()))
        })
    }
}

fn read_item(reader: &mut impl BufRead) -> io::Result<Option<Item>> {
    if reader.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let mut kind = [0];
    reader.read_exact(&mut kind)?;
    let mut numbers = [[0; 8]; 3];
    reader.read_exact(numbers.as_flattened_mut())?;
    let mut length = [0; 4];
    reader.read_exact(&mut length)?;
    let mut bytes = vec![0; u32::from_le_bytes(length) as usize];
    reader.read_exact(&mut bytes)?;
    Ok(Some(Item { kind: kind[0], numbers: numbers.map(u64::from_le_bytes), bytes }))
}

fn fault(error: io::Error) -> Fault {
    Fault::new(
        Code::Internal,
        format!("could not use temporary files: {error}"),
        "Set TMPDIR to a folder with about 250 bytes free for each row.",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_of_one_hash_come_back_together_and_in_order() {
        let mut spill = Spill::new().unwrap();
        let item =
            |n: u64| Item { kind: n as u8, numbers: [n % 3, n, u64::MAX], bytes: vec![7; n as usize % 90] };
        for item in (0..5000).map(item) {
            spill.push(item.numbers[0], item.kind, item.numbers, &item.bytes).unwrap();
        }
        let groups: Vec<Vec<Item>> =
            spill.groups().map(|group| group.unwrap().map(Result::unwrap).collect()).take(3).collect();
        assert_eq!(groups, [0, 1, 2].map(|first| (first..5000).step_by(3).map(item).collect::<Vec<_>>()));
    }
}
