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

/// What a definition is of.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Defined {
    /// An operation for which the transforms have rules of their own.
    Composite(Composite),
    /// Draws of a `shape` from a distribution. The transforms go through their definition.
    Draws { distribution: &'static str, shape: Vec<usize> },
}

/// The operation `kind` of `inputs`, as [`call_definition`] makes it.
#[track_caller]
pub(super) fn composite(
    kind: Composite,
    inputs: &[Array],
    definition: impl FnOnce(&[Array]) -> Vec<Array>,
) -> Vec<Array> {
    call_definition(Defined::Composite(kind), inputs, definition)
}

/// A call of `definition`, which is traced once for each set of shapes.
///
/// The definition must capture no array, so its numbers are `fixed`. It must check no index, and end on any input.
#[track_caller]
pub(crate) fn call_definition(
    defined: Defined,
    inputs: &[Array],
    definition: impl FnOnce(&[Array]) -> Vec<Array>,
) -> Vec<Array> {
    // They belong to no device, so they keep none open.
    type Definitions = LruCache<(Defined, Vec<Spec>), (Arc<Function>, Vec<Spec>)>;
    static DEFINITIONS: LazyLock<Mutex<Definitions>> = LazyLock::new(|| Mutex::new(LruCache::new(MAX_DEFINITIONS)));

    let callee = match defined {
        Defined::Composite(kind) => Callee::Composite(kind.into()),
        Defined::Draws { .. } => Callee::Plain,
    };
    let (device, key) = (inputs[0].device(), (defined, Vec::from_iter(inputs.iter().map(Spec::of))));
    let known = lock(&DEFINITIONS).get(&key).cloned();
    let (function, outputs) = known.unwrap_or_else(|| {
        let mut tracer = Tracer::new(device);
        tracer.may_not_run = true;
        let results = definition(&tracer.params(key.1.clone()));
        let Traced { function, outputs, captures }: Traced = tracer.finish(&results);
        assert!(captures.is_empty(), "the definition of {:?} captures {captures:?}", key.0);
        lock(&DEFINITIONS).put(key, (function.clone(), outputs.clone()));
        (function, outputs)
    });
    device.parts(Op::Call(function, callee), device.ids(inputs), &outputs)
}
