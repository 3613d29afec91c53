//! What the benchmark and its test need to know of a model.

use lazuli::random::Key;
use lazuli::{Array, DType, Device, Result};
use std::fmt;

/// One way to write a model: from its data to its outputs. This is what is timed.
pub type Form = fn(&Problem, &[Array]) -> Vec<Array>;

pub struct Model {
    pub name: &'static str,
    /// The sizes on a GPU.
    pub full: Sizes,
    /// The sizes on a software adapter.
    pub small: Sizes,
    pub data: fn(&Problem, Key) -> Vec<Array>,
    pub run: Form,
    /// The same model without `vmap`, with an axis for the items in each array.
    pub batched_by_hand: Option<Form>,
    /// A few numbers from the outputs, by which two implementations are compared.
    pub summarize: fn(&Problem, &[Array]) -> Result<Vec<Summary>>,
}

impl Model {
    /// Each form, and the title of its row.
    pub fn rows(&self) -> impl Iterator<Item = (String, Form)> {
        let by_hand = self.batched_by_hand.map(|form| (format!("{}, by hand", self.name), form));
        [(self.name.to_owned(), self.run)].into_iter().chain(by_hand)
    }
}

#[derive(Clone, Copy)]
pub struct Sizes {
    /// The number of chains, systems, sequences or particles.
    pub items: usize,
    /// The number of draws or time steps.
    pub steps: usize,
}

impl Sizes {
    /// With `scale` times the items, but at least the two that a standard error needs.
    pub fn scaled(self, scale: f64) -> Self {
        Self { items: ((self.items as f64 * scale).round() as usize).max(2), ..self }
    }
}

/// Where a model runs, and at what size.
pub struct Problem {
    pub gpu: Device,
    pub seed: u32,
    pub sizes: Sizes,
}

impl Problem {
    /// The model's data, evaluated so that making it is not timed.
    pub fn data(&self, model: &Model) -> Result<Vec<Array>> {
        let data = (model.data)(self, Key::new(&self.gpu, self.seed.into()).fold_in(0));
        self.gpu.eval(&data).map(|()| data)
    }

    /// The key for the draws of a run, which is independent of the data's.
    pub fn key(&self) -> Key {
        Key::new(&self.gpu, self.seed.into()).fold_in(1)
    }
}

/// Some numbers, and how far another implementation's may be from each.
#[derive(Debug, serde::Serialize)]
pub struct Summary {
    pub name: &'static str,
    pub values: Vec<f32>,
    pub tolerances: Vec<f32>,
}

impl Summary {
    pub fn within(name: &'static str, values: Array, tolerance: f32) -> Result<Self> {
        Ok(Self { name, tolerances: vec![tolerance; values.size()], values: values.to_vec()? })
    }

    /// Numbers that differ only by rounding. The tolerance is a `fraction` of the largest.
    pub fn relative(name: &'static str, values: Array, fraction: f32) -> Result<Self> {
        let largest = values.abs().max(..).item::<f32>()?;
        Self::within(name, values, fraction * largest)
    }

    /// The means over independent items, which are the first axis.
    ///
    /// Rounding can send a chain another way, so the tolerance is four standard errors of the difference between two
    /// independent runs. A few items can understate that error, so they get more, roughly as Student's t says.
    pub fn monte_carlo(name: &'static str, items: Array) -> Result<Self> {
        let items = items.astype(DType::F32);
        let standard_errors = 4.0 + 32.0 / (items.dim(0) - 1) as f32;
        let tolerances = standard_errors * (2 * items.var(0, 1) / items.dim(0)).sqrt();
        Ok(Self { name, values: items.mean(0).to_vec()?, tolerances: tolerances.to_vec()? })
    }

    pub fn is_finite(&self) -> bool {
        self.values.iter().chain(&self.tolerances).all(|number| number.is_finite())
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:", self.name)?;
        self.values
            .iter()
            .zip(&self.tolerances)
            .try_for_each(|(value, within)| write!(f, "  {value:.4} ± {within:.1e}"))
    }
}
