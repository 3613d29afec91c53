//! Fourier transforms: one pass if a workgroup can hold a row, a few if not, and Bluestein's convolution if the length
//! has a large prime factor.

use super::Selector;
use crate::graph::{DType, Fourier, FourierKind, Op, Rows, Type};
use crate::program::{After, Algorithm, Choice, Contract, FftMethod, FftPass, FftSink, FftSource, Read, Value};

/// The largest radix, which is also about how many elements a thread holds.
const MAX_RADIX: usize = 16;
/// The most threads in a workgroup. More would leave each too few registers.
const MAX_THREADS: usize = 512;
/// The elements of a workgroup whose lines are short.
const SMALL_TILE: usize = 2048;
/// Memory is read and written in sectors of this many floats.
const SECTOR: usize = 8;

impl Selector<'_> {
    /// Gives the node whose parts are the results.
    pub(super) fn fourier(&mut self, fourier @ Fourier { kind, rows, scale }: Fourier, inputs: &[Value]) -> Value {
        let len = rows.len;
        let is_real = matches!(kind, FourierKind::RealForward | FourierKind::RealInverse);
        let (method, complex_len) = if !is_smooth(len) {
            (FftMethod::Bluestein, convolution_len(len))
        } else if is_real && len.is_multiple_of(2) && len / 2 <= self.longest_single_pass(rows) {
            (FftMethod::Packed, len / 2)
        } else {
            (FftMethod::Direct, len)
        };
        let (rows, operands) = (Rows { len: complex_len, ..rows }, FftSource::Operands { kind, len, method });
        let sink = FftSink { kind, len, method, scale };
        if method != FftMethod::Bluestein {
            return self.fft_passes(fourier, rows, (operands, inputs), Some(sink));
        }

        let one_row = Rows::new(1, complex_len, 1);
        let spectra = [(rows, (operands, inputs)), (one_row, (FftSource::Filter { len }, &[][..]))];
        let spectra = spectra.map(|(rows, source)| {
            let whole = self.fft_passes(fourier, rows, source, None);
            self.complex_parts(whole, rows)
        });
        let scale = (f32::from_bits(scale) / complex_len as f32).to_bits();
        self.fft_passes(fourier, rows, (FftSource::Product, spectra.as_flattened()), Some(FftSink { scale, ..sink }))
    }

    /// Adds the passes that transform the complex `rows` which a source makes of its inputs, and gives the last.
    fn fft_passes(
        &mut self,
        fourier: Fourier,
        rows: Rows,
        (source, inputs): (FftSource, &[Value]),
        sink: Option<FftSink>,
    ) -> Value {
        let is_short = rows.len <= self.longest_single_pass(rows);
        let lens = if is_short { vec![rows.len] } else { factors(rows.len, self.largest_tile() / SECTOR) };
        let (mut done, mut previous) = (1, None);
        for len in lens {
            let (source, inputs) = match previous {
                Some(whole) => (FftSource::Previous, self.complex_parts(whole, rows).to_vec()),
                None => (source, inputs.to_vec()),
            };
            let sink = sink.filter(|_| done * len == rows.len);
            let pass = FftPass { rows, len, done, source, sink, radices: [0; 8], lines: 1, threads: 1 };
            let read = match source {
                FftSource::Operands { kind: FourierKind::RealInverse, .. } => Read::Elements { times: 2 },
                FftSource::Operands { .. } => Read::Elements { times: 1 },
                _ => Read::Memory,
            };
            let contract = Contract {
                reads: inputs.iter().map(|_| read).collect(),
                workgroup_bytes: self.target.caps.workgroup_bytes,
                after: After::Nothing,
                ..Contract::default()
            };
            let choice = Choice { algorithm: Algorithm::Fft(self.shared_among_threads(pass)), contract };
            previous = Some(self.out.kernel(Op::Fourier(fourier), choice, &inputs, Type::TUPLE));
            done *= len;
        }
        previous.expect("there is a pass")
    }

    fn complex_parts(&mut self, whole: Value, rows: Rows) -> [Value; 2] {
        let ty = Type::new(DType::F32, rows.shape().iter().product());
        [0, 1].map(|part| self.out.push(Op::Part(part), &[whole], ty))
    }

    /// The most elements that a workgroup can hold: a power of two.
    fn largest_tile(&self) -> usize {
        let caps = &self.target.caps;
        let in_memory = caps.workgroup_bytes / 4 - FftPass::PADDING_WORDS;
        1 << in_memory.min(caps.max_threads.min(MAX_THREADS) * MAX_RADIX).ilog2()
    }

    /// Rows that are interleaved in memory share a workgroup, so that it uses all of each sector.
    fn longest_single_pass(&self, rows: Rows) -> usize {
        self.largest_tile() / rows.inner.next_power_of_two().min(SECTOR)
    }

    /// `pass` with its stages and the shape of its workgroups.
    fn shared_among_threads(&self, mut pass: FftPass) -> FftPass {
        let (len, mut radices) = (pass.len, factors(pass.len, MAX_RADIX));
        // In a stage, `len / radix` threads touch consecutive elements. Where those would not fill a sector, a stage
        // that only copies does the loading or the storing.
        let is_narrow = |radix: usize| radix > 1 && len / radix < SECTOR;
        if !pass.loads_across() && is_narrow(radices[0]) {
            radices.insert(0, 1);
        }
        if !pass.stores_across() && !pass.unpacks() && is_narrow(radices[radices.len() - 1]) {
            radices.push(1);
        }
        pass.radices.iter_mut().zip(radices).for_each(|(own, radix)| *own = radix as u8);

        let wanted = if pass.loads_across() { (2 * SMALL_TILE / len).max(SECTOR) } else { (SMALL_TILE / len).max(1) };
        let lines = wanted.min(self.largest_tile() / len).min(pass.line_count().next_power_of_two());
        pass.lines = 1 << lines.ilog2();
        pass.threads = (pass.lines * len).div_ceil(MAX_RADIX).next_multiple_of(32);
        pass
    }
}

/// Whether `len` is a product of radices.
fn is_smooth(mut len: usize) -> bool {
    for radix in 2..=MAX_RADIX {
        while len.is_multiple_of(radix) {
            len /= radix;
        }
    }
    len == 1
}

/// A length of one or three times a power of two, in which the convolution of two rows of `len` does not wrap around.
fn convolution_len(len: usize) -> usize {
    let least = 2 * len - 1;
    least.next_power_of_two().min(3 * least.div_ceil(3).next_power_of_two())
}

/// The smooth number `len` as the fewest factors of at most `most`, as equal as they can be, and largest first.
fn factors(len: usize, most: usize) -> Vec<usize> {
    fn exactly(count: u32, len: usize, most: usize) -> Option<Vec<usize>> {
        if count == 1 {
            return (len <= most).then(|| vec![len]);
        }
        let mut firsts = (2..=most).filter(|&first| len.is_multiple_of(first) && first.saturating_pow(count) >= len);
        firsts.find_map(|first| Some([vec![first], exactly(count - 1, len / first, first)?].concat()))
    }
    (1..usize::BITS).find_map(|count| exactly(count, len, most)).expect("the length is smooth")
}

#[cfg(test)]
mod tests {
    use super::{MAX_RADIX, factors, is_smooth};

    #[test]
    fn lengths_have_few_and_even_factors() {
        assert_eq!(factors(4096, 16), [16, 16, 16]);
        assert_eq!(factors(1024, 16), [16, 8, 8]);
        assert_eq!(factors(200, 16), [8, 5, 5]);
        assert_eq!(factors(1 << 20, 1024), [1024, 1024]);
        // A pass has room for eight stages, of which two may be copies.
        assert!((1..=8192).filter(|&len| is_smooth(len)).all(|len| factors(len, MAX_RADIX).len() <= 6));
    }
}
