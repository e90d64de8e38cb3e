//! Reads single fields of a message. An empty string stands for a field that is not set.

use std::fmt::Display;
use std::str::FromStr;

use forebay_units::{Amount, Number};

use crate::fault::{Fault, InField};
use crate::model::value::check_string;

pub trait AmountField: Amount {
    fn read<T: Number>(field: &str, number: Option<impl Into<u64>>) -> Result<Option<T>, Fault> {
        number.map(|number| Self::check(number.into())).transpose().map_err(|cause| Fault::new(field, cause))
    }
}

impl<A: Amount> AmountField for A {}

fn parse<T: FromStr<Err: Display>>(text: &str) -> Result<T, Fault> {
    check_string(text)?.parse().map_err(Fault::here)
}

pub fn text<T: FromStr<Err: Display>>(field: &str, text: &str) -> Result<Option<T>, Fault> {
    if text.is_empty() { Ok(None) } else { parse(text).map(Some).in_field(field) }
}

pub fn texts<T: FromStr<Err: Display>>(field: &str, texts: Vec<String>) -> Result<Vec<T>, Fault> {
    list(field, texts, |text| parse(&text))
}

pub fn list<M, T>(field: &str, items: Vec<M>, read: impl Fn(M) -> Result<T, Fault>) -> Result<Vec<T>, Fault> {
    let read_entry = |(index, item)| read(item).map_err(|fault| fault.in_entry(index).within(field));
    items.into_iter().enumerate().map(read_entry).collect()
}

/// A nested message. One that is absent means the same as an empty one.
pub fn table<M: Default, T>(
    field: &str,
    message: Option<M>,
    read: impl FnOnce(M) -> Result<T, Fault>,
) -> Result<T, Fault> {
    read(message.unwrap_or_default()).in_field(field)
}

/// A value of a protobuf enum, which a newer client may have more of.
pub fn choice<E: TryFrom<i32>>(number: i32) -> Result<E, Fault> {
    E::try_from(number).map_err(|_| Fault::here(format!("{number} is not a value that this service knows")))
}

pub fn or_empty(value: &Option<impl ToString>) -> String {
    value.as_ref().map(ToString::to_string).unwrap_or_default()
}
