//! The fuzz targets that need access to this module's private items.

use futures_util::FutureExt;
use outfall_core::pgoutput;

use super::frames::Frames;
use super::stream;

/// Checks that a message that decodes in full also decodes as the start of a truncated message.
pub fn pgoutput(bytes: &[u8]) {
    let whole = pgoutput::read(bytes, false);
    let truncated = pgoutput::read(bytes, true);
    assert!(whole.is_err() || truncated.is_ok());
}

/// Checks that the messages do not depend on how the network splits the bytes.
/// The first two bytes choose the size of each read, and the size limit of a message.
pub fn frames(bytes: &[u8]) {
    let Some((&[step, limit], bytes)) = bytes.split_first_chunk() else { return };
    // Returns the messages, and whether all the input was valid.
    let read_in_pieces = |piece_bytes: usize| {
        let mut frames = Frames::new();
        frames.limit_bytes = 32 + 4 * usize::from(limit);
        let mut seen = Vec::new();
        for mut piece in bytes.chunks(piece_bytes) {
            let _ = frames.fill(&mut piece).now_or_never();
            loop {
                match frames.next() {
                    Ok(Some(frame)) => seen.push((
                        frame.body().to_vec(),
                        frame.untruncated_bytes,
                        stream::decode(&frame).is_ok(),
                    )),
                    Ok(None) => break,
                    Err(_) => return (seen, false),
                }
            }
        }
        (seen, true)
    };
    assert_eq!(read_in_pieces(1 + usize::from(step)), read_in_pieces(usize::MAX));
}
