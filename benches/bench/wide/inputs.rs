//! The inputs of a case. Each element is a hash of its position, so the GPU, the CPU and the peers can all make it.

use lazuli::{Array, DType, Device, bf16, f16};
use std::cell::RefCell;
use std::ops::{BitXor, Range, Shr};

/// Draws the shapes of one case.
pub struct Draw {
    state: u64,
    is_large: bool,
    is_software: bool,
}

impl Draw {
    /// A row keeps its shapes when other rows are added.
    pub fn new(seed: u64, row: &str, is_large: bool, is_software: bool) -> Self {
        let state = row
            .bytes()
            .fold(2 * seed + u64::from(is_large), |state, byte| state.wrapping_mul(0x100_0000_01b3) ^ u64::from(byte));
        Self { state, is_large, is_software }
    }

    /// SplitMix64, as a number from 0 to 1.
    fn fraction(&mut self) -> f64 {
        self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.state ^ (self.state >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ (mixed >> 31)) as f64 / 2f64.powi(64)
    }

    /// Evenly on a scale of logarithms. Half of the larger ones are multiples of 64, as sizes in practice often are.
    pub fn among(&mut self, range: Range<usize>) -> usize {
        let size = (range.start as f64 * (range.end as f64 / range.start as f64).powf(self.fraction())) as usize;
        if self.fraction() < 0.5 && size >= 128 { size / 64 * 64 } else { size }
    }

    /// A size from the first range for a small case, and from the second for a large one. A software adapter's large
    /// cases are just above the small ones.
    pub fn size(&mut self, small: Range<usize>, large: Range<usize>) -> usize {
        match (self.is_large, self.is_software) {
            (false, _) => self.among(small),
            (true, false) => self.among(large),
            (true, true) => self.among(small.end.min(large.start)..(2 * small.end).min(large.end)),
        }
    }

    pub fn len(&mut self) -> usize {
        self.size(1000..20_000, 4_000_000..16_000_000)
    }

    /// From tall to wide.
    pub fn matrix(&mut self) -> [usize; 2] {
        let (len, columns) = (self.len(), self.size(8..250, 64..32_000));
        [len / columns, columns]
    }
}

#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Values {
    /// 65,536 even steps from the first number to the second, in the case's dtype. Both are short binary fractions, so
    /// the steps are exact.
    Between(f32, f32),
    /// i32 from 0 to below this.
    Below(usize),
    /// Any u32.
    Bits,
    Mask,
    /// These three are the small arrays of quantized formats: u8 below a limit, f16 like `Between`, and the bits of a
    /// u32 that a mask keeps.
    Bytes(u32),
    Halves(f32, f32),
    Masked(u32),
}

#[derive(Clone, serde::Serialize)]
pub struct Input {
    pub shape: Vec<usize>,
    pub values: Values,
}

pub fn between(shape: impl AsRef<[usize]>, low: f32, high: f32) -> Input {
    Input { shape: shape.as_ref().to_vec(), values: Values::Between(low, high) }
}

/// From -1 to 1.
pub fn signed(shape: impl AsRef<[usize]>) -> Input {
    between(shape, -1.0, 1.0)
}

pub fn of(shape: impl AsRef<[usize]>, values: Values) -> Input {
    Input { shape: shape.as_ref().to_vec(), values }
}

/// Chris Wellons's `lowbias32`, which is in the public domain, of a position in input `number`.
fn mixed<T>(position: T, number: usize, times: fn(T, u32) -> T) -> T
where
    T: Clone + BitXor<Output = T> + BitXor<u32, Output = T> + Shr<u32, Output = T>,
{
    let folded = |x: T, bits: u32| x.clone() ^ (x >> bits);
    let x = times(folded(position ^ 0x9e37_79b9u32.wrapping_mul(number as u32 + 1), 16), 0x7feb_352d);
    folded(times(folded(x, 15), 0x846c_a68b), 16)
}

pub fn hash(position: usize, number: usize) -> u32 {
    mixed(position as u32, number, u32::wrapping_mul)
}

impl Input {
    pub fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// This as input `number` of a case of `dtype`.
    pub fn on(&self, gpu: &Device, number: usize, dtype: DType) -> Array {
        let bits =
            mixed(gpu.arange(self.len()).astype(DType::U32), number, |x, factor| x * factor).reshape(&self.shape);
        match self.values {
            Values::Between(low, high) => {
                ((bits >> 16u32).astype(DType::F32) * ((high - low) / 65_536.0) + low).astype(dtype)
            }
            Values::Below(limit) => (bits % limit as u32).astype(DType::I32),
            Values::Bits => bits,
            Values::Bytes(limit) => (bits % limit).astype(DType::U8),
            Values::Halves(low, high) => between(&self.shape, low, high).on(gpu, number, DType::F16),
            Values::Masked(mask) => bits & mask,
            Values::Mask => bits.less(1u32 << 31),
        }
    }
}

/// `x` as a `dtype` holds it.
pub fn rounded(x: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::from_f64(x).into(),
        DType::BF16 => bf16::from_f64(x).into(),
        DType::U8 => f64::from(x as i64 as u8),
        DType::I32 => f64::from(x as i64 as i32),
        DType::U32 => f64::from(x as i64 as u32),
        DType::Bool => f64::from(x != 0.0),
        _ => f64::from(x as f32),
    }
}

/// An input as the CPU sees it.
pub struct Host<'a> {
    input: &'a Input,
    number: usize,
    pub dtype: DType,
    /// An element, and what is added to it, for a finite difference.
    pub nudge: Option<(usize, f64)>,
    /// The elements that have been read.
    pub reads: RefCell<Vec<usize>>,
}

impl<'a> Host<'a> {
    pub fn new(input: &'a Input, number: usize, dtype: DType) -> Self {
        Self { input, number, dtype, nudge: None, reads: RefCell::default() }
    }

    /// The same input with no nudge, for what decides an order: at a tie, a nudge would change that.
    pub fn unnudged(&self) -> Self {
        Self::new(self.input, self.number, self.dtype)
    }

    pub fn dim(&self, axis: usize) -> usize {
        self.input.shape[axis]
    }

    pub fn flat(&self, position: usize) -> f64 {
        self.reads.borrow_mut().push(position);
        let bits = hash(position, self.number);
        let step = |low: f32, high: f32| f64::from((bits >> 16) as f32 * ((high - low) / 65_536.0) + low);
        let value = match self.input.values {
            Values::Between(low, high) => rounded(step(low, high), self.dtype),
            Values::Halves(low, high) => rounded(step(low, high), DType::F16),
            Values::Bytes(limit) => f64::from(bits % limit),
            Values::Masked(mask) => f64::from(bits & mask),
            Values::Below(limit) => f64::from(bits % limit as u32),
            Values::Bits => f64::from(bits),
            Values::Mask => f64::from(bits < 1 << 31),
        };
        value + self.nudge.filter(|nudge| nudge.0 == position).map_or(0.0, |nudge| nudge.1)
    }

    pub fn at(&self, place: &[usize]) -> f64 {
        self.flat(place.iter().zip(&self.input.shape).fold(0, |outer, (at, size)| outer * size + at))
    }

    /// The elements along the last axis, given the place in the others.
    pub fn row(&self, place: &[usize]) -> Vec<f64> {
        let len = self.input.shape[place.len()];
        let first = len * place.iter().zip(&self.input.shape).fold(0, |outer, (at, size)| outer * size + at);
        (first..first + len).map(|position| self.flat(position)).collect()
    }

    pub fn column(&self, column: usize) -> Vec<f64> {
        (0..self.dim(0)).map(|row| self.at(&[row, column])).collect()
    }

    pub fn all(&self) -> Vec<f64> {
        (0..self.input.len()).map(|position| self.flat(position)).collect()
    }
}
