//! The fuzz targets that need this module's insides.

use futures_util::FutureExt;
use outfall_core::pgoutput;

use super::frames::Frames;
use super::stream;

/// A message that reads whole also reads as the head of a longer one.
pub fn pgoutput(bytes: &[u8]) {
    let (whole, head) = (pgoutput::read(bytes, false), pgoutput::read(bytes, true));
    assert!(whole.is_err() || head.is_ok());
}

/// The messages do not depend on where the network cuts the bytes.
pub fn frames(bytes: &[u8]) {
    let Some((&[step, limit], bytes)) = bytes.split_first_chunk() else { return };
    let read = |step: usize| {
        let (mut frames, mut seen) = (Frames::new(), Vec::new());
        frames.limit_bytes = 32 + 4 * usize::from(limit);
        for mut piece in bytes.chunks(step) {
            let _ = frames.fill(&mut piece).now_or_never();
            loop {
                match frames.next() {
                    Ok(Some(frame)) => {
                        seen.push((frame.body().to_vec(), frame.cut_from, stream::read(&frame).is_ok()))
                    }
                    Ok(None) => break,
                    Err(_) => return (seen, false),
                }
            }
        }
        (seen, true)
    };
    assert_eq!(read(1 + usize::from(step)), read(usize::MAX));
}
