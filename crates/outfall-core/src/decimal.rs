//! Converts between decimal digits and big-endian two's complement, which is how Avro and Kafka Connect
//! store the unscaled value of a decimal.

use num_bigint::{BigInt, BigUint, Sign};

/// This many decimal digits always fit into a `u128`.
const U128_DIGITS: usize = 38;
/// num-bigint's parser takes quadratic time, so a longer number is split. Its multiplication is faster than that.
const MAX_DIRECT_DIGITS: usize = 1024;

/// Encodes an integer in as few bytes as possible, and at least one. `digits` are the values 0 to 9, most
/// significant first.
pub fn to_bytes(mut digits: impl Iterator<Item = u8>, is_negative: bool) -> Vec<u8> {
    let head = digits.by_ref().take(U128_DIGITS).fold(0, |number, digit| number * 10 + u128::from(digit));
    let tail = Vec::from_iter(digits);
    if tail.is_empty() {
        // A number of 38 digits is below 2^127, so it also fits with a sign.
        return shortest_bytes(if is_negative { -(head as i128) } else { head as i128 });
    }
    let magnitude = append_digits(head.into(), &tail);
    let sign = if is_negative { Sign::Minus } else { Sign::Plus };
    BigInt::from_biguint(sign, magnitude).to_signed_bytes_be()
}

fn shortest_bytes(number: i128) -> Vec<u8> {
    let sign_bits = if number < 0 { number.leading_ones() } else { number.leading_zeros() };
    number.to_be_bytes()[(sign_bits as usize - 1) / 8..].to_vec()
}

/// Returns the number whose digits are those of `head`, followed by `digits`.
fn append_digits(head: BigUint, digits: &[u8]) -> BigUint {
    head * BigUint::from(10u8).pow(digits.len() as u32) + parse_digits(digits)
}

fn parse_digits(digits: &[u8]) -> BigUint {
    if digits.len() <= MAX_DIRECT_DIGITS {
        return BigUint::from_radix_be(digits, 10).expect("each digit is below 10");
    }
    let (high, low) = digits.split_at(digits.len() / 2);
    append_digits(parse_digits(high), low)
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

    #[test]
    fn a_long_decimal_keeps_every_digit() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in [37, 38, 39, 1062, 1063, 5001] {
            let digits = Vec::from_iter([9].into_iter().chain((1..length).map(|_| random.u8(..10))));
            let text = String::from_iter(digits.iter().map(u8::to_string));
            assert_eq!(to_text(&to_bytes(digits.into_iter(), true), 0), format!("-{text}"));
        }
    }
}
