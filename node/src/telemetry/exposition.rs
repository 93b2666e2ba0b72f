//! Builds the text of `/metrics` from rows of labels and values.

use std::fmt::{self, Debug};

use prometheus_client::{
    encoding::{EncodeCounterValue, EncodeGaugeValue, EncodeMetric, MetricEncoder, text},
    metrics::{MetricType, counter::ConstCounter, gauge::ConstGauge, histogram::Histogram},
    registry::Registry,
};

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Values are validated names or fixed words, never a caller's text.
pub type Labels = Vec<(&'static str, String)>;

/// One scrape. Every name gets the prefix `slotmesh_`, and a counter's the suffix `_total`.
pub struct Exposition(Registry);

impl Default for Exposition {
    fn default() -> Self {
        Self(Registry::with_prefix("slotmesh"))
    }
}

impl Exposition {
    pub fn gauge<N>(&mut self, name: &str, help: &str, rows: impl IntoIterator<Item = (Labels, N)>)
    where
        N: EncodeGaugeValue + Debug + Send + Sync + 'static,
    {
        let rows = rows.into_iter().map(|(labels, value)| (labels, ConstGauge::new(value)));
        self.0.register(name, help, Rows(MetricType::Gauge, rows.collect()));
    }

    pub fn counter<N>(
        &mut self,
        name: &str,
        help: &str,
        rows: impl IntoIterator<Item = (Labels, N)>,
    ) where
        N: EncodeCounterValue + Debug + Send + Sync + 'static,
    {
        let rows = rows.into_iter().map(|(labels, value)| (labels, ConstCounter::new(value)));
        self.0.register(name, help, Rows(MetricType::Counter, rows.collect()));
    }

    pub(super) fn histogram(
        &mut self,
        name: &str,
        help: &str,
        rows: impl Iterator<Item = (Labels, Histogram)>,
    ) {
        self.0.register(name, help, Rows(MetricType::Histogram, rows.collect()));
    }

    pub fn finish(self) -> String {
        let mut text = String::new();
        text::encode(&mut text, &self.0).expect("writing to a string cannot fail");
        text
    }
}

/// A family that keeps its rows in the order given.
#[derive(Debug)]
struct Rows<M>(MetricType, Vec<(Labels, M)>);

impl<M: EncodeMetric> EncodeMetric for Rows<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        match self.1.as_slice() {
            [(labels, metric)] if labels.is_empty() => metric.encode(encoder),
            rows => rows
                .iter()
                .try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?)),
        }
    }

    fn metric_type(&self) -> MetricType {
        self.0
    }
}
