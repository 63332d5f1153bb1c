//! Edits a field of a Protobuf message. The parser's source locations give the field's place in the text.

use std::ops::Range;

use prost_reflect::prost_types::field_descriptor_proto::Label;
use prost_reflect::prost_types::{DescriptorProto, FieldDescriptorProto, FileDescriptorProto};
use protox::file::File;

use super::change::{Edit, replaced};

// A source location's path is made of these field numbers of `descriptor.proto`, and of indexes.
const FILE_MESSAGES: i32 = 4;
const MESSAGE_FIELDS: i32 = 2;
const NESTED_MESSAGES: i32 = 3;
const FIELD_NAME: i32 = 1;
const FIELD_NUMBER: i32 = 3;
const FIELD_LABEL: i32 = 4;

/// Protobuf keeps these field numbers for itself.
const RESERVED_BY_PROTOBUF: Range<i32> = 19_000..20_000;

/// One field's definition in a file.
struct Definition<'a> {
    text: &'a str,
    file: &'a FileDescriptorProto,
    message: &'a DescriptorProto,
    field: &'a FieldDescriptorProto,
    path: Vec<i32>,
}

pub fn edit_each_message(text: &str, name: &str, edit: Edit<'_>) -> Vec<String> {
    let Ok(parsed) = File::from_source("edited.proto", text) else { return Vec::new() };
    let file = parsed.file_descriptor_proto();
    let mut results = Vec::new();
    let mut pending = with_paths(&[FILE_MESSAGES], &file.message_type);
    while let Some((path, message)) = pending.pop() {
        if let Some((index, field)) = (0..).zip(&message.field).find(|(_, field)| field.name() == name) {
            let path = [&path[..], &[MESSAGE_FIELDS, index]].concat();
            results.extend(Definition { text, file, message, field, path }.edited(edit));
        }
        pending.extend(with_paths(&[&path[..], &[NESTED_MESSAGES]].concat(), &message.nested_type));
    }
    results
}

fn with_paths<'a>(
    list_path: &[i32],
    messages: &'a [DescriptorProto],
) -> Vec<(Vec<i32>, &'a DescriptorProto)> {
    (0..).zip(messages).map(|(index, message)| ([list_path, &[index]].concat(), message)).collect()
}

impl Definition<'_> {
    fn edited(&self, edit: Edit<'_>) -> Option<String> {
        let whole = self.range_of(&[])?;
        Some(match edit {
            Edit::AddCopy(name) => {
                let line_start = self.text[..whole.start].rfind('\n').map_or(0, |newline| newline + 1);
                let line = &self.text[line_start..];
                let indentation = &line[..line.len() - line.trim_start().len()];
                // The copy goes after the field's trailing comment, which may hold its unit.
                let comment = self.trailing_comment(whole.end);
                let end = whole.end + comment.len();
                replaced(self.text, end..end, &format!("\n{indentation}{}{comment}", self.copy_named(name)?))
            }
            Edit::MakeOptionalFor(_) if self.field.label() == Label::Required => {
                replaced(self.text, self.range_of(&[FIELD_LABEL])?, "optional")
            }
            Edit::MakeOptionalFor(_) => self.text.to_owned(),
            Edit::RemoveFor(_) => {
                let end = whole.end + self.trailing_comment(whole.end).len();
                let reserved =
                    format!("reserved {}; reserved \"{}\";", self.field.number(), self.field.name());
                replaced(self.text, whole.start..end, &reserved)
            }
        })
    }

    /// Writes the field again, with another name and number. With `optional`, a reader can tell an absent value
    /// from zero. A repeated field or a map cannot have that label.
    fn copy_named(&self, name: &str) -> Option<String> {
        let whole = self.range_of(&[])?;
        let type_start = self.range_of(&[FIELD_LABEL]).map_or(whole.start, |label| label.end);
        let field_type = self.text.get(type_start..self.range_of(&[FIELD_NAME])?.start)?.trim();
        let label = match self.field.label() {
            Label::Repeated if type_start == whole.start => "",
            Label::Repeated => "repeated ",
            Label::Optional | Label::Required => "optional ",
        };
        let mut options = self.text.get(self.range_of(&[FIELD_NUMBER])?.end..whole.end)?.to_owned();
        // Two fields cannot have the same name in JSON.
        if let Some((before, after)) = options.split_once("json_name") {
            let rest = after.splitn(3, ['"', '\'']).nth(2)?;
            options = format!("{before}json_name = \"{name}\"{rest}");
        }
        Some(format!("{label}{field_type} {name} = {}{options}", self.free_number()?))
    }

    /// The first number after the message's fields that is not reserved.
    fn free_number(&self) -> Option<i32> {
        let reserved = self.message.reserved_range.iter().map(|range| range.start()..range.end());
        let extensions = self.message.extension_range.iter().map(|range| range.start()..range.end());
        let taken = Vec::from_iter(reserved.chain(extensions).chain([RESERVED_BY_PROTOBUF]));
        let mut number = self.message.field.iter().map(FieldDescriptorProto::number).max()?.checked_add(1)?;
        while let Some(range) = taken.iter().find(|range| range.contains(&number)) {
            number = range.end;
        }
        Some(number)
    }

    /// The rest of the line from `offset`, if it holds only a comment.
    fn trailing_comment(&self, offset: usize) -> &str {
        let rest = self.text[offset..].lines().next().unwrap_or_default();
        if rest.trim_start().starts_with("//") { rest } else { "" }
    }

    /// The place of a part of the definition, or with no `part` of the whole definition.
    fn range_of(&self, part: &[i32]) -> Option<Range<usize>> {
        let path = [&self.path[..], part].concat();
        let locations = &self.file.source_code_info.as_ref()?.location;
        let offset = |line: i32, column: i32| {
            let line_start: usize = self.text.split_inclusive('\n').take(line as usize).map(str::len).sum();
            Some(line_start + column as usize).filter(|offset| self.text.is_char_boundary(*offset))
        };
        match locations.iter().find(|location| location.path == path)?.span[..] {
            [line, start, end] => Some(offset(line, start)?..offset(line, end)?),
            [start_line, start, end_line, end] => Some(offset(start_line, start)?..offset(end_line, end)?),
            _ => None,
        }
    }
}
