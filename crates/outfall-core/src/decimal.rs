//! Converts between decimal digits and big-endian two's complement, which is how Avro and Kafka Connect
//! store the unscaled value of a decimal.

use num_bigint::{BigInt, BigUint, Sign};

/// Encodes an integer in as few bytes as possible, and at least one. `digits` are the values 0 to 9, most
/// significant first.
pub fn to_bytes(digits: impl Iterator<Item = u8>, is_negative: bool) -> Vec<u8> {
    let magnitude = digits.fold(BigUint::ZERO, |number, digit| number * 10u8 + digit);
    let sign = if is_negative { Sign::Minus } else { Sign::Plus };
    BigInt::from_biguint(sign, magnitude).to_signed_bytes_be()
}

/// Prints an unscaled value with `scale` digits after the point. For example, -5 with a scale of 2 is `-0.05`.
pub fn to_text(bytes: &[u8], scale: u32) -> String {
    let number = BigInt::from_signed_bytes_be(bytes);
    let scale = scale as usize;
    let digits = number.magnitude().to_string();
    let leading_zeros = (scale + 1).saturating_sub(digits.len());
    let mut text = "0".repeat(leading_zeros) + &digits;
    if scale > 0 {
        text.insert(text.len() - scale, '.');
    }
    if number.sign() == Sign::Minus {
        text.insert(0, '-');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_decimal_takes_as_few_bytes_as_possible_and_prints_with_its_scale() {
        let cases: [(&str, &[u8], &str); 8] = [
            ("", &[0], "0.00"),
            ("-0", &[0], "0.00"),
            ("-005", &[0xfb], "-0.05"),
            ("127", &[0x7f], "1.27"),
            ("128", &[0, 0x80], "1.28"),
            ("-128", &[0x80], "-1.28"),
            ("-129", &[0xff, 0x7f], "-1.29"),
            ("18446744073709551616", &[1, 0, 0, 0, 0, 0, 0, 0, 0], "184467440737095516.16"),
        ];
        for (unscaled, bytes, text) in cases {
            let digits = unscaled.trim_start_matches('-').bytes().map(|digit| digit - b'0');
            assert_eq!(to_bytes(digits, unscaled.starts_with('-')), bytes, "{unscaled}");
            assert_eq!(to_text(bytes, 2), text);
        }
        assert_eq!(to_text(&[0xfb], 0), "-5");
    }
}
