//! One scrape's samples, which may be added in any order, and their text. No I/O.

use std::collections::BTreeMap;
use std::fmt;

use forebay_volume::Histogram;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, prometheus_text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

/// The upper bounds of latency buckets, in microseconds.
const BOUNDS: [u32; 18] = [
    5, 10, 25, 50, 100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 1_000_000,
    5_000_000, 30_000_000,
];

/// A name, without `forebay_` and a counter's `_total`, and its help.
type Family = (&'static str, &'static str);
pub(super) type Labels<'a> = &'a [(&'static str, &'a str)];
type Series = Vec<(Vec<(&'static str, String)>, Sample)>;

#[derive(Debug)]
enum Sample {
    Count(u64),
    Seconds(f64),
    Gauge(u64),
    Times { sum: f64, buckets: Vec<(f64, u64)> },
}

#[derive(Debug, Default)]
pub(super) struct Page(BTreeMap<(String, &'static str), Series>);

/// The metrics of one object: their names have its prefix, and their series its labels.
pub(super) struct Section<'a> {
    page: &'a mut Page,
    prefix: &'static str,
    labels: Labels<'a>,
}

impl Page {
    pub fn section<'a>(&'a mut self, prefix: &'static str, labels: Labels<'a>) -> Section<'a> {
        Section { page: self, prefix, labels }
    }

    pub fn text(self) -> String {
        let mut registry = Registry::default();
        let mut text = String::new();
        registry.register_collector(Box::new(self));
        prometheus_text::encode(&mut text, &registry).expect("a string takes all");
        text
    }
}

impl Section<'_> {
    fn add(&mut self, (name, help): Family, labels: Labels, sample: Sample) {
        let labels =
            self.labels.iter().chain(labels).map(|(name, value)| (*name, value.to_string())).collect();
        let family = (format!("forebay_{}{name}", self.prefix), help);
        self.page.0.entry(family).or_default().push((labels, sample));
    }

    pub fn count(&mut self, family: Family, labels: Labels, count: u64) {
        self.add(family, labels, Sample::Count(count));
    }

    pub fn seconds(&mut self, family: Family, nanos: u64) {
        self.add(family, &[], Sample::Seconds(nanos as f64 / 1e9));
    }

    pub fn gauge(&mut self, family: Family, labels: Labels, value: impl Into<u64>) {
        self.add(family, labels, Sample::Gauge(value.into()));
    }

    pub fn times(&mut self, family: Family, labels: Labels, histogram: &Histogram) {
        let bounds = BOUNDS.iter().map(|micros| f64::from(*micros) / 1e6).chain([f64::INFINITY]);
        let mut sum = 0.0;
        let mut buckets = bounds.map(|bound| (bound, 0)).collect::<Vec<_>>();
        for (nanos, count) in histogram {
            buckets[BOUNDS.partition_point(|micros| u64::from(*micros) * 1000 < *nanos)].1 += count;
            sum += *nanos as f64 / 1e9 * *count as f64;
        }
        self.add(family, labels, Sample::Times { sum, buckets });
    }
}

impl Collector for Page {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        for ((name, help), series) in &self.0 {
            let kind = match series[0].1 {
                Sample::Count(_) | Sample::Seconds(_) => MetricType::Counter,
                Sample::Gauge(_) => MetricType::Gauge,
                Sample::Times { .. } => MetricType::Histogram,
            };
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, sample) in series {
                let mut metric = family.encode_family(labels)?;
                match sample {
                    Sample::Count(count) => metric.encode_counter::<NoLabelSet, _, u64>(count, None),
                    Sample::Seconds(seconds) => metric.encode_counter::<NoLabelSet, _, u64>(seconds, None),
                    Sample::Gauge(value) => metric.encode_gauge(&(*value as f64)),
                    Sample::Times { sum, buckets } => {
                        let count = buckets.iter().map(|(_, count)| count).sum();
                        metric.encode_histogram::<NoLabelSet>(*sum, count, buckets, None)
                    }
                }?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_fall_into_their_buckets_and_labels_stay_text() {
        let mut page = Page::default();
        let times = [(5_000, 2), (5_001, 3), (100_000_000_000, 1)].into();
        page.section("a_", &[("name", "\"} 1\n\\")]).times(("seconds", "Help."), &[], &times);
        let text = page.text();
        let counts: Vec<_> = text
            .lines()
            .filter(|it| it.contains("_bucket"))
            .map(|it| it.rsplit(' ').next().unwrap())
            .collect();
        assert_eq!((&counts[..3], &counts[BOUNDS.len() - 1..]), (&["2", "5", "5"][..], &["5", "6"][..]));
        assert!(text.contains(r#"forebay_a_seconds_count{name="\"} 1\n\\"} 6"#), "{text}");
    }
}
