//! Between decimal digits and big-endian two's complement.

/// In as few bytes as it takes.
pub fn to_bytes(digits: impl Iterator<Item = u8>, is_negative: bool) -> Vec<u8> {
    // The lowest first, with a byte to spare for the sign.
    let mut bytes = vec![0u8];
    for digit in digits {
        let mut carry = u16::from(digit);
        for byte in &mut bytes {
            carry += u16::from(*byte) * 10;
            (*byte, carry) = (carry as u8, carry >> 8);
        }
        bytes.extend((bytes.last() != Some(&0)).then_some(0));
    }
    bytes.reverse();
    if is_negative {
        negate(&mut bytes);
    }
    let spare =
        bytes.windows(2).take_while(|pair| matches!(pair, [0, 0..=0x7f] | [0xff, 0x80..=0xff])).count();
    bytes.split_off(spare)
}

pub fn to_text(bytes: &[u8], scale: u32) -> String {
    let (mut bytes, mut digits) = (bytes.to_vec(), Vec::new());
    let is_negative = bytes.first().is_some_and(|first| *first >= 0x80);
    if is_negative {
        negate(&mut bytes);
    }
    while bytes.iter().any(|byte| *byte != 0) || digits.len() <= scale as usize {
        let mut rest = 0u16;
        for byte in &mut bytes {
            rest = rest << 8 | u16::from(*byte);
            (*byte, rest) = ((rest / 10) as u8, rest % 10);
        }
        digits.push(char::from(b'0' + rest as u8));
    }
    if scale > 0 {
        digits.insert(scale as usize, '.');
    }
    is_negative.then_some('-').into_iter().chain(digits.into_iter().rev()).collect()
}

fn negate(bytes: &mut [u8]) {
    let mut carry = true;
    for byte in bytes.iter_mut().rev() {
        (*byte, carry) = (!*byte).overflowing_add(carry.into());
    }
}
