//! An axis for each array of a tree.

use crate::Structure;

/// Which axis holds the lanes in each array of a tree, for [`Vmap`](crate::Vmap).
///
/// An axis, or `None`, stands for all the arrays. A tuple or a list has an entry for each part of the tree, and these
/// nest: `(0, None)` maps the first of two inputs. The parts of a struct are its fields, and those of a map its values
/// in the order of their keys.
#[derive(Clone, Debug)]
pub struct TreeAxes(Axes);

#[derive(Clone, Debug)]
enum Axes {
    All(Option<isize>),
    Parts(Vec<TreeAxes>),
}

impl Default for TreeAxes {
    fn default() -> Self {
        0.into()
    }
}

impl TreeAxes {
    /// The axis of each array of a tree with this `structure`.
    #[track_caller]
    pub(super) fn of_leaves(&self, setting: &str, structure: &Structure) -> Vec<Option<isize>> {
        let parts = match &self.0 {
            Axes::All(axis) => return vec![*axis; structure.paths("").len()],
            Axes::Parts(parts) => parts,
        };
        let (given, wanted) = (parts.len(), structure.children().count());
        assert!(given == wanted, "vmap: `{setting}` has {given} entries, for a tree of {wanted} parts");
        let mut axes = Vec::new();
        for (part, child) in parts.iter().zip(structure.children()) {
            axes.extend(part.of_leaves(setting, child));
        }
        axes
    }
}

impl From<isize> for TreeAxes {
    fn from(axis: isize) -> Self {
        Some(axis).into()
    }
}

impl From<Option<isize>> for TreeAxes {
    fn from(axis: Option<isize>) -> Self {
        Self(Axes::All(axis))
    }
}

impl<A: Into<TreeAxes>> From<Vec<A>> for TreeAxes {
    fn from(parts: Vec<A>) -> Self {
        Self(Axes::Parts(parts.into_iter().map(Into::into).collect()))
    }
}

impl<A: Into<TreeAxes>, const N: usize> From<[A; N]> for TreeAxes {
    fn from(parts: [A; N]) -> Self {
        Vec::from(parts).into()
    }
}

macro_rules! tuples {
    ($(($($type:ident $field:tt),+))*) => {$(
        impl<$($type: Into<TreeAxes>),+> From<($($type,)+)> for TreeAxes {
            fn from(parts: ($($type,)+)) -> Self {
                Self(Axes::Parts(vec![$(parts.$field.into()),+]))
            }
        }
    )*};
}

tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
}
