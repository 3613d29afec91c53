//! Functions that are traced once for each shape of input.

use super::tree::{flatten, unflatten};
use crate::array::Spec;
use crate::array::trace::{Traced, Tracer};
use crate::runtime::lock;
use crate::{Array, Device, Structure, Tree};
use lru::LruCache;
use std::num::NonZeroUsize;
use std::sync::{Arc, Mutex};

const MAX_TRACES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

type Signature = (Device, Structure, Vec<Spec>);

/// A function from [`compile`].
pub struct Compiled<I, O> {
    function: Box<dyn Fn(I) -> O + Send + Sync>,
    traces: Mutex<LruCache<Signature, Arc<(Traced, Structure)>>>,
}

/// Makes each call of `function` one node of the graph.
///
/// `function` runs once for each combination of input shapes and dtypes, on arrays without values; the last 64 are
/// remembered. Later calls skip building its graph, and none of its intermediate arrays is kept. Whatever it captures,
/// arrays and numbers alike, is fixed when it is traced: pass what changes as an input.
///
/// ```
/// # use lazuli::Array;
/// # let gpu = lazuli::Device::new()?;
/// let step = lazuli::compile(|(x, rate): (Array, Array)| &x - rate * x.tanh());
/// let mut x = gpu.linspace(-1.0, 1.0, 100);
/// for i in 1..10 {
///     x = step.call((x, gpu.scalar(1.0 / i as f32)));
/// }
/// # x.eval()?;
/// # Ok::<(), lazuli::Error>(())
/// ```
pub fn compile<I: Tree, O: Tree>(function: impl Fn(I) -> O + Send + Sync + 'static) -> Compiled<I, O> {
    Compiled { function: Box::new(function), traces: Mutex::new(LruCache::new(MAX_TRACES)) }
}

impl<I: Tree, O: Tree> Compiled<I, O> {
    /// Calls the function. An input that is given up here, with no clone left, can be updated in place.
    #[track_caller]
    pub fn call(&self, input: I) -> O {
        let (arguments, structure) = flatten(input);
        let Some(device) = arguments.first().map(Array::device) else {
            return (self.function)(unflatten(&structure, []));
        };
        let signature = (device.clone(), structure, arguments.iter().map(Spec::of).collect());
        let known = lock(&self.traces).get(&signature).cloned();
        let traced = match known {
            Some(traced) => traced,
            None => {
                let mut tracer = Tracer::new(device);
                let (results, outputs) =
                    flatten((self.function)(unflatten(&signature.1, tracer.params(signature.2.clone()))));
                let traced = Arc::new((tracer.finish(&results).with_numbers_merged(), outputs));
                lock(&self.traces).put(signature, traced.clone());
                traced
            }
        };
        unflatten(&traced.1, traced.0.call(device, &arguments))
    }
}
