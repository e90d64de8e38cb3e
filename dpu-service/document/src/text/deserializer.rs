//! Hands a parsed TOML tree to serde.
//!
//! The `toml` crate's own deserializer would not do. Its errors repeat the value, which may be a pasted
//! secret, and name neither the field nor a likely spelling. It also turns `20.000` into 20, where the author
//! may have meant 20,000. This one fails with a [`Fault`], and passes numbers on as they were written.

use serde::de::{self, DeserializeOwned, DeserializeSeed, Error, IntoDeserializer, Unexpected, Visitor};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::fault::{Fault, InField};
use crate::model::value::check_string;

pub(crate) fn deserialize<T: DeserializeOwned>(tree: DeTable<'_>) -> Result<T, Fault> {
    T::deserialize(Node(&DeValue::Table(tree)))
}

#[derive(Clone, Copy)]
struct Node<'a>(&'a DeValue<'a>);

impl<'a> Node<'a> {
    fn mismatch(self, expected: &str) -> Fault {
        Fault::invalid_type(Unexpected::Other(self.0.type_str()), &expected)
    }

    fn string(self) -> Result<&'a str, Fault> {
        check_string(self.0.as_str().ok_or_else(|| self.mismatch("text in quotes"))?)
    }

    /// The text of a number, whether it is bare or in quotes.
    fn number(self) -> Result<String, Fault> {
        match self.0 {
            DeValue::Integer(integer) => i128::from_str_radix(integer.as_str(), integer.radix())
                .map(|number| number.to_string())
                .map_err(|_| Fault::here("is too large")),
            // Only an exponent is worked out here.
            DeValue::Float(float) => match float.as_str().parse::<f64>() {
                Ok(number) if float.as_str().contains(['e', 'E']) => Ok(number.to_string()),
                _ => Ok(float.as_str().into()),
            },
            DeValue::String(_) => self.string().map(String::from),
            _ => Err(self.mismatch("a number")),
        }
    }
}

impl<'de> de::Deserializer<'de> for Node<'_> {
    type Error = Fault;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        match self.0 {
            DeValue::String(_) => self.deserialize_string(visitor),
            DeValue::Integer(_) | DeValue::Float(_) => visitor.visit_string(self.number()?),
            DeValue::Array(_) => self.deserialize_seq(visitor),
            DeValue::Table(_) => self.deserialize_map(visitor),
            other => Err(Fault::invalid_type(Unexpected::Other(other.type_str()), &visitor)),
        }
    }

    fn deserialize_bool<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_bool(self.0.as_bool().ok_or_else(|| self.mismatch("true or false, without quotes"))?)
    }

    fn deserialize_u32<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let text = self.number()?;
        let number =
            text.parse().map_err(|_| Fault::here(format!("{text:?} is not a 32-bit whole number")))?;
        visitor.visit_u32(number)
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_str(self.string()?)
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        visitor.visit_some(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let items = self.0.as_array().ok_or_else(|| self.mismatch("a list in [brackets]"))?;
        visitor.visit_seq(Items(items.iter().enumerate()))
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Fault> {
        let table = self.0.as_table().ok_or_else(|| self.mismatch("a table"))?;
        let entries = table.iter().map(|(key, value)| (&**key.get_ref(), Node(value.get_ref())));
        visitor.visit_map(Entries(entries.peekable()))
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Fault> {
        self.deserialize_map(visitor)
    }

    /// A word may be written in any case, with or without its hyphens.
    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &str,
        words: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Fault> {
        let letters = |word: &str| word.to_ascii_lowercase().replace(['-', '_', ' '], "");
        let written = self.string()?;
        let known = words.iter().find(|word| letters(word) == letters(written));
        visitor.visit_enum(known.copied().unwrap_or(written).into_deserializer())
    }

    // A number of another type needs an `Amount`, which gives it a unit and a range.
    serde::forward_to_deserialize_any! {
        i8 i16 i32 i64 u8 u16 u64 f32 f64 char str bytes byte_buf unit unit_struct newtype_struct tuple
        tuple_struct identifier ignored_any
    }
}

struct Items<'a>(std::iter::Enumerate<std::slice::Iter<'a, Spanned<DeValue<'a>>>>);

impl<'de> de::SeqAccess<'de> for Items<'_> {
    type Error = Fault;

    fn next_element_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<Option<T::Value>, Fault> {
        let Some((index, item)) = self.0.next() else { return Ok(None) };
        seed.deserialize(Node(item.get_ref())).map(Some).map_err(|fault| fault.in_entry(index))
    }
}

struct Entries<I: Iterator>(std::iter::Peekable<I>);

impl<'de, 'a, I: Iterator<Item = (&'a str, Node<'a>)>> de::MapAccess<'de> for Entries<I> {
    type Error = Fault;

    fn next_key_seed<K: DeserializeSeed<'de>>(&mut self, seed: K) -> Result<Option<K::Value>, Fault> {
        self.0.peek().map(|(key, _)| seed.deserialize(key.into_deserializer())).transpose()
    }

    fn next_value_seed<T: DeserializeSeed<'de>>(&mut self, seed: T) -> Result<T::Value, Fault> {
        let (key, value) = self.0.next().expect("serde asks for a value only after its key");
        seed.deserialize(value).in_field(key)
    }
}
