//! The handles of the `metrics` crate, or no-op handles without that feature, so that no caller needs a `cfg`.

pub(crate) use handles::*;

#[cfg(feature = "metrics")]
mod handles {
    use std::cell::Cell;

    pub use metrics::{Counter, Gauge, Histogram};

    pub fn register_counter(name: &'static str, queue: &str) -> Counter {
        metrics::counter!(name, "queue" => queue.to_owned())
    }

    pub fn register_gauge(name: &'static str, queue: &str) -> Gauge {
        metrics::gauge!(name, "queue" => queue.to_owned())
    }

    pub fn register_histogram(name: &'static str, queue: &str) -> Histogram {
        metrics::histogram!(name, "queue" => queue.to_owned())
    }

    /// Whether a recorder backs `gauge`. The crate has no such query, but a no-op gauge never converts its argument.
    pub fn is_recorded(gauge: &Gauge) -> bool {
        struct ConversionProbe<'a>(&'a Cell<bool>);

        impl metrics::IntoF64 for ConversionProbe<'_> {
            fn into_f64(self) -> f64 {
                self.0.set(true);
                0.0
            }
        }

        let is_converted = Cell::new(false);
        gauge.increment(ConversionProbe(&is_converted));
        is_converted.get()
    }
}

#[cfg(not(feature = "metrics"))]
mod handles {
    pub use {NoopMetric as Counter, NoopMetric as Histogram};
    pub use {register_noop as register_counter, register_noop as register_gauge, register_noop as register_histogram};

    /// Its methods are named as those of the `metrics` crate.
    #[derive(Clone, Debug)]
    pub struct NoopMetric;

    impl NoopMetric {
        #[inline]
        pub fn increment(&self, _: u64) {}
        #[inline]
        pub fn set(&self, _: f64) {}
        #[inline]
        pub fn record(&self, _: std::time::Duration) {}
    }

    pub fn register_noop(_name: &'static str, _queue: &str) -> NoopMetric {
        NoopMetric
    }

    pub fn is_recorded(_gauge: &NoopMetric) -> bool {
        false
    }
}
