//! Finds the amount that the text of a `money` value stands for.
//!
//! Postgres stores `money` as a count of the currency's smallest unit, and `lc_monetary` says where the point goes.
//! Outfall's sessions use the C locale, which has one fixed notation, but always puts two digits after the point.
//! So 1,500 yen arrive as `$15.00`.

use std::borrow::Cow;

use crate::event::ColumnType;

/// The number of fractional digits in the C locale.
const PRINTED_SCALE: i32 = 2;
/// The most fractional digits that Postgres accepts from a locale.
const MAX_SCALE: i32 = 10;

/// The [`ColumnType::modifier`] of the type `base`, if it is `money` and needs one. `scale` is the number of
/// fractional digits of the database's currency.
pub fn money_modifier(base: &str, scale: i32) -> Option<i32> {
    (base == "money" && scale != PRINTED_SCALE).then_some(scale)
}

/// The number of fractional digits of a `money` column's currency.
pub fn scale(column: &ColumnType) -> i32 {
    column.modifier.unwrap_or(PRINTED_SCALE).clamp(0, MAX_SCALE)
}

/// Replaces each amount in `text`, which may be an array, by a plain number with `scale` fractional digits. Text
/// that has the right scale already is returned as it is.
pub fn rescale(mut text: &[u8], scale: i32) -> Cow<'_, [u8]> {
    if scale == PRINTED_SCALE {
        return text.into();
    }
    let scale = scale as usize;
    let mut out = Vec::with_capacity(text.len());
    while let Some(start) = memchr::memchr(b'$', text)
        && let Some(point) = memchr::memchr(b'.', &text[start..])
        && let Some((amount, rest)) = text[start..].split_at_checked(point + 1 + PRINTED_SCALE as usize)
    {
        let digits = amount.iter().copied().filter(u8::is_ascii_digit).skip_while(|digit| *digit == b'0');
        let leading_zeros = (scale + 1).saturating_sub(digits.clone().count());
        out.extend_from_slice(&text[..start]);
        out.extend(std::iter::repeat_n(b'0', leading_zeros).chain(digits));
        if scale > 0 {
            out.insert(out.len() - scale, b'.');
        }
        text = rest;
    }
    out.extend_from_slice(text);
    out.into()
}
