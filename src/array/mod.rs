//! The handles that users hold: [`Device`] and [`Array`].

mod checks;
mod device;
mod element;
mod embed;
mod evaluate;
#[cfg(feature = "ndarray")]
mod ndarray;
mod options;
mod pending;
mod read;
pub(crate) mod repeat;
pub(crate) mod trace;
mod weak;

pub use device::Device;
pub use element::Element;
pub(crate) use evaluate::Data;
pub use options::Options;
pub use pending::Pending;
pub use weak::WeakArray;

use crate::graph::{DType, Escaped, Id, Inputs, Node, Op, Type};
use std::fmt;
use std::sync::Arc;

/// An n-dimensional array on a [`Device`], computed when it is read.
///
/// It is a cheap handle: cloning shares the value, and dropping the last handle frees whatever only it needed,
/// evaluated or not. Operations never wait for the GPU. Names and broadcasting follow NumPy, and negative axes count
/// from the end.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let x = gpu.array(&[1.0f32, 2.0, 3.0, 4.0], [2, 2]);
/// let y = (&x * 10.0 + x.t()).sum(-1);
/// assert_eq!(y.to_vec::<f32>()?, [34.0, 76.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[derive(Clone)]
pub struct Array {
    node: Arc<Handle>,
    shape: Arc<[usize]>,
    dtype: DType,
}

/// One of the handles that the arena counts.
struct Handle {
    device: Device,
    id: Id,
}

impl Drop for Handle {
    fn drop(&mut self) {
        let freed = self.device.arena().release(self.id);
        drop(freed);
    }
}

pub(crate) const ESCAPED: &str = "an array from inside a traced function (the body of a loop, `compile` or `grad`) was used \
    outside it: return the array from the function instead";

/// The elements in `shape`.
#[track_caller]
pub(crate) fn count(shape: &[usize]) -> usize {
    let nonzero = shape.iter().try_fold(1isize, |count, &size| count.checked_mul(isize::try_from(size.max(1)).ok()?));
    assert!(nonzero.is_some_and(|count| count < 1 << 56), "the shape {shape:?} is too large");
    shape.iter().product()
}

impl Array {
    /// Takes over one handle to `id`.
    pub(crate) fn adopt(device: &Device, id: Id, dtype: DType, shape: &[usize]) -> Self {
        Self { node: Arc::new(Handle { device: device.clone(), id }), shape: shape.into(), dtype }
    }

    pub(crate) fn id(&self) -> Id {
        self.node.id
    }

    pub(crate) fn ty(&self) -> Type {
        Type::new(self.dtype, self.size())
    }

    /// Whether it depends on a parameter of a traced function.
    pub(crate) fn is_traced(&self) -> bool {
        self.device().arena().is_traced(self.id())
    }

    /// The same value under another shape of the same size.
    pub(crate) fn shaped(&self, shape: &[usize]) -> Self {
        debug_assert_eq!(count(shape), self.size());
        Self { node: self.node.clone(), shape: shape.into(), dtype: self.dtype }
    }

    /// The device that it lives on.
    pub fn device(&self) -> &Device {
        &self.node.device
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// How many axes it has.
    pub fn ndim(&self) -> usize {
        self.shape.len()
    }

    /// How many elements it has.
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    /// How many bytes its elements take.
    pub fn bytes(&self) -> u64 {
        (self.size() * self.dtype.size()) as u64
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(&self, axis: isize) -> usize {
        self.shape[self.axis("dim", axis)]
    }

    /// The number of an axis that may count from the end.
    #[track_caller]
    pub(crate) fn axis(&self, operation: &str, axis: isize) -> usize {
        let number = if axis < 0 { self.ndim().checked_add_signed(axis) } else { Some(axis as usize) };
        let Some(number) = number.filter(|&number| number < self.ndim()) else {
            panic!("{operation}: {self:?} has no axis {axis}")
        };
        number
    }
}

/// Shows the dtype and the shape, as in `f32[2, 3]`, and evaluates nothing.
impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Spec::of(self).fmt(f)
    }
}

impl Device {
    #[track_caller]
    pub(crate) fn ids<'a>(&self, arrays: impl IntoIterator<Item = &'a Array>) -> Inputs<Id> {
        let mut ids = Inputs::new();
        for array in arrays {
            assert!(array.device() == self, "{array:?} belongs to another device");
            ids.push(array.id());
        }
        ids
    }

    #[track_caller]
    fn push(&self, op: Op, inputs: Inputs<Id>, ty: Type) -> Id {
        let pushed = self.arena().push(Node { op, inputs, ty });
        match pushed {
            Ok(id) => id,
            Err(Escaped) => panic!("{ESCAPED}"),
        }
    }

    /// Adds an operation to the graph. An empty result needs no work, and so no inputs.
    #[track_caller]
    pub(crate) fn node(&self, op: Op, inputs: &[&Array], dtype: DType, shape: &[usize]) -> Array {
        let (inputs, ty) = (self.ids(inputs.iter().copied()), Type::new(dtype, count(shape)));
        let id = if ty.len == 0 { self.push(Op::Empty, Inputs::new(), ty) } else { self.push(op, inputs, ty) };
        Array::adopt(self, id, dtype, shape)
    }

    /// Adds an operation with several outputs.
    #[track_caller]
    pub(crate) fn parts(&self, op: Op, inputs: Inputs<Id>, outputs: &[Spec]) -> Vec<Array> {
        let whole = Array::adopt(self, self.push(op, inputs, Type::TUPLE), Type::TUPLE.dtype, &[]);
        let mut parts = Vec::with_capacity(outputs.len());
        for (part, spec) in outputs.iter().enumerate() {
            parts.push(self.node(Op::Part(part), &[&whole], spec.dtype, &spec.shape));
        }
        parts
    }

    #[track_caller]
    pub(crate) fn leaf(&self, data: Data, dtype: DType, shape: &[usize]) -> Array {
        let ty = Type::new(dtype, count(shape));
        let id = if ty.len == 0 { self.push(Op::Empty, Inputs::new(), ty) } else { self.arena().leaf(ty, data) };
        Array::adopt(self, id, dtype, shape)
    }
}

/// An array's dtype and shape.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Spec {
    pub dtype: DType,
    pub shape: Arc<[usize]>,
}

impl fmt::Debug for Spec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape)
    }
}

impl Spec {
    pub fn new(dtype: DType, shape: &[usize]) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// That of a value of the graph.
    pub fn flat(ty: Type) -> Self {
        Self::new(ty.dtype, &[ty.len])
    }

    pub fn of(array: &Array) -> Self {
        Self { dtype: array.dtype, shape: array.shape.clone() }
    }
}
