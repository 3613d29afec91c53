//! Which thread does which butterfly, and where in workgroup memory it leaves the results for the next stage.

use crate::program::FftPass;
use std::ops::{Add, Div, Mul, Rem};

/// The banks of workgroup memory, and the threads that use it at once.
const BANKS: usize = 32;

/// One step of Stockham's algorithm within each line of a workgroup.
///
/// Butterfly `j` takes the elements `j + r * butterflies`, and gives those at `j / done * done * radix + j % done +
/// r * done`. The workgroup's butterflies are numbered as `[slow, fast]`, and dealt to its threads in rounds.
#[derive(Clone, Copy, Debug)]
pub struct Stage {
    pub radix: usize,
    /// The product of the radices before it.
    pub done: usize,
    /// Those of one line.
    pub butterflies: usize,
    pub lines: usize,
    /// Whether neighbouring threads take neighbouring lines, and not neighbouring butterflies of one line.
    pub is_across: bool,
}

impl Stage {
    /// The stages of `pass`. If it unpacks, the last takes element `j` and its mirror image, for half of a line.
    pub fn all(pass: FftPass) -> Vec<Self> {
        let (mut stages, mut done, lines) = (Vec::new(), 1, pass.lines);
        for radix in pass.radices.into_iter().map(usize::from).take_while(|&radix| radix > 0) {
            let is_across = if stages.is_empty() { pass.loads_across() } else { pass.stores_across() };
            stages.push(Self { radix, done, butterflies: pass.len / radix, lines, is_across });
            done *= radix;
        }
        let is_across = pass.stores_across();
        stages.extend(pass.unpacks().then_some(Self {
            radix: 1,
            done,
            butterflies: pass.len / 2 + 1,
            lines,
            is_across,
        }));
        stages
    }

    /// The slow and the fast one of a `line` and a `butterfly`. It is its own inverse.
    pub fn ordered<T>(self, [line, butterfly]: [T; 2]) -> [T; 2] {
        if self.is_across { [butterfly, line] } else { [line, butterfly] }
    }

    pub fn shape(self) -> [usize; 2] {
        self.ordered([self.lines, self.butterflies])
    }
}

/// A position: a number on the host, or a u32 in the shader.
pub trait Position:
    Clone + Add<Output = Self> + Mul<usize, Output = Self> + Div<usize, Output = Self> + Rem<usize, Output = Self>
{
}

impl Position for usize {}
impl Position for crate::ir::Expr {}

/// The layout of a stage's results in workgroup memory: `[radix, slow, fast]`, with padding.
#[derive(Clone, Copy, Debug)]
pub struct Exchange {
    writer: Stage,
    slow_stride: usize,
    pub result_stride: usize,
}

impl Exchange {
    /// The layout of at most `most_words` with the fewest bank conflicts, and of those the smallest.
    pub fn between(writer: Stage, reader: Stage, most_words: usize) -> Self {
        let [slow, fast] = writer.shape();
        let padded = |slow_stride: usize| {
            (0..BANKS).map(move |padding| Self { writer, slow_stride, result_stride: slow * slow_stride + padding })
        };
        let candidates = [0, 1, 2, 4].into_iter().flat_map(|gap| padded(fast + gap));
        let fitting = candidates.filter(|layout| layout.words() <= most_words);
        fitting.min_by_key(|layout| (layout.turns(reader), layout.words())).expect("a workgroup can hold its lines")
    }

    /// The words that hold one part of each complex number.
    pub fn words(self) -> usize {
        self.writer.radix * self.result_stride
    }

    /// Where a `butterfly` of a `line` leaves its first result.
    pub fn of_butterfly<T: Position>(self, line: T, butterfly: T) -> T {
        let [slow, fast] = self.writer.ordered([line, butterfly]);
        slow * self.slow_stride + fast
    }

    /// Where element `at` of a `line` is left. The inputs of a butterfly of the next stage are evenly spaced.
    pub fn of_element<T: Position>(self, line: T, at: T) -> T {
        let Stage { radix, done, .. } = self.writer;
        let butterfly = at.clone() / (done * radix) * done + at.clone() % done;
        self.of_butterfly(line, butterfly) + at / done % radix * self.result_stride
    }

    /// The turns that the banks take to serve one store and one load of the first threads: 2 if nothing conflicts.
    fn turns(self, reader: Stage) -> usize {
        let turns = |stage: Stage, place: fn(Self, usize, usize) -> usize| {
            let ([slow, fast], mut hits) = (stage.shape(), [0; BANKS]);
            for thread in 0..BANKS.min(slow * fast) {
                let [line, butterfly] = stage.ordered([thread / fast, thread % fast]);
                hits[place(self, line, butterfly) % BANKS] += 1;
            }
            hits.into_iter().fold(0, usize::max)
        };
        turns(self.writer, Self::of_butterfly) + turns(reader, Self::of_element)
    }
}

#[cfg(test)]
mod tests {
    use super::{Exchange, Stage};
    use crate::graph::Rows;
    use crate::program::{FftPass, FftSource};

    /// The turns of each exchange of a pass over lines of `radices`, where a row has `per_row` lines.
    fn turns(radices: &[u8], lines: usize, per_row: usize, inner: usize) -> Vec<usize> {
        let len = radices.iter().map(|&radix| usize::from(radix)).product();
        let (rows, source) = (Rows::new(100, per_row * len, inner), FftSource::Previous);
        let radices = std::array::from_fn(|stage| radices.get(stage).copied().unwrap_or(0));
        let stages = Stage::all(FftPass { rows, len, done: 1, source, sink: None, radices, lines, threads: 256 });
        stages.windows(2).map(|pair| Exchange::between(pair[0], pair[1], 12_288).turns(pair[1])).collect()
    }

    #[test]
    fn powers_of_two_from_256_have_no_bank_conflicts() {
        let along: [(&[u8], _); 5] =
            [(&[16, 16], 8), (&[8, 8, 8], 4), (&[16, 8, 8], 2), (&[16, 16, 16], 1), (&[16, 8, 8, 8], 1)];
        for (radices, lines) in along {
            assert_eq!(turns(radices, lines, 1, 1), vec![2; radices.len() - 1], "{radices:?} along the last axis");
        }
        let across: [(&[u8], _); 3] = [(&[16, 16], 16), (&[8, 8, 8], 8), (&[16, 8, 8], 8)];
        for (radices, lines) in across {
            assert_eq!(turns(radices, lines, 1, 100), vec![2; radices.len() - 1], "{radices:?} along another axis");
        }
    }

    #[test]
    fn short_rows_and_first_passes_lose_at_most_one_turn() {
        assert_eq!(turns(&[1, 16, 1], 128, 1, 1), [3, 2]);
        assert_eq!(turns(&[8, 8], 32, 1, 1), [2]);
        assert_eq!(turns(&[16, 8], 16, 1, 1), [3]);
        assert_eq!(turns(&[16, 16], 16, 256, 1), [2]);
        assert_eq!(turns(&[16, 8, 8], 8, 1024, 1), [3, 2]);
    }
}
