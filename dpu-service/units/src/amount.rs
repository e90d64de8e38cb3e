//! The numeric fields of a document, each with a unit and a range.
//!
//! [`amount!`](crate::amount) declares a kind of amount, and a field takes it with `#[serde(with = "Kind")]`.
//! The field keeps an ordinary type, such as `Option<Duration>`, and [`Amount`] must be in scope.

use std::fmt;
use std::num::{NonZeroU32, NonZeroU64};
use std::ops::RangeInclusive;
use std::time::Duration;

use serde::de::{self, Visitor};
use serde::{Deserializer, Serializer};

use crate::text::{self, UnitError};

/// Declares a kind of [`Amount`] by its name, its [`Unit`] and its range.
#[macro_export]
macro_rules! amount {
    ($vis:vis $name:ident: $unit:ident, $range:expr) => {
        $vis enum $name {}

        impl $crate::Amount for $name {
            const UNIT: $crate::Unit = $crate::Unit::$unit;
            const RANGE: std::ops::RangeInclusive<u64> = $range;
        }
    };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// Digits alone, as for an identifier.
    Integer,
    /// Such as `20k`.
    Count,
    /// Bytes.
    Size,
    /// Bytes a second.
    Bandwidth,
    /// Nanoseconds.
    Time,
}

impl Unit {
    fn parse(self, text: &str) -> Result<u64, UnitError> {
        match self {
            Self::Integer => text::parse_integer(text),
            Self::Count => text::parse_count(text),
            Self::Size => text::parse_size(text),
            Self::Bandwidth => text::parse_bandwidth(text),
            Self::Time => text::parse_duration(text).map(nanos),
        }
    }

    pub fn format(self, number: u64) -> String {
        match self {
            Self::Integer | Self::Count => number.to_string(),
            Self::Size => text::format_size(number),
            Self::Bandwidth => text::format_bandwidth(number),
            Self::Time => text::format_duration(Duration::from_nanos(number)),
        }
    }
}

/// Reads a number in this unit from its text.
impl Visitor<'_> for Unit {
    type Value = u64;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a number")
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<u64, E> {
        self.parse(text).map_err(E::custom)
    }
}

pub const fn nanos(time: Duration) -> u64 {
    time.as_nanos() as u64
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("must be from {} to {}", unit.format(*range.start()), unit.format(*range.end()))]
pub struct OutOfRange {
    unit: Unit,
    range: RangeInclusive<u64>,
}

/// A kind of numeric field.
pub trait Amount {
    const UNIT: Unit;
    const RANGE: RangeInclusive<u64>;

    fn check<T: Number>(number: u64) -> Result<T, OutOfRange> {
        match T::from_u64(number) {
            Some(value) if Self::RANGE.contains(&number) => Ok(value),
            _ => Err(OutOfRange { unit: Self::UNIT, range: Self::RANGE }),
        }
    }

    /// The deserializer must give even a bare number as text, so that `20.000` is seen to be ambiguous.
    fn deserialize<'de, T: Number, D: Deserializer<'de>>(deserializer: D) -> Result<T, D::Error> {
        let number = deserializer.deserialize_any(Self::UNIT)?;
        Self::check(number).map_err(de::Error::custom)
    }

    fn serialize<S: Serializer>(value: &impl Number, serializer: S) -> Result<S::Ok, S::Error> {
        match (value.to_u64(), Self::UNIT) {
            (None, _) => serializer.serialize_none(),
            (Some(number), Unit::Integer | Unit::Count) => serializer.serialize_u64(number),
            (Some(number), unit) => serializer.serialize_str(&unit.format(number)),
        }
    }
}

/// A type in which a field can keep an amount.
pub trait Number: Sized {
    /// `None` if it does not fit.
    fn from_u64(number: u64) -> Option<Self>;

    /// `None` if the field is not set.
    fn to_u64(&self) -> Option<u64>;
}

macro_rules! numbers {
    ($($type:ty: $from:expr, $to:expr;)*) => {$(
        impl Number for $type {
            fn from_u64(number: u64) -> Option<Self> {
                $from(number)
            }

            fn to_u64(&self) -> Option<u64> {
                Some($to(*self))
            }
        }
    )*};
}

numbers! {
    u8: |number| u8::try_from(number).ok(), u64::from;
    u16: |number| u16::try_from(number).ok(), u64::from;
    u32: |number| u32::try_from(number).ok(), u64::from;
    u64: Some, u64::from;
    NonZeroU32: |number| u32::from_u64(number).and_then(NonZeroU32::new), |it| u64::from(u32::from(it));
    NonZeroU64: NonZeroU64::new, u64::from;
    Duration: |number| Some(Duration::from_nanos(number)), nanos;
}

impl<T: Number> Number for Option<T> {
    fn from_u64(number: u64) -> Option<Self> {
        T::from_u64(number).map(Some)
    }

    fn to_u64(&self) -> Option<u64> {
        self.as_ref()?.to_u64()
    }
}
