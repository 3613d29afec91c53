//! Keys, and the bits that they give.

use crate::array::count;
use crate::graph::Prim;
use crate::ops::elementwise::apply;
use crate::ops::operand::{Kind, fixed};
use crate::{Array, DType, Device, Operand, Structure, Tree, stack};

/// The state from which random numbers are drawn, or an array of such states.
///
/// A key from a seed is two numbers on the host, and so are the keys split from it: they cost no GPU work and leave
/// nothing in the graph. Keys are [`Tree`]s, so a loop can carry one, or scan over those of [`Key::split_n`].
///
/// Drawing a `shape` from an array of keys gives one such draw for each key, so its axes come first.
#[derive(Clone, Debug)]
pub struct Key {
    device: Device,
    words: Words,
}

#[derive(Clone, Debug)]
enum Words {
    Host([u32; 2]),
    Device([Array; 2]),
}

/// Threefry-2x32 of the block `(0, counter)`, as in `shaders/random.wgsl`.
fn threefry(key: [u32; 2], counter: u32) -> [u32; 2] {
    let schedule = [key[0], key[1], key[0] ^ key[1] ^ 0x1bd1_1bda];
    let (mut a, mut b) = (key[0], key[1].wrapping_add(counter));
    for round in 1..=5 {
        for turn in [[17, 29, 16, 24], [13, 15, 26, 6]][round % 2] {
            a = a.wrapping_add(b);
            b = b.rotate_left(turn) ^ a;
        }
        a = a.wrapping_add(schedule[round % 3]);
        b = b.wrapping_add(schedule[(round + 1) % 3]).wrapping_add(round as u32);
    }
    [a, b]
}

impl Key {
    /// The key of `seed`.
    pub fn new(device: &Device, seed: u64) -> Self {
        Self { device: device.clone(), words: Words::Host([(seed >> 32) as u32, seed as u32]) }
    }

    /// The keys whose words are the last axis of `data`, which is u32 `[..., 2]`. It undoes [`Key::data`].
    #[track_caller]
    pub fn from_data(data: &Array) -> Self {
        assert!(
            data.dtype() == DType::U32 && data.shape().last() == Some(&2),
            "from_data: {data:?} is not u32[..., 2]"
        );
        Self { device: data.device().clone(), words: Words::Device([0, 1].map(|word| data.at(-1, word))) }
    }

    /// The two words of each key, as u32 `[..., 2]`: what JAX calls `key_data`.
    pub fn data(&self) -> Array {
        stack(&self.arrays(), -1)
    }

    /// The shape of the array of keys. One key has no axes.
    pub fn shape(&self) -> &[usize] {
        match &self.words {
            Words::Host(_) => &[],
            Words::Device(words) => words[0].shape(),
        }
    }

    pub(super) fn device(&self) -> &Device {
        &self.device
    }

    fn arrays(&self) -> [Array; 2] {
        match &self.words {
            Words::Host(words) => words.map(|word| self.device.scalar(word)),
            Words::Device(words) => words.clone(),
        }
    }

    /// Hashes each of `counters` with each key.
    #[track_caller]
    pub(super) fn hash(&self, prim: Prim, counters: &Array) -> Array {
        let [first, second] =
            self.arrays().map(|word| word.shaped(&[self.shape(), &vec![1; counters.ndim()]].concat()));
        apply("random", prim, &self.device, &[first.into(), second.into(), counters.into()])
    }

    /// `N` new keys, independent of each other and of this one.
    pub fn split<const N: usize>(&self) -> [Key; N] {
        std::array::from_fn(|number| self.fold_in(fixed(number)))
    }

    /// The same keys as [`Key::split`] gives, as an array of `count` keys that a scan can take as its input.
    #[track_caller]
    pub fn split_n(&self, count: usize) -> Key {
        self.fold_in(self.device.iota(count))
    }

    /// A new key for each value of `data`, such as the number of a step. It is a number below 2³², or integers.
    #[track_caller]
    pub fn fold_in(&self, data: impl Into<Operand>) -> Key {
        let data = data.into();
        assert!(data.array().is_none_or(|array| array.dtype().is_integer()), "fold_in: {data:?} is not integers");
        let words = match (&self.words, &data.0) {
            (Words::Host(words), Kind::Number(number) | Kind::Fixed(number)) => {
                Words::Host(threefry(*words, number.bits("fold_in", DType::U32)))
            }
            _ => {
                let counters = data.resolve("fold_in", &self.device, DType::U32);
                Words::Device([self.hash(Prim::ThreefryFirst, &counters), self.hash(Prim::ThreefrySecond, &counters)])
            }
        };
        Self { device: self.device.clone(), words }
    }

    /// Uniform u32 values.
    #[track_caller]
    pub fn bits(&self, shape: impl AsRef<[usize]>) -> Array {
        self.hash_positions(Prim::ThreefryBits, shape.as_ref())
    }

    /// Hashes each position of `shape` with each key.
    #[track_caller]
    pub(super) fn hash_positions(&self, prim: Prim, shape: &[usize]) -> Array {
        self.hash(prim, &self.device.iota(count(shape)).shaped(shape))
    }

    /// The axes of `parameters` after the keys' own: what each key has to draw.
    #[track_caller]
    pub(super) fn own_axes<'a>(&self, operation: &str, parameters: &'a Array) -> &'a [usize] {
        let Some(axes) = parameters.shape().strip_prefix(self.shape()) else {
            panic!("{operation}: {parameters:?} does not start with the axes of the keys, {:?}", self.shape())
        };
        axes
    }
}

impl Tree for Key {
    fn into_leaves(self, leaves: &mut Vec<Array>) -> Structure {
        self.arrays().into_leaves(leaves)
    }

    fn from_leaves(structure: &Structure, leaves: &mut impl Iterator<Item = Array>) -> Self {
        let words = <[Array; 2]>::from_leaves(structure, leaves);
        Self { device: words[0].device().clone(), words: Words::Device(words) }
    }
}
