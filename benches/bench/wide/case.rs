//! A row of the table, the cases that it stands for, and checking those against the CPU.

use super::inputs::{Draw, Host, Input, Values, hash, rounded};
use lazuli::{Array, DType, Device, vjp};

/// One way to run a case on its arguments: directly, or compiled.
pub type Way<'a> = &'a dyn Fn(&[Array]) -> Vec<Array>;

/// An operation with several results.
type Results = fn(&[Array]) -> Vec<Array>;

/// One operation.
#[derive(Clone, Copy)]
pub struct Row {
    pub name: &'static str,
    pub dtypes: &'static [DType],
    inputs: fn(&mut Draw) -> Vec<Input>,
    run: fn(&[Array]) -> Array,
    /// The element at a place of the result, in f64.
    want: fn(&[Host], &[usize]) -> f64,
    results: Option<Results>,
    has_gradient: bool,
    is_random: bool,
}

pub fn row(
    name: &'static str,
    dtypes: &'static [DType],
    inputs: fn(&mut Draw) -> Vec<Input>,
    run: fn(&[Array]) -> Array,
    want: fn(&[Host], &[usize]) -> f64,
) -> Row {
    Row { name, dtypes, inputs, run, want, results: None, has_gradient: true, is_random: false }
}

impl Row {
    pub fn without_gradient(self) -> Self {
        Self { has_gradient: false, ..self }
    }

    /// All these `results` are timed. The first is the one that `run` gives, which alone is checked and differentiated.
    pub fn with_results(self, results: Results) -> Self {
        Self { results: Some(results), ..self }
    }

    /// Its result is random, and `want` gives the mean that it should have.
    pub fn random(self) -> Self {
        Self { is_random: true, ..self.without_gradient() }
    }

    /// Large in each dtype, and small in the first and the last. Gradients are both in the first, and large in bf16.
    pub fn cases(self, seed: u64, is_software: bool) -> impl Iterator<Item = Case> {
        let variants = [(false, false), (false, true), (true, false), (true, true)];
        let all = self
            .dtypes
            .iter()
            .flat_map(move |&dtype| variants.map(|(is_gradient, is_large)| (dtype, is_gradient, is_large)));
        all.filter(move |&(dtype, is_gradient, is_large)| {
            let (is_first, is_last) = (dtype == self.dtypes[0], self.dtypes.last() == Some(&dtype));
            match is_gradient {
                true => self.has_gradient && dtype.is_float() && (is_first || is_large && dtype == DType::BF16),
                false => is_large || is_first || is_last,
            }
        })
        .map(move |(dtype, is_gradient, is_large)| {
            let inputs = (self.inputs)(&mut Draw::new(seed, self.name, is_large, is_software));
            Case { row: self, dtype, is_large, is_gradient, inputs }
        })
    }
}

#[derive(Clone)]
pub struct Case {
    pub row: Row,
    pub dtype: DType,
    pub is_large: bool,
    pub is_gradient: bool,
    pub inputs: Vec<Input>,
}

/// Positions in a result, each with the value that it should have.
pub type Samples = Vec<(usize, f64)>;

/// A check stops taking samples once the CPU has read this many elements.
const MOST_READS: usize = 1 << 20;

impl Case {
    pub fn title(&self) -> String {
        let shapes =
            Vec::from_iter(self.inputs.iter().take(2).map(|input| format!("{:?}", input.shape).replace(' ', "")));
        format!(
            "{}{} {} {}",
            if self.is_gradient { "gradient of " } else { "" },
            self.row.name,
            self.dtype,
            shapes.join(" ")
        )
    }

    /// The arrays that [`Self::run`] takes. The last for a gradient is the cotangent.
    pub fn arguments(&self, gpu: &Device) -> Vec<Array> {
        let mut arrays =
            Vec::from_iter(self.inputs.iter().enumerate().map(|(number, input)| input.on(gpu, number, self.dtype)));
        if self.is_gradient {
            let result = (self.row.run)(&arrays);
            arrays.push(super::inputs::signed(result.shape()).on(gpu, arrays.len(), result.dtype()));
        }
        arrays
    }

    /// The inputs that a gradient is taken of.
    fn varied(&self) -> Vec<usize> {
        (0..self.inputs.len()).filter(|&number| matches!(self.inputs[number].values, Values::Between(..))).collect()
    }

    pub fn run(&self, arguments: &[Array]) -> Vec<Array> {
        let (inputs, [cotangent]) = arguments.split_at(self.inputs.len()) else {
            return self.row.results.map_or_else(|| vec![(self.row.run)(arguments)], |results| results(arguments));
        };
        let varied = Vec::from_iter(self.varied().into_iter().map(|number| inputs[number].clone()));
        let (_, pullback) = vjp(varied, |varied| {
            let mut inputs = inputs.to_vec();
            self.varied().into_iter().zip(varied).for_each(|(number, array)| inputs[number] = array);
            (self.row.run)(&inputs)
        });
        pullback.call(cotangent.clone())
    }

    fn hosts(&self) -> Vec<Host<'_>> {
        self.inputs.iter().enumerate().map(|(number, input)| Host::new(input, number, self.dtype)).collect()
    }

    /// Checks what each of `ways` makes of the `arguments`. Gives what it took the result to be, unless that is a
    /// gradient.
    pub fn check(&self, arguments: &[Array], ways: &[Way]) -> Result<Samples, String> {
        let result = (self.row.run)(&arguments[..self.inputs.len()]);
        if self.row.is_random {
            let want = (self.row.want)(&self.hosts(), &[]);
            let check = |way: &&dyn Fn(&[Array]) -> Vec<Array>| {
                let draws = way(arguments)[0].astype(DType::F32);
                let [mean, variance] = [draws.mean(..), draws.var(.., 0)].map(|moment| read(&moment, &[0]));
                // Six standard errors, and what rounding to a half type may add.
                let bound = 6.0 * (variance?[0] / draws.size() as f64).sqrt() + 0.01 * want.abs();
                compare(&mean?, &vec![(0, want)], bound)
            };
            return ways.iter().try_for_each(check).map(|()| Samples::new());
        }
        let samples = self.samples(result.shape());
        if self.is_gradient {
            return self.check_gradient(arguments, &result, &samples, ways).map(|()| Samples::new());
        }
        let samples = Vec::from_iter(samples.into_iter().map(|(at, want)| (at, rounded(want, result.dtype()))));
        let bound = bound(result.dtype(), &samples);
        ways.iter()
            .try_for_each(|way| compare(&read_at(&way(arguments)[0], &samples)?, &samples, bound))
            .map(|()| samples)
    }

    /// The last element of a result of `shape`, and others at random.
    fn samples(&self, shape: &[usize]) -> Samples {
        let (hosts, len) = (self.hosts(), shape.iter().product::<usize>());
        let positions = (0..len.min(if self.is_gradient { 2 } else { 24 }))
            .map(|i| if i == 0 { len - 1 } else { hash(i, 99) as usize % len });
        let affordable =
            positions.take_while(|_| hosts.iter().map(|host| host.reads.borrow().len()).sum::<usize>() < MOST_READS);
        affordable.map(|position| (position, (self.row.want)(&hosts, &place(position, shape)))).collect()
    }

    /// With a cotangent that is 1 at the `samples` and 0 elsewhere, a gradient is a finite difference of their sum.
    fn check_gradient(
        &self,
        arguments: &[Array],
        result: &Array,
        samples: &Samples,
        ways: &[Way],
    ) -> Result<(), String> {
        let (gpu, mut positions) = (result.device(), Vec::from_iter(samples.iter().map(|sample| sample.0)));
        positions.dedup();
        let all = gpu.arange(result.size()).reshape(result.shape());
        let cotangent =
            positions.iter().map(|&at| all.equal(at as i32)).reduce(|a, b| a | b).expect("there is a sample");
        let arguments = [&arguments[..self.inputs.len()], &[cotangent.astype(result.dtype())]].concat();
        gpu.eval(&arguments).map_err(|error| error.to_string())?;
        let sum = |hosts: &[Host]| {
            positions.iter().map(|&at| (self.row.want)(hosts, &place(at, result.shape()))).sum::<f64>()
        };
        let hosts = self.hosts();
        let (middle, gradients) = (sum(&hosts), Vec::from_iter(ways.iter().map(|way| way(&arguments))));

        for (place, number) in self.varied().into_iter().enumerate() {
            // Where the gradient is largest, an element that the samples read, and any element.
            let (reads, len) = (hosts[number].reads.borrow(), self.inputs[number].len());
            let peak = read(&gradients[0][place].abs().argmax(..), &[0])?[0] as usize;
            let others =
                [reads.get(hash(0, 98) as usize % reads.len().max(1)).copied(), Some(hash(1, 98) as usize % len)];
            let derivative = |at: usize| {
                let [up, down] = [1e-5, -1e-5].map(|step| {
                    let mut hosts = self.hosts();
                    hosts[number].nudge = Some((at, step));
                    (sum(&hosts) - middle) / step
                });
                // At a tie or a step there is no one derivative.
                ((up - down).abs() <= 0.01 * up.abs() + 1e-9).then_some((at, (up + down) / 2.0))
            };
            let others = others.into_iter().flatten().filter(|_| reads.len() < MOST_READS);
            let wanted = Vec::from_iter([peak].into_iter().chain(others).filter_map(derivative));
            let largest = read(&gradients[0][place], &[peak])?[0];
            let bound = 4.0 * bound(self.dtype, &vec![(peak, largest)]) + 1e-9;
            gradients.iter().try_for_each(|gradient| compare(&read_at(&gradient[place], &wanted)?, &wanted, bound))?;
        }
        Ok(())
    }
}

/// The place of a row-major `position` in `shape`.
fn place(position: usize, shape: &[usize]) -> Vec<usize> {
    (0..shape.len()).map(|axis| position / shape[axis + 1..].iter().product::<usize>() % shape[axis]).collect()
}

/// A few units in the last place of the largest sample. Integers must be exact.
fn bound(dtype: DType, samples: &Samples) -> f64 {
    let largest = samples.iter().fold(0.0, |largest, sample| sample.1.abs().max(largest));
    match dtype {
        DType::F32 => 3e-5 * largest,
        DType::F16 => 3e-3 * largest + 1.2e-7,
        DType::BF16 => 2e-2 * largest,
        _ => 0.0,
    }
}

fn read_at(array: &Array, samples: &Samples) -> Result<Vec<f64>, String> {
    read(array, &Vec::from_iter(samples.iter().map(|sample| sample.0)))
}

/// The elements of `array` at `positions`. It is evaluated by itself first, as it is when it is timed.
fn read(array: &Array, positions: &[usize]) -> Result<Vec<f64>, String> {
    let positions = array.device().from_vec(positions.iter().map(|&at| at as i32).collect(), [positions.len()]);
    let values = array.eval().and_then(|()| {
        let picked = array.flatten().take(&positions, 0);
        Ok(match array.dtype() {
            DType::I32 => picked.to_vec::<i32>()?.into_iter().map(f64::from).collect(),
            DType::U32 => picked.to_vec::<u32>()?.into_iter().map(f64::from).collect(),
            _ => picked.astype(DType::F32).to_vec::<f32>()?.into_iter().map(f64::from).collect(),
        })
    });
    values.map_err(|error| error.to_string())
}

fn compare(got: &[f64], wanted: &Samples, bound: f64) -> Result<(), String> {
    let is_right = |(got, sample): &(&f64, &(usize, f64))| {
        **got == sample.1 || (**got - sample.1).abs() <= bound && bound.is_finite()
    };
    let wrong = got.iter().zip(wanted).find(|pair| !is_right(pair));
    wrong.map_or(Ok(()), |(got, (at, want))| Err(format!("element {at} is {got:e}, not {want:e}")))
}
