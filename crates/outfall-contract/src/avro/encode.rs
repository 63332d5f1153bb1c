//! Writes plain JSON as an Avro datum. Nothing is rounded, cut or left out: what does not fit is refused.

use jiff::tz::Offset;
use jiff::{Timestamp, civil};
use outfall_core::decimal;
use outfall_core::json::{Json, MAX_BYTES, MAX_DEPTH, Violation};
use outfall_core::text::quoted;

use super::{Plan, Slot, Time, Type};
use crate::model::Id;
use crate::wire::write_long;

const DAY_NANOSECONDS: i128 = 86_400_000_000_000;

struct Writer<'a> {
    plan: &'a Plan,
    out: &'a mut Vec<u8>,
    /// Unions that fail late can be tried in more ways than there is time for, and defaults can multiply.
    work_left: usize,
    /// In a default, bytes are a string of characters up to 255.
    in_default: bool,
}

impl Plan {
    pub fn encode(&self, payload: &[u8], out: &mut Vec<u8>) -> Result<(), Violation> {
        self.writer(payload.len(), out, false).write(self.root, Json::parse(payload)?, 0)
    }

    pub(super) fn check_defaults(&self) -> Result<(), String> {
        let slots =
            self.types.iter().flat_map(|kind| if let Type::Record(slots) = kind { &slots[..] } else { &[] });
        for (Slot { name, id, .. }, default) in slots.filter_map(|slot| Some((slot, slot.default.as_ref()?)))
        {
            Json::parse(default.as_bytes())
                .and_then(|json| self.writer(default.len(), &mut Vec::new(), true).write(*id, json, 0))
                .map_err(|breach| format!("the default of the field {} {}", quoted(name), breach.rule))?;
        }
        Ok(())
    }

    fn writer<'a>(&'a self, bytes: usize, out: &'a mut Vec<u8>, in_default: bool) -> Writer<'a> {
        Writer {
            plan: self,
            out,
            work_left: (4 * MAX_DEPTH * bytes).min(16 * MAX_BYTES) + (1 << 22),
            in_default,
        }
    }
}

fn too_much() -> Violation {
    Violation::new("takes too long to fit to the schema's unions and defaults")
}

impl Writer<'_> {
    fn write(&mut self, id: Id, json: Json<'_>, depth: usize) -> Result<(), Violation> {
        self.work_left = self.work_left.saturating_sub(json.raw().len() + 16);
        if self.work_left == 0 || depth > 4 * MAX_DEPTH {
            return Err(too_much());
        }
        match &self.plan.types[id] {
            Type::Null => return json.is_null().then_some(()).ok_or_else(|| Violation::must_be("null")),
            Type::Boolean => self.out.push(json.boolean()?.into()),
            Type::Int(time) => {
                write_long(count::<i32>(json, *time, "a whole number of 32 bits")?.into(), self.out)
            }
            Type::Long(time) => write_long(count(json, *time, "a whole number of 64 bits")?, self.out),
            Type::Float => self.out.extend(json.float::<f32>()?.to_le_bytes()),
            Type::Double => self.out.extend(json.float::<f64>()?.to_le_bytes()),
            Type::Bytes(size) | Type::Decimal { size, .. } if self.in_default => {
                let bytes: Result<Vec<u8>, _> = json.text()?.chars().map(u8::try_from).collect();
                self.bytes(&bytes.map_err(|_| Violation::must_be("characters up to \\u00ff"))?, *size)?
            }
            Type::Bytes(size) => self.bytes(&json.bytes()?, *size)?,
            Type::Decimal { size, precision, scale } => self.decimal(json, *size, *precision, *scale)?,
            Type::String { is_uuid } => {
                let text = json.text()?;
                if *is_uuid && !self.in_default && !has_uuid_form(&text) {
                    return Err(Violation::must_be("a UUID"));
                }
                self.bytes(text.as_bytes(), None)?
            }
            Type::Enum(symbols) => {
                let at = json.text().ok().and_then(|text| symbols.iter().position(|symbol| *symbol == text));
                write_long(
                    at.ok_or_else(|| Violation::must_be("one of the enum's symbols"))? as i64,
                    self.out,
                )
            }
            Type::Array(item) => self.block(json.items()?, |writer, at, json| {
                writer.write(*item, json, depth + 1).map_err(|breach| breach.within(at))
            })?,
            // A map's keys are data, so they are not named.
            Type::Map(value) => self.block(json.members()?, |writer, _, (key, json)| {
                writer.bytes(key.as_bytes(), None)?;
                writer.write(*value, json, depth + 1).map_err(|breach| breach.within('*'))
            })?,
            Type::Record(slots) => self.record(slots, json, depth + 1)?,
            Type::Union(branches, name) => self.union(branches, name, json, depth + 1)?,
        }
        Ok(())
    }

    fn bytes(&mut self, bytes: &[u8], size: Option<usize>) -> Result<(), Violation> {
        match size {
            Some(size) if size != bytes.len() => {
                return Err(Violation::must_be(&format!("{size} bytes long")));
            }
            Some(_) => {}
            None => write_long(bytes.len() as i64, self.out),
        }
        self.out.extend_from_slice(bytes);
        Ok(())
    }

    fn decimal(
        &mut self,
        json: Json<'_>,
        size: Option<usize>,
        precision: usize,
        scale: u32,
    ) -> Result<(), Violation> {
        let number = json.decimal().ok_or_else(|| Violation::must_be("a decimal number"))?;
        let digits = number
            .scaled(scale)
            .ok_or_else(|| Violation::new(format!("has more than {scale} decimal places")))?;
        if digits.clone().nth(precision).is_some() {
            return Err(Violation::new(format!("has more than {precision} digits")));
        }
        let mut bytes = decimal::to_bytes(digits, number.is_negative);
        let (sign, padding) =
            (if bytes[0] >= 0x80 { 0xff } else { 0 }, size.unwrap_or(0).saturating_sub(bytes.len()));
        self.work_left = self.work_left.saturating_sub(padding + precision * precision / 8);
        bytes.splice(..0, std::iter::repeat_n(sign, padding));
        self.bytes(&bytes, size)
    }

    fn block<T>(
        &mut self,
        items: Vec<T>,
        write: impl Fn(&mut Self, usize, T) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        if !items.is_empty() {
            write_long(items.len() as i64, self.out);
        }
        items.into_iter().enumerate().try_for_each(|(at, item)| write(self, at, item))?;
        self.out.push(0);
        Ok(())
    }

    fn record(&mut self, slots: &[Slot], json: Json<'_>, depth: usize) -> Result<(), Violation> {
        let mut values = vec![None; slots.len()];
        for (name, value) in json.members()? {
            let at = slots.iter().position(|slot| slot.name == name);
            let at = at.ok_or_else(|| Violation::unknown(&name, slots.iter().map(|slot| &*slot.name)))?;
            if values[at].replace(value).is_some() {
                return Err(Violation::new("is there twice").within(name));
            }
        }
        for (Slot { name, id, default }, value) in slots.iter().zip(values) {
            match (value, default) {
                (Some(value), _) => self.write(*id, value, depth).map_err(|breach| breach.within(name))?,
                (None, Some(default)) => {
                    let was_in_default = std::mem::replace(&mut self.in_default, true);
                    let written =
                        Json::parse(default.as_bytes()).and_then(|json| self.write(*id, json, depth));
                    self.in_default = was_in_default;
                    written?
                }
                (None, None) => self.write(*id, Json::NULL, depth).map_err(|_| Violation::missing(name))?,
            }
        }
        Ok(())
    }

    /// The first branch that fits. If none does, the complaint is that of the one that came furthest.
    fn union(
        &mut self,
        branches: &[(usize, Id)],
        name: &str,
        json: Json<'_>,
        depth: usize,
    ) -> Result<(), Violation> {
        let (start, mut complaints, mut written_order) = (self.out.len(), Vec::new(), Vec::new());
        if self.in_default {
            written_order = branches.to_vec();
            written_order.sort();
        }
        for (index, id) in if self.in_default { &written_order } else { branches } {
            if matches!(self.plan.types[*id], Type::Null) != json.is_null() {
                continue;
            }
            write_long(*index as i64, self.out);
            match self.write(*id, json, depth) {
                Ok(()) => return Ok(()),
                Err(_) if self.work_left == 0 => return Err(too_much()),
                Err(breach) => complaints.push(breach),
            }
            self.out.truncate(start);
        }
        let is_alone = complaints.len() == 1;
        let furthest = complaints.into_iter().rev().max_by_key(|breach| breach.path.matches('/').count());
        Err(furthest
            .filter(|breach| is_alone || !breach.path.is_empty())
            .unwrap_or_else(|| Violation::must_be(name)))
    }
}

fn has_uuid_form(text: &str) -> bool {
    text.len() == 36
        && text
            .bytes()
            .enumerate()
            .all(|(at, b)| if matches!(at, 8 | 13 | 18 | 23) { b == b'-' } else { b.is_ascii_hexdigit() })
}

/// A time may also be written out, as Postgres does.
fn count<T: TryFrom<i128>>(json: Json<'_>, time: Time, what: &str) -> Result<T, Violation> {
    if time == Time::None || !json.is_text() {
        return json.integer(what);
    }
    let (text, epoch) = (json.text()?, civil::date(1970, 1, 1));
    let local =
        || Offset::UTC.to_timestamp(text.parse::<civil::DateTime>().ok()?).ok().map(Timestamp::as_nanosecond);
    // A parser of local times would drop an offset without a word.
    let has_offset = text.parse::<Timestamp>().is_ok();
    let (nanoseconds, unit, form) = match time {
        Time::Instant(unit) => {
            (text.parse().ok().map(Timestamp::as_nanosecond), unit, "2026-01-31T12:00:00Z, with its offset")
        }
        Time::Local(unit) => (local().filter(|_| !has_offset), unit, "2026-01-31T12:00:00, with no offset"),
        Time::OfDay(unit) => {
            let time = text.parse::<civil::Time>().ok().filter(|_| !text.contains(['+', '-', 'Z', 'z']));
            (time.map(|time| time.duration_since(civil::Time::midnight()).as_nanos()), unit, "12:00:00")
        }
        _ => {
            let date = text.parse::<civil::Date>().ok().filter(|_| !text.contains(':'));
            (date.map(|date| date.duration_since(epoch).as_nanos()), DAY_NANOSECONDS, "2026-01-31")
        }
    };
    match nanoseconds {
        None => Err(Violation::must_be(&format!("{what}, or a time like {form}"))),
        Some(nanoseconds) if nanoseconds % unit != 0 => {
            Err(Violation::new("is finer than its type's unit of time"))
        }
        Some(nanoseconds) => {
            (nanoseconds / unit).try_into().map_err(|_| Violation::new("is a time that its type cannot hold"))
        }
    }
}
