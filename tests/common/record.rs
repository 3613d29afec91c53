//! Saves each shader that the tests compile in the folder `LAZULI_TEST_SHADERS`, for `cargo xtask test-adapters`.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::PathBuf;
use tracing::field::Field;
use tracing::span::{Attributes, Id};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

struct Recorder(PathBuf);

impl<S: tracing::Subscriber> Layer<S> for Recorder {
    fn on_new_span(&self, span: &Attributes, _: &Id, _: Context<S>) {
        span.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            if field.name() == "wgsl" {
                let wgsl = format!("{value:?}");
                let name = format!("{:016x}.wgsl", BuildHasherDefault::<DefaultHasher>::new().hash_one(&wgsl));
                std::fs::write(self.0.join(name), wgsl).unwrap();
            }
        });
    }
}

pub fn start() {
    if let Some(folder) = std::env::var_os("LAZULI_TEST_SHADERS") {
        // Only the first call can succeed.
        let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Recorder(folder.into())));
    }
}
