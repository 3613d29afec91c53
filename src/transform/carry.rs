//! The check that every kind of loop makes of its body.

use crate::array::Spec;
use crate::{Array, Structure};

/// Panics unless a body gave back a carry like the one that it was given.
#[track_caller]
pub fn check_carry(operation: &str, before: (&[Array], &Structure), after: (&[Array], &Structure)) {
    let paths = || before.1.paths("carry");
    assert!(
        before.1 == after.1,
        "{operation}: the body was given {:?}, and returned {:?}",
        paths(),
        after.1.paths("carry")
    );
    for (leaf, (old, new)) in before.0.iter().zip(after.0).enumerate() {
        assert!(
            Spec::of(old) == Spec::of(new),
            "{operation}: the body changed `{}` from {old:?} to {new:?}",
            paths()[leaf]
        );
    }
}
