//! Nested collections of arrays.

use crate::Array;
use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};

/// Arrays in tuples, lists, maps, options and your own structs, nested in any way.
///
/// The carries, inputs and outputs of loops and compiled functions are trees. [`tree!`](crate::tree) makes a struct one.
pub trait Tree: Sized {
    /// Appends its arrays to `leaves`, and says how they were arranged.
    fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure;

    /// Undoes [`Tree::into_leaves`], taking as many arrays from `leaves` as that gave.
    fn from_leaves(structure: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self;
}

/// A [`Tree`] without its arrays.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Structure {
    /// One array.
    Leaf,
    /// Numbered subtrees.
    List(Vec<Structure>),
    /// Named subtrees.
    Fields(Vec<(Cow<'static, str>, Structure)>),
}

impl Structure {
    /// The subtrees, in order.
    pub fn children(&self) -> impl Iterator<Item = &Structure> {
        let (list, fields) = match self {
            Self::Leaf => (&[][..], &[][..]),
            Self::List(list) => (&list[..], &[][..]),
            Self::Fields(fields) => (&[][..], &fields[..]),
        };
        list.iter().chain(fields.iter().map(|field| &field.1))
    }

    /// The path from `root` to each array, such as `carry.0.velocity`.
    pub fn paths(&self, root: &str) -> Vec<String> {
        match self {
            Self::Leaf => vec![root.to_owned()],
            Self::List(list) => {
                list.iter().zip(0..).flat_map(|(child, i)| child.paths(&format!("{root}.{i}"))).collect()
            }
            Self::Fields(fields) => {
                fields.iter().flat_map(|(name, child)| child.paths(&format!("{root}.{name}"))).collect()
            }
        }
    }
}

pub(crate) fn flatten(tree: impl Tree) -> (Vec<Array>, Structure) {
    let mut leaves = Vec::new();
    let structure = tree.into_leaves(&mut leaves);
    (leaves, structure)
}

pub(crate) fn unflatten<T: Tree>(structure: &Structure, leaves: impl IntoIterator<Item = Array>) -> T {
    T::from_leaves(structure, &mut leaves.into_iter())
}

/// `tree`, with `change` applied to each of its arrays.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (a, b) = lazuli::tree_map((gpu.scalar(1), vec![gpu.scalar(2)]), |x| x * 10);
/// assert_eq!((a.item::<i32>()?, b[0].item::<i32>()?), (10, 20));
/// # Ok::<(), lazuli::Error>(())
/// ```
pub fn tree_map<T: Tree>(tree: T, change: impl FnMut(Array) -> Array) -> T {
    let (leaves, structure) = flatten(tree);
    unflatten(&structure, leaves.into_iter().map(change))
}

/// A tree of `combine` applied to each array of `first` and its partner in `second`, which has the same structure.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (old, new) = ([gpu.scalar(1), gpu.scalar(2)], [gpu.scalar(3), gpu.scalar(4)]);
/// let accepted = gpu.scalar(true);
/// let [_, last] = lazuli::tree_zip(new, old, |new, old| accepted.select(new, old));
/// assert_eq!(last.item::<i32>()?, 4);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn tree_zip<T: Tree>(first: T, second: T, mut combine: impl FnMut(Array, Array) -> Array) -> T {
    let ((firsts, structure), (seconds, other)) = (flatten(first), flatten(second));
    assert!(
        structure == other,
        "tree_zip: one tree has {:?}, and the other {:?}",
        structure.paths(""),
        other.paths("")
    );
    unflatten(&structure, firsts.into_iter().zip(seconds).map(|(first, second)| combine(first, second)))
}

const MISMATCH: &str = "the structure came from this type";

impl Tree for Array {
    fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure {
        leaves.push(self);
        Structure::Leaf
    }

    fn from_leaves(_: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self {
        leaves.next().expect(MISMATCH)
    }
}

impl<T: Tree> Tree for Vec<T> {
    fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure {
        Structure::List(self.into_iter().map(|child| child.into_leaves(leaves)).collect())
    }

    fn from_leaves(structure: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self {
        structure.children().map(|child| T::from_leaves(child, leaves)).collect()
    }
}

impl<T: Tree, const N: usize> Tree for [T; N] {
    fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure {
        Vec::from(self).into_leaves(leaves)
    }

    fn from_leaves(structure: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self {
        Vec::from_leaves(structure, leaves).try_into().ok().expect(MISMATCH)
    }
}

impl<T: Tree> Tree for Option<T> {
    fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure {
        Vec::from_iter(self).into_leaves(leaves)
    }

    fn from_leaves(structure: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self {
        Vec::from_leaves(structure, leaves).pop()
    }
}

impl<T: Tree> Tree for BTreeMap<String, T> {
    fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure {
        Structure::Fields(self.into_iter().map(|(name, child)| (name.into(), child.into_leaves(leaves))).collect())
    }

    fn from_leaves(structure: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self {
        let Structure::Fields(fields) = structure else { panic!("{MISMATCH}") };
        fields.iter().map(|(name, child)| (name.to_string(), T::from_leaves(child, leaves))).collect()
    }
}

impl<T: Tree, S: std::hash::BuildHasher + Default> Tree for HashMap<String, T, S> {
    fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure {
        BTreeMap::from_iter(self).into_leaves(leaves)
    }

    fn from_leaves(structure: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self {
        BTreeMap::from_leaves(structure, leaves).into_iter().collect()
    }
}

impl Tree for () {
    fn into_leaves(self, _: &mut Vec<Array>) -> Structure {
        Structure::List(Vec::new())
    }

    fn from_leaves(_: &Structure, _: &mut impl Iterator<Item = Array>) -> Self {}
}

macro_rules! tuples {
    ($(($($type:ident $field:tt),+))*) => {$(
        impl<$($type: Tree),+> Tree for ($($type,)+) {
            fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure {
                Structure::List(vec![$(self.$field.into_leaves(leaves)),+])
            }

            fn from_leaves(structure: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self {
                let mut children = structure.children();
                ($($type::from_leaves(children.next().expect(MISMATCH), leaves),)+)
            }
        }
    )*};
}

tuples! {
    (A 0) (A 0, B 1) (A 0, B 1, C 2) (A 0, B 1, C 2, D 3) (A 0, B 1, C 2, D 3, E 4) (A 0, B 1, C 2, D 3, E 4, F 5)
}

/// Makes a struct a [`Tree`], given all its fields, which must be trees themselves.
///
/// ```
/// struct State {
///     position: lazuli::Array,
///     velocity: lazuli::Array,
/// }
/// lazuli::tree!(State { position, velocity });
/// ```
#[macro_export]
macro_rules! tree {
    ($name:ty { $($field:ident),+ $(,)? }) => {
        impl $crate::Tree for $name {
            fn into_leaves(self, leaves: &mut ::std::vec::Vec<$crate::Array>) -> $crate::Structure {
                $crate::Structure::Fields(::std::vec![
                    $((::std::stringify!($field).into(), $crate::Tree::into_leaves(self.$field, leaves))),+
                ])
            }

            fn from_leaves(structure: &$crate::Structure, leaves: &mut impl ::std::iter::Iterator<Item = $crate::Array>) -> Self {
                let mut children = structure.children();
                Self { $($field: $crate::Tree::from_leaves(children.next().expect("one for each field"), leaves)),+ }
            }
        }
    };
}
