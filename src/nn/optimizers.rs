//! Gradient descent.

use crate::{Array, DType, Operand, Structure, Tree, tree};

/// What an [`Optimizer`] remembers between steps, in f32. It is a [`Tree`], so a loop can carry it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OptimizerState {
    /// How many steps have been taken, as an i32 with no axes.
    pub steps: Array,
    /// For each parameter, its running averages.
    pub moments: Vec<Vec<Array>>,
}
tree!(OptimizerState { steps, moments });

/// A rule that turns gradients into better parameters.
///
/// ```
/// use lazuli::nn::{AdamW, Optimizer};
/// # let gpu = lazuli::Device::new()?;
/// let (adam, mut x) = (AdamW::new(0.1).weight_decay(0.0), gpu.zeros([2], lazuli::DType::F32));
/// let mut state = adam.init(&x);
/// for _ in 0..200 {
///     let gradient = lazuli::grad(x.clone(), |x| (x - 3.0).square().sum(..));
///     x = adam.step(&mut state, x, gradient);
///     x.eval_async()?;
/// }
/// assert_eq!(x.round().to_vec::<f32>()?, [3.0, 3.0]);
/// # Ok::<(), lazuli::Error>(())
/// ```
pub trait Optimizer {
    /// How many running averages it keeps for each parameter.
    fn moments(&self) -> usize;

    /// One parameter after step number `step`, which counts from 1. Everything is f32.
    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], step: &Array) -> Array;

    /// The state before the first step.
    #[track_caller]
    fn init<T: Tree + Clone>(&self, parameters: &T) -> OptimizerState {
        let (parameters, _) = leaves(parameters.clone());
        let Some(device) = parameters.first().map(Array::device) else { panic!("optimizer: there are no parameters") };
        let zeros = |parameter: &Array| vec![device.zeros(parameter.shape(), DType::F32); self.moments()];
        OptimizerState { steps: device.scalar(0), moments: parameters.iter().map(zeros).collect() }
    }

    /// The parameters after one step, lazily. Each keeps its dtype, so a half type loses steps below its precision.
    #[track_caller]
    fn step<T: Tree>(&self, state: &mut OptimizerState, parameters: T, gradients: T) -> T {
        let ((mut parameters, structure), (gradients, given)) = (leaves(parameters), leaves(gradients));
        assert!(
            given == structure,
            "optimizer: the gradients are {:?}, not {:?}",
            given.paths(""),
            structure.paths("")
        );
        assert!(state.moments.len() == parameters.len(), "optimizer: the state is that of other parameters");
        state.steps += 1;
        let step = state.steps.astype(DType::F32);
        for ((parameter, gradient), moments) in parameters.iter_mut().zip(gradients).zip(&mut state.moments) {
            let fits = moments.len() == self.moments()
                && moments.iter().chain([&gradient]).all(|array| array.shape() == parameter.shape());
            assert!(fits, "optimizer: the gradient {gradient:?} and the state {moments:?} do not fit {parameter:?}");
            let next = self.apply(&parameter.astype(DType::F32), &gradient.astype(DType::F32), moments, &step);
            *parameter = next.astype(parameter.dtype());
        }
        T::from_leaves(&structure, &mut parameters.into_iter())
    }
}

fn leaves(tree: impl Tree) -> (Vec<Array>, Structure) {
    let mut leaves = Vec::new();
    let structure = tree.into_leaves(&mut leaves);
    (leaves, structure)
}

/// Stochastic gradient descent, as in PyTorch.
///
/// ```text
/// velocity = momentum * velocity + gradient + weight_decay * parameter
/// parameter -= learning_rate * velocity
/// ```
#[derive(Clone, Debug)]
pub struct Sgd {
    /// A number, or an array for a schedule inside a loop. Changing it compiles nothing.
    pub learning_rate: Operand,
    momentum: f32,
    weight_decay: f32,
}

impl Sgd {
    /// With no momentum and no weight decay.
    pub fn new(learning_rate: impl Into<Operand>) -> Self {
        Self { learning_rate: learning_rate.into(), momentum: 0.0, weight_decay: 0.0 }
    }

    /// Keeps this fraction of the velocity at each step.
    pub fn momentum(self, momentum: f32) -> Self {
        Self { momentum, ..self }
    }

    /// Adds this multiple of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for Sgd {
    fn moments(&self) -> usize {
        usize::from(self.momentum != 0.0)
    }

    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], _: &Array) -> Array {
        let mut direction = gradient + parameter * self.weight_decay;
        if let [velocity] = moments {
            direction += &*velocity * self.momentum;
            *velocity = direction.clone();
        }
        parameter - direction * self.learning_rate.clone()
    }
}

/// Adam with decoupled weight decay and bias correction, as in PyTorch.
#[derive(Clone, Debug)]
pub struct AdamW {
    /// A number, or an array for a schedule inside a loop. Changing it compiles nothing.
    pub learning_rate: Operand,
    betas: [f64; 2],
    eps: f32,
    weight_decay: f32,
}

impl AdamW {
    /// With betas of 0.9 and 0.999, an `eps` of 10⁻⁸, and a weight decay of 0.01.
    pub fn new(learning_rate: impl Into<Operand>) -> Self {
        Self { learning_rate: learning_rate.into(), betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0.01 }
    }

    /// Keeps these fractions of the averages of the gradient and of its square at each step.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self { betas: [first, second], ..self }
    }

    /// Adds this to the root of the average square.
    pub fn eps(self, eps: f32) -> Self {
        Self { eps, ..self }
    }

    /// Shrinks each parameter by this fraction, times the learning rate, at each step.
    pub fn weight_decay(self, weight_decay: f32) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for AdamW {
    fn moments(&self) -> usize {
        2
    }

    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], step: &Array) -> Array {
        let [mean, square] = [(0, gradient.clone()), (1, gradient.square())].map(|(moment, new)| {
            let beta = self.betas[moment];
            moments[moment] = &moments[moment] * beta + new * (1.0 - beta);
            &moments[moment] / -(step * beta.ln()).expm1()
        });
        parameter - (mean / (square.sqrt() + self.eps) + parameter * self.weight_decay) * self.learning_rate.clone()
    }
}
