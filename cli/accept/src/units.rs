//! What a figure counts, and how it is rounded for people.

use serde::Serialize;

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    BytesPerSecond,
    OperationsPerSecond,
    Seconds,
    Count,
}

impl Unit {
    /// To three digits.
    pub fn show(self, value: f64) -> String {
        let steps: &[(f64, &str)] = match self {
            _ if value == 0.0 => return "0".into(),
            Self::BytesPerSecond => {
                &[(1e12, " TB/s"), (1e9, " GB/s"), (1e6, " MB/s"), (1e3, " kB/s"), (1.0, " B/s")]
            }
            Self::OperationsPerSecond => &[(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")],
            Self::Seconds => &[(1.0, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns")],
            Self::Count => &[(1.0, "")],
        };
        let smallest = &steps[steps.len() - 1];
        let (factor, name) = steps.iter().find(|(factor, _)| value >= 0.9995 * factor).unwrap_or(smallest);
        let scaled = value / factor;
        let scale = 10f64.powi((2 - scaled.log10().floor() as i32).max(0));
        format!("{}{name}", (scaled * scale).round() / scale)
    }
}

#[cfg(test)]
mod tests {
    use super::Unit::*;

    #[test]
    fn figures_have_three_digits_in_the_nearest_unit() {
        for (unit, value, text) in [
            (BytesPerSecond, 23_349e6, "23.3 GB/s"),
            (BytesPerSecond, 999_900.0, "1 MB/s"),
            (OperationsPerSecond, 0.5, "0.5/s"),
            (OperationsPerSecond, 57_000.0, "57k/s"),
            (Seconds, 0.000_013_84, "13.8 µs"),
            (Seconds, 3600.0, "3600 s"),
            (Count, 0.0, "0"),
        ] {
            assert_eq!(unit.show(value), text);
        }
    }
}
