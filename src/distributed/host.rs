//! A tree of arrays on its way through host memory, which is all that MPI can reach.

use crate::checkpoint::Tensor;
use crate::{Array, Result, Source, Structure, Tree};

/// A tree, taken apart.
pub struct Leaves {
    pub arrays: Vec<Array>,
    structure: Structure,
}

impl Leaves {
    pub fn of(tree: impl Tree) -> Self {
        let mut arrays = Vec::new();
        Self { structure: tree.into_leaves(&mut arrays), arrays }
    }

    /// The name, dtype and shape of each array, on which the ranks must agree.
    pub fn describe(&self) -> String {
        let named = self.structure.paths("tree").into_iter().zip(&self.arrays);
        Vec::from_iter(named.map(|(path, array)| format!("{path} = {array:?}"))).join(", ")
    }

    /// The bytes of each array. They are all evaluated together.
    pub fn read(&self) -> Result<Vec<Vec<u8>>> {
        self.arrays.first().map_or(Ok(()), |first| first.device().eval_async(&self.arrays))?;
        let read = |(array, mut bytes): (&Array, Vec<u8>)| Tensor::from(array).read(0, &mut bytes).map(|()| bytes);
        self.arrays.iter().zip(self.blank()).map(read).collect()
    }

    /// Room for the bytes of each array.
    pub fn blank(&self) -> Vec<Vec<u8>> {
        self.arrays.iter().map(|array| vec![0; array.size() * array.dtype().size()]).collect()
    }

    /// A tree of the same structure, dtypes and shapes that has these bytes.
    pub fn with_bytes<T: Tree>(&self, bytes: Vec<Vec<u8>>) -> T {
        let upload = |(like, bytes): (&Array, _)| like.device().from_source(bytes, like.shape(), like.dtype());
        self.with_arrays(self.arrays.iter().zip(bytes).map(upload).collect())
    }

    /// A tree of the same structure that has these arrays.
    pub fn with_arrays<T: Tree>(&self, arrays: Vec<Array>) -> T {
        T::from_leaves(&self.structure, &mut arrays.into_iter())
    }
}
