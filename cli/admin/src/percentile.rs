//! Percentiles of a histogram, whoever made it and whatever it weighs.

/// The least value that, with those below it, holds `fraction` of the weight. `buckets` are values in ascending
/// order, each with its weight. There is no percentile if nothing has any weight.
pub fn percentile<T>(buckets: impl Iterator<Item = (T, f64)> + Clone, fraction: f64) -> Option<T> {
    let wanted = fraction * buckets.clone().map(|(_, weight)| weight).sum::<f64>();
    let mut seen = 0.0;
    for (value, weight) in buckets {
        seen += weight;
        if seen > 0.0 && seen >= wanted {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::percentile;

    #[test]
    fn a_percentile_is_a_value_that_has_weight() {
        let buckets = [(1, 0.0), (2, 50.0), (3, 49.0), (4, 1.0), (5, 0.0)].into_iter();
        let found = [0.0, 0.5, 0.51, 0.99, 1.0].map(|fraction| percentile(buckets.clone(), fraction));
        assert_eq!(found, [2, 2, 3, 3, 4].map(Some));
        assert_eq!(percentile([(1, 0.0)].into_iter(), 0.5), None);
    }
}
