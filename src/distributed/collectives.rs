//! Moving trees of arrays among the ranks.
//!
//! Each operation reads its arrays before it speaks to another rank, so a rank that fails has sent nothing.

use super::Group;
use super::host::Leaves;
use crate::{Array, DType, Element, Error, Result, Tree};
use mpi::collective::SystemOperation;
use mpi::traits::{CommunicatorCollectives, Destination, Equivalence, Root, Source};

/// MPI counts the elements of a message in an `int`.
const MAX_MESSAGE: usize = i32::MAX as usize;

/// The ranks that take part in an operation must pass trees of the same structure, dtypes and shapes. If they do not,
/// or are in different operations, they panic with what each of them was doing.
impl Group {
    /// The sum of each array over all ranks. Half types are added in f32, and rounded once.
    ///
    /// It panics for `bool` and `u8`, which are too narrow for a sum.
    #[track_caller]
    pub fn all_sum<T: Tree>(&self, tree: T) -> Result<T> {
        let leaves = Leaves::of(tree);
        let is_narrow = |array: &Array| matches!(array.dtype(), DType::Bool | DType::U8);
        assert!(!leaves.arrays.iter().any(is_narrow), "all_sum: cast bool and u8 to i32 first: {}", leaves.describe());
        let widened = |array: &Array| if array.dtype().is_float() { array.astype(DType::F32) } else { array.clone() };
        let mut sums = Vec::from_iter(leaves.arrays.iter().map(widened));
        sums.first().map_or(Ok(()), |first| first.device().eval_async(&sums))?;
        let (floats, signed, unsigned) = (joined::<f32>(&sums)?, joined::<i32>(&sums)?, joined::<u32>(&sums)?);

        self.agree_with_all(&format!("sums {}", leaves.describe()));
        self.sum_into(&floats, &mut sums);
        self.sum_into(&signed, &mut sums);
        self.sum_into(&unsigned, &mut sums);
        Ok(leaves.with_arrays(sums.iter().zip(&leaves.arrays).map(|(sum, like)| sum.astype(like.dtype())).collect()))
    }

    /// Sums `own`, which is [`joined`] from `arrays`, over the ranks, and puts the sums in the place of those arrays.
    fn sum_into<E: Element + Equivalence>(&self, own: &[E], arrays: &mut [Array]) {
        let mut totals = own.to_vec();
        for (own, totals) in own.chunks(MAX_MESSAGE).zip(totals.chunks_mut(MAX_MESSAGE)) {
            self.world.all_reduce_into(own, totals, SystemOperation::sum());
        }
        let mut start = 0;
        for array in arrays.iter_mut().filter(|array| array.dtype() == E::DTYPE) {
            *array = array.device().array(&totals[start..][..array.size()], array.shape());
            start += array.size();
        }
    }

    /// Each array of all ranks, joined along the first axis in the order of the ranks. Scalars make a vector.
    ///
    /// Each rank's part of an array may have up to 2 GiB.
    #[track_caller]
    pub fn all_gather<T: Tree>(&self, tree: T) -> Result<T> {
        let leaves = Leaves::of(tree);
        if let Some(array) = leaves.arrays.iter().find(|array| array.size() * array.dtype().size() > MAX_MESSAGE) {
            return Err(Error::Invalid(format!("all_gather: {array:?} has more than the 2 GiB that MPI takes")));
        }
        let parts = leaves.read()?;
        self.agree_with_all(&format!("gathers {}", leaves.describe()));
        let gathered = leaves.arrays.iter().zip(parts).map(|(like, part)| {
            let mut all = vec![0u8; part.len() * self.size()];
            self.world.all_gather_into(&part[..], &mut all[..]);
            let (rows, rest) = like.shape().split_first().unwrap_or((&1, &[]));
            like.device().from_source(all, [&[rows * self.size()], rest].concat(), like.dtype())
        });
        Ok(leaves.with_arrays(gathered.collect()))
    }

    /// The tree of the rank `root`. Those of the others give only the shapes and the device, and are not evaluated.
    #[track_caller]
    pub fn broadcast<T: Tree>(&self, tree: T, root: usize) -> Result<T> {
        let (leaves, sender, is_root) = (Leaves::of(tree), self.process(root), root == self.rank());
        let mut bytes = if is_root { leaves.read()? } else { leaves.blank() };
        self.agree_with_all(&format!("broadcasts {} from rank {root}", leaves.describe()));
        messages(&mut bytes).for_each(|message| sender.broadcast_into(message));
        Ok(if is_root { leaves.with_arrays(leaves.arrays.clone()) } else { leaves.with_bytes(bytes) })
    }

    /// Sends `tree` to the rank `to`, and waits until that rank has called [`Group::receive`].
    #[track_caller]
    pub fn send(&self, tree: impl Tree, to: usize) -> Result<()> {
        let (leaves, receiver) = (Leaves::of(tree), self.process(to));
        let mut bytes = leaves.read()?;
        self.agree_on_transfer(&leaves, self.rank(), to);
        messages(&mut bytes).for_each(|message| receiver.send(message));
        Ok(())
    }

    /// The tree that the rank `from` sends. `like` gives only its shapes and its device, and is not evaluated.
    #[track_caller]
    pub fn receive<T: Tree>(&self, like: T, from: usize) -> T {
        let (leaves, sender) = (Leaves::of(like), self.process(from));
        let mut bytes = leaves.blank();
        self.agree_on_transfer(&leaves, from, self.rank());
        for message in messages(&mut bytes) {
            sender.receive_into(message);
        }
        leaves.with_bytes(bytes)
    }

    #[track_caller]
    fn agree_on_transfer(&self, leaves: &Leaves, from: usize, to: usize) {
        assert!(from != to, "rank {from} cannot send to itself");
        let other = if from == self.rank() { to } else { from };
        self.agree(&[other], &format!("passes {} from rank {from} to rank {to}", leaves.describe()));
    }
}

/// The elements of all those of `arrays` whose dtype is `E`, so that one message carries them.
fn joined<E: Element>(arrays: &[Array]) -> Result<Vec<E>> {
    let readings = arrays.iter().filter(|array| array.dtype() == E::DTYPE).map(Array::to_vec_async::<E>);
    let mut all = Vec::new();
    for reading in readings.collect::<Result<Vec<_>>>()? {
        all.extend(reading.wait()?);
    }
    Ok(all)
}

fn messages(bytes: &mut [Vec<u8>]) -> impl Iterator<Item = &mut [u8]> {
    bytes.iter_mut().flat_map(|array| array.chunks_mut(MAX_MESSAGE))
}
