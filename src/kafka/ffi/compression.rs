//! Measures how well librdkafka would compress a record, using the same compression libraries.

use std::ffi::{c_int, c_uint, c_ulong};

/// librdkafka's LZ4 frames hold independent blocks of this size.
const LZ4_BLOCK_BYTES: usize = 64 * 1024;
const ZSTD_DEFAULT_LEVEL: c_int = 3;

unsafe extern "C" {
    fn LZ4_compress_default(from: *const u8, to: *mut u8, size: c_int, capacity: c_int) -> c_int;
    fn ZSTD_compress(to: *mut u8, capacity: usize, from: *const u8, size: usize, level: c_int) -> usize;
    fn ZSTD_isError(outcome: usize) -> c_uint;
    #[link_name = "compress"]
    fn zlib_compress(to: *mut u8, capacity: *mut c_ulong, from: *const u8, size: c_ulong) -> c_int;
}

/// A value of `compression.type`, at its default level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codec {
    None,
    Lz4,
    Zstd,
    Gzip,
}

impl Codec {
    /// Snappy is measured as LZ4, which compresses about as well.
    pub fn named(name: &str) -> Codec {
        match name {
            "lz4" | "snappy" => Codec::Lz4,
            "zstd" => Codec::Zstd,
            "gzip" => Codec::Gzip,
            _ => Codec::None,
        }
    }

    /// The size of `input` after compression. It is never above the original size, because librdkafka sends
    /// data uncompressed if it does not shrink.
    pub fn compressed_bytes(self, input: &[u8]) -> usize {
        let block_bytes = if self == Codec::Lz4 { LZ4_BLOCK_BYTES } else { input.len().max(1) };
        let mut output = vec![0; block_bytes];
        input
            .chunks(block_bytes)
            .map(|block| self.compress(block, &mut output[..block.len()]).unwrap_or(block.len()))
            .sum()
    }

    /// Returns the size of the result, or `None` if the result does not fit into `output`.
    fn compress(self, input: &[u8], output: &mut [u8]) -> Option<usize> {
        let from = input.as_ptr();
        let to = output.as_mut_ptr();
        // SAFETY: both buffers are live and are passed with their sizes, and no library keeps a pointer.
        // LZ4's sizes fit into a `c_int`, since it gets one block at a time.
        unsafe {
            match self {
                Codec::None => None,
                Codec::Lz4 => {
                    let size = LZ4_compress_default(from, to, input.len() as c_int, output.len() as c_int);
                    (size > 0).then_some(size as usize)
                }
                Codec::Zstd => {
                    let size = ZSTD_compress(to, output.len(), from, input.len(), ZSTD_DEFAULT_LEVEL);
                    (ZSTD_isError(size) == 0).then_some(size)
                }
                Codec::Gzip => {
                    let mut size = output.len() as c_ulong;
                    (zlib_compress(to, &mut size, from, input.len() as c_ulong) == 0).then_some(size as usize)
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_shrink_and_noise_keeps_its_size() {
        let mut random = fastrand::Rng::with_seed(1);
        let noise: Vec<u8> = (0..200_000).map(|_| random.u8(..)).collect();
        for codec in [Codec::Lz4, Codec::Zstd, Codec::Gzip] {
            assert!((1..2000).contains(&codec.compressed_bytes(&[b'x'; 200_000])), "{codec:?}");
            assert_eq!(codec.compressed_bytes(&noise), noise.len(), "{codec:?}");
            assert_eq!(codec.compressed_bytes(&[]), 0, "{codec:?}");
        }
        assert_eq!(Codec::None.compressed_bytes(&[b'x'; 100]), 100);
    }
}
