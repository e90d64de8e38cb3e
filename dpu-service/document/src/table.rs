//! Typed access to a TOML tree, where every fault names its field.

use std::fmt::Display;
use std::ops::RangeInclusive;

use toml::de::{DeTable, DeValue};

use crate::error::child;
use crate::{Fault, MAX_STRING_BYTES};

/// Whether text is free of control characters and of bytes that could not be decoded.
pub(crate) fn is_plain(text: &str) -> bool {
    !text.contains(|c: char| c.is_control() || c == char::REPLACEMENT_CHARACTER)
}

/// A remark that points to the one of `known` that `word` was probably meant to be, or nothing.
pub(crate) fn suggestion<'a>(word: &str, known: impl IntoIterator<Item = &'a str>) -> Option<String> {
    let word: String = word.to_lowercase().replace('-', "_").chars().take(80).collect();
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(&word, &name.to_lowercase()), name));
    let (score, name) = scored.max_by(|a, b| a.0.total_cmp(&b.0))?;
    (score > 0.8).then(|| format!("did you mean `{name}`?"))
}

pub(crate) struct Value<'a> {
    path: String,
    value: &'a DeValue<'a>,
}

impl<'a> Value<'a> {
    pub fn fault(&self, message: impl Display) -> Fault {
        Fault::new(&self.path, message)
    }

    fn mismatch(&self, expected: &str) -> Fault {
        self.fault(format!("must be {expected}, but is of type {}", self.value.type_str()))
    }

    pub fn is_list(&self) -> bool {
        self.value.is_array()
    }

    pub fn is_table(&self) -> bool {
        self.value.is_table()
    }

    pub fn string(&self) -> Result<&'a str, Fault> {
        let text = self.value.as_str().ok_or_else(|| self.mismatch("text in quotes"))?.trim();
        if text.len() > MAX_STRING_BYTES {
            Err(self.fault(format!("is longer than the limit of {MAX_STRING_BYTES} bytes")))
        } else if !is_plain(text) {
            Err(self.fault("holds a control character or bytes that are not UTF-8; save the file as UTF-8"))
        } else {
            Ok(text)
        }
    }

    pub fn parse<T, E: Display>(&self, parse: impl FnOnce(&str) -> Result<T, E>) -> Result<T, Fault> {
        parse(self.string()?).map_err(|error| self.fault(error))
    }

    pub fn boolean(&self) -> Result<bool, Fault> {
        self.value.as_bool().ok_or_else(|| self.mismatch("true or false, without quotes"))
    }

    /// A number, bare or in quotes with a unit. `show` words the ends of the range.
    pub fn quantity<T: PartialOrd + Copy, E: Display>(
        &self,
        parse: fn(&str) -> Result<T, E>,
        range: RangeInclusive<T>,
        show: fn(T) -> String,
    ) -> Result<T, Fault> {
        let text = match self.value {
            DeValue::Integer(integer) => i128::from_str_radix(integer.as_str(), integer.radix())
                .map_err(|_| self.fault("is too large"))?
                .to_string(),
            // Only an exponent is worked out here: `20.000` must reach `parse` as it was written.
            DeValue::Float(float) => match float.as_str().parse::<f64>() {
                Ok(number) if float.as_str().contains(['e', 'E']) => number.to_string(),
                _ => float.as_str().into(),
            },
            DeValue::String(_) => self.string()?.into(),
            _ => return Err(self.mismatch("a number")),
        };
        let amount = parse(&text).map_err(|error| self.fault(error))?;
        if !range.contains(&amount) {
            return Err(self.fault(format!(
                "must be from {} to {}",
                show(*range.start()),
                show(*range.end())
            )));
        }
        Ok(amount)
    }

    pub fn integer(&self, range: RangeInclusive<u32>) -> Result<u32, Fault> {
        let parse = |text: &str| text.parse().map_err(|_| format!("{text:?} is not a 32-bit whole number"));
        self.quantity(parse, range, |number| number.to_string())
    }

    /// A list without repeats.
    pub fn list<T: PartialEq>(
        &self,
        max_len: usize,
        read: impl Fn(&Value<'a>) -> Result<T, Fault>,
    ) -> Result<Vec<T>, Fault> {
        let values = self.value.as_array().ok_or_else(|| self.mismatch("a list in [brackets]"))?;
        if values.len() > max_len {
            return Err(self.fault(format!("has {} entries, and the limit is {max_len}", values.len())));
        }
        let mut items = Vec::new();
        for (index, value) in values.iter().enumerate() {
            let value = Value { path: format!("{}[{index}]", self.path), value: value.get_ref() };
            let item = read(&value)?;
            if items.contains(&item) {
                return Err(value.fault("is listed twice"));
            }
            items.push(item);
        }
        Ok(items)
    }

    /// The entries of a table whose keys the user chooses, in the order written.
    pub fn entries(&self) -> Result<Vec<(&'a str, Value<'a>)>, Fault> {
        Ok(entries(&self.path, self.value.as_table().ok_or_else(|| self.mismatch("a table"))?))
    }

    pub fn table(&self, fields: &Fields) -> Result<Table<'a>, Fault> {
        Table::new(&self.path, self.value.as_table().ok_or_else(|| self.mismatch("a table"))?, fields)
    }
}

fn entries<'a>(path: &str, table: &'a DeTable<'a>) -> Vec<(&'a str, Value<'a>)> {
    let mut entries: Vec<_> = table.iter().collect();
    entries.sort_by_key(|(key, _)| key.span().start);
    let named = entries.into_iter().map(|(key, value)| (&**key.get_ref(), value.get_ref()));
    named.map(|(key, value)| (key, Value { path: child(path, key), value })).collect()
}

/// The fields that a kind of table may have.
pub(crate) struct Fields {
    pub known: &'static [&'static str],
}

/// A table that has no unknown field.
pub(crate) struct Table<'a> {
    path: String,
    entries: Vec<(&'a str, Value<'a>)>,
}

impl<'a> Table<'a> {
    pub fn new(path: &str, table: &'a DeTable<'a>, fields: &Fields) -> Result<Self, Fault> {
        let entries = entries(path, table);
        let Some((key, value)) = entries.iter().find(|(key, _)| !fields.known.contains(key)) else {
            return Ok(Self { path: path.into(), entries });
        };
        let hint = match *key {
            "listeners" | "target" => {
                "it belongs at the top of the document, before the first [table]".into()
            }
            _ => suggestion(key, fields.known.iter().copied())
                .unwrap_or_else(|| format!("the fields here are {}", fields.known.join(", "))),
        };
        Err(value.fault(format!("unknown field; {hint}")))
    }

    pub fn get(&self, field: &str) -> Option<&Value<'a>> {
        self.entries.iter().find(|(key, _)| *key == field).map(|(_, value)| value)
    }

    pub fn optional<T>(
        &self,
        field: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T, Fault>,
    ) -> Result<Option<T>, Fault> {
        self.get(field).map(read).transpose()
    }

    pub fn or_default<T: Default>(
        &self,
        field: &str,
        read: impl FnOnce(&Value<'a>) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        self.optional(field, read).map(Option::unwrap_or_default)
    }

    /// `remedy` tells a user who left the field out what to write.
    pub fn required(&self, field: &str, remedy: &str) -> Result<&Value<'a>, Fault> {
        self.get(field).ok_or_else(|| self.fault(field, format!("is missing; {remedy}")))
    }

    pub fn fault(&self, field: &str, message: impl Display) -> Fault {
        Fault::new(child(&self.path, field), message)
    }
}
