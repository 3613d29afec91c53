//! Operations that are one node of the graph, and carry their definition in plainer operations.

use crate::Array;
use crate::array::Spec;
use crate::array::trace::{Traced, Tracer};
use crate::graph::{Callee, Composite, Function, Op};
use crate::runtime::lock;
use lru::LruCache;
use std::num::NonZeroUsize;
use std::sync::{Arc, LazyLock, Mutex};

const MAX_DEFINITIONS: NonZeroUsize = NonZeroUsize::new(64).unwrap();

/// The operation `kind` of `inputs`. Its `definition` is traced once for each set of shapes, if it captures no array.
/// So its numbers should be `fixed`.
#[track_caller]
pub(super) fn composite(kind: Composite, inputs: &[&Array], definition: impl FnOnce(&[Array]) -> Array) -> Array {
    // They belong to no device, so they keep none open.
    type Definitions = LruCache<(Composite, Vec<Spec>), (Arc<Function>, Vec<Spec>)>;
    static DEFINITIONS: LazyLock<Mutex<Definitions>> = LazyLock::new(|| Mutex::new(LruCache::new(MAX_DEFINITIONS)));

    let (device, key) = (inputs[0].device(), (kind, Vec::from_iter(inputs.iter().copied().map(Spec::of))));
    let known = lock(&DEFINITIONS).get(&key).cloned();
    let traced =
        known.map(|(function, outputs)| Traced { function, outputs, captures: Vec::new() }).unwrap_or_else(|| {
            let mut tracer = Tracer::new(device);
            let result = definition(&tracer.params(key.1.clone()));
            let traced: Traced = tracer.finish(&[result]);
            if traced.captures.is_empty() {
                lock(&DEFINITIONS).put(key, (traced.function.clone(), traced.outputs.clone()));
            }
            traced
        });
    let inputs = device.ids(inputs.iter().copied().chain(&traced.captures));
    device.parts(Op::Call(traced.function, Callee::Composite(kind)), inputs, &traced.outputs).remove(0)
}
