//! Groups more entries than fit into memory, in two passes: each goes to one of many temporary
//! files by a hash, and the files are then read one at a time.

use std::fs::OpenOptions;
use std::io::{self, BufRead, BufReader, Read, Write};

use outfall_core::fault::{Code, Fault};
use tempfile::TempDir;

const FILES: usize = 1024;
const BUFFER_BYTES: usize = 16 * 1024;

pub struct Spill {
    folder: TempDir,
    buffers: Vec<Vec<u8>>,
}

/// `numbers` mean what `kind` says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Item {
    pub kind: u8,
    pub numbers: [u64; 3],
    pub text: Vec<u8>,
}

impl Spill {
    pub fn new() -> Result<Spill, Fault> {
        Ok(Spill {
            folder: tempfile::Builder::new().prefix("outfall-verify.").tempdir().map_err(fault)?,
            buffers: vec![Vec::new(); FILES],
        })
    }

    pub fn push(&mut self, hash: u64, kind: u8, numbers: [u64; 3], text: &[u8]) -> Result<(), Fault> {
        let file = hash as usize % FILES;
        let buffer = &mut self.buffers[file];
        buffer.push(kind);
        buffer.extend(
            numbers.iter().flat_map(|number| number.to_le_bytes()).chain((text.len() as u32).to_le_bytes()),
        );
        buffer.extend_from_slice(text);
        if buffer.len() >= BUFFER_BYTES {
            let path = self.folder.path().join(file.to_string());
            let append = || {
                OpenOptions::new().create(true).append(true).open(path)?.write_all(&std::mem::take(buffer))
            };
            tokio::task::block_in_place(append).map_err(fault)?;
        }
        Ok(())
    }

    /// Each group has all the items of its hashes, in the order in which they were pushed.
    pub fn groups(&self) -> impl Iterator<Item = impl Iterator<Item = Result<Item, Fault>>> {
        self.buffers.iter().enumerate().map(|(file, rest)| {
            let (stored, failure): (Box<dyn Read>, _) =
                match std::fs::File::open(self.folder.path().join(file.to_string())) {
                    Ok(file) => (Box::new(file), None),
                    Err(error) => (
                        Box::new(io::empty()),
                        Some(error).filter(|error| error.kind() != io::ErrorKind::NotFound),
                    ),
                };
            let mut reader = BufReader::new(stored.chain(&rest[..]));
            failure
                .map(Err)
                .into_iter()
                .chain(std::iter::from_fn(move || read_item(&mut reader).transpose()))
                .map(|item| item.map_err(fault))
        })
    }
}

fn read_item(reader: &mut impl BufRead) -> io::Result<Option<Item>> {
    if reader.fill_buf()?.is_empty() {
        return Ok(None);
    }
    let (mut kind, mut numbers, mut length) = ([0], [[0; 8]; 3], [0; 4]);
    [&mut kind[..], numbers.as_flattened_mut(), &mut length]
        .into_iter()
        .try_for_each(|part| reader.read_exact(part))?;
    let mut text = vec![0; u32::from_le_bytes(length) as usize];
    reader.read_exact(&mut text)?;
    Ok(Some(Item { kind: kind[0], numbers: numbers.map(u64::from_le_bytes), text }))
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
            |n: u64| Item { kind: n as u8, numbers: [n % 3, n, u64::MAX], text: vec![7; n as usize % 90] };
        (0..5000)
            .map(item)
            .for_each(|item| spill.push(item.numbers[0], item.kind, item.numbers, &item.text).unwrap());
        let groups: Vec<Vec<Item>> =
            spill.groups().map(|group| group.map(Result::unwrap).collect()).take(3).collect();
        assert_eq!(groups, [0, 1, 2].map(|first| (first..5000).step_by(3).map(item).collect::<Vec<_>>()));
    }
}
