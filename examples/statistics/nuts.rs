//! One transition of the No-U-Turn sampler, written for one chain.
//!
//! A trajectory doubles in length, forwards or backwards at random, until its ends start to approach each other. The
//! next state is one of its points, drawn by their densities. Each new half is a balanced binary tree of leapfrog
//! steps, and is discarded if any of its subtrees makes a U-turn. As in NumPyro, a loop builds that tree leaf by leaf,
//! and keeps a checkpoint for the first leaf of each unfinished subtree, so nothing is recursive.

use lazuli::random::Key;
use lazuli::{Array, DType, Tree, cond, tree, tree_zip, value_and_grad, while_loop};

/// A trajectory doubles at most this many times.
const MAX_DEPTH: usize = 10;
/// A leapfrog step has diverged if its energy exceeds that at the start by this much.
const MAX_ENERGY_ERROR: f32 = 1000.0;

/// A chain's position, with the log-density and its gradient there.
#[derive(Clone)]
pub struct State {
    pub position: Array,
    log_density: Array,
    gradient: Array,
}
tree!(State { position, log_density, gradient });

impl State {
    pub fn new(position: Array, log_density: impl Fn(Array) -> Array) -> Self {
        let (log_density, gradient) = value_and_grad(position.clone(), log_density);
        Self { position, log_density, gradient }
    }
}

/// How a transition went.
pub struct Diagnostics {
    /// The mean over the leapfrog steps of the probability that Metropolis's rule would accept each.
    pub acceptance: Array,
    pub leapfrog_steps: Array,
    pub diverged: Array,
}
tree!(Diagnostics { acceptance, leapfrog_steps, diverged });

/// A point of a trajectory.
#[derive(Clone)]
struct Point {
    state: State,
    momentum: Array,
}
tree!(Point { state, momentum });

/// What is kept of a run of consecutive points.
#[derive(Clone)]
struct Span {
    /// One of the points, drawn by their weights.
    proposal: State,
    /// The logarithm of their total weight. A point's weight is its density relative to that of the start.
    log_weight: Array,
    momentum_sum: Array,
    acceptance_sum: Array,
    steps: Array,
    turned: Array,
    diverged: Array,
}
tree!(Span { proposal, log_weight, momentum_sum, acceptance_sum, steps, turned, diverged });

impl Span {
    fn can_grow(&self) -> Array {
        !(&self.turned | &self.diverged)
    }
}

/// A row for the first leaf of each unfinished subtree: its momentum, and the sum of the momenta before it.
#[derive(Clone)]
struct Checkpoints {
    momenta: Array,
    sums_before: Array,
}
tree!(Checkpoints { momenta, sums_before });

fn choose<T: Tree>(condition: &Array, if_true: T, if_false: T) -> T {
    tree_zip(if_true, if_false, |a, b| condition.select(a, b))
}

/// The number of bits that are set in the number of a leaf.
fn count_ones(number: Array) -> Array {
    ((&number >> number.device().arange(MAX_DEPTH)) & 1).sum(0)
}

/// The sampler's target and settings.
pub struct Nuts<F> {
    /// From a position, which is a vector, to one number.
    pub log_density: F,
    pub step_size: Array,
    /// The diagonal of the inverse of the mass matrix. The posterior's variances are a good choice.
    pub inverse_mass: Array,
}

impl<F: Fn(Array) -> Array> Nuts<F> {
    /// The state that follows `state` in the chain.
    pub fn transition(&self, state: State, key: &Key) -> (State, Diagnostics) {
        let (gpu, [for_momentum, for_doublings]) = (self.step_size.device(), key.split());
        let start = Point { momentum: for_momentum.normal(state.position.shape()) * self.inverse_mass.rsqrt(), state };
        let energy = self.energy(&start);
        let whole = Span {
            proposal: start.state.clone(),
            log_weight: gpu.scalar(0f32),
            momentum_sum: start.momentum.clone(),
            acceptance_sum: gpu.scalar(0f32),
            steps: gpu.scalar(0),
            turned: gpu.scalar(false),
            diverged: gpu.scalar(false),
        };
        let (_, whole, _, _) = while_loop(
            (gpu.scalar(0), whole, start.clone(), start),
            |(depth, whole, _, _)| depth.less(MAX_DEPTH) & whole.can_grow(),
            |(depth, whole, first, last)| {
                let [for_direction, for_tree, for_choice] = for_doublings.fold_in(&depth).split();
                let forwards = for_direction.uniform([]).less(0.5);
                let from = choose(&forwards, last.clone(), first.clone());
                let step = forwards.select(&self.step_size, -&self.step_size);
                let (half, end) = self.build_tree(from, &step, &depth, &energy, &for_tree);
                let (first, last) = (choose(&forwards, first, end.clone()), choose(&forwards, end, last));

                // Favouring the new half moves the chain further, and leaves its distribution the same.
                let moves = half.can_grow() & for_choice.uniform([]).log().less(&half.log_weight - &whole.log_weight);
                let momentum_sum = whole.momentum_sum + half.momentum_sum;
                let whole = Span {
                    proposal: choose(&moves, half.proposal, whole.proposal),
                    log_weight: whole.log_weight.logaddexp(half.log_weight),
                    acceptance_sum: whole.acceptance_sum + half.acceptance_sum,
                    steps: whole.steps + half.steps,
                    turned: half.turned | self.is_u_turn(&first.momentum, &last.momentum, &momentum_sum),
                    diverged: half.diverged,
                    momentum_sum,
                };
                (depth + 1, whole, first, last)
            },
        );
        let acceptance = whole.acceptance_sum / &whole.steps;
        (whole.proposal, Diagnostics { acceptance, leapfrog_steps: whole.steps, diverged: whole.diverged })
    }

    /// Takes `2^depth` leapfrog steps, or fewer if they diverge or a subtree turns. Gives their span and its far end.
    fn build_tree(&self, from: Point, step: &Array, depth: &Array, start_energy: &Array, key: &Key) -> (Span, Point) {
        let gpu = step.device();
        let empty = Span {
            proposal: from.state.clone(),
            log_weight: gpu.scalar(f32::NEG_INFINITY),
            momentum_sum: from.momentum.zeros_like(),
            acceptance_sum: gpu.scalar(0f32),
            steps: gpu.scalar(0),
            turned: gpu.scalar(false),
            diverged: gpu.scalar(false),
        };
        let rows = gpu.zeros([MAX_DEPTH, from.momentum.size()], DType::F32);
        let (span, end, _) = while_loop(
            (empty, from, Checkpoints { momenta: rows.clone(), sums_before: rows }),
            |(span, _, _)| span.steps.less(1 << depth) & span.can_grow(),
            |(span, point, checkpoints)| {
                let (leaf, point) = (span.steps, self.leapfrog(point, step));
                let error = self.energy(&point) - start_energy;
                let error = error.isnan().select(f32::INFINITY, &error);
                let log_weight = span.log_weight.logaddexp(-&error);
                let moves = key.fold_in(&leaf).uniform([]).log().less(-&error - &log_weight);

                // Subtrees start at even leaves and end at odd ones.
                let record = || {
                    let (mut recorded, row) = (checkpoints.clone(), count_ones(&leaf >> 1));
                    recorded.momenta.update(0, &row, &point.momentum.expand_dims(0));
                    recorded.sums_before.update(0, &row, &span.momentum_sum.expand_dims(0));
                    recorded
                };
                let checkpoints = cond(&(&leaf & 1).equal(0), record, || checkpoints.clone());
                let momentum_sum = span.momentum_sum + &point.momentum;
                let span = Span {
                    proposal: choose(&moves, point.state.clone(), span.proposal),
                    log_weight,
                    acceptance_sum: span.acceptance_sum + (-&error).exp().minimum(1),
                    turned: self.any_subtree_turns(&leaf, &point.momentum, &momentum_sum, &checkpoints),
                    diverged: error.greater(MAX_ENERGY_ERROR),
                    steps: leaf + 1,
                    momentum_sum,
                };
                (span, point, checkpoints)
            },
        );
        (span, end)
    }

    /// Tests the subtrees that end at `leaf`, smallest first. There is one for each trailing one among its bits.
    fn any_subtree_turns(&self, leaf: &Array, momentum: &Array, sum: &Array, checkpoints: &Checkpoints) -> Array {
        let test = |(row, bits, _): (Array, Array, Array)| {
            let (first, sum_before) = (checkpoints.momenta.take(&row, 0), checkpoints.sums_before.take(&row, 0));
            (row - 1, bits >> 1, self.is_u_turn(&first, momentum, &(sum - sum_before)))
        };
        let smallest = (count_ones(leaf >> 1), leaf.clone(), leaf.device().scalar(false));
        while_loop(smallest, |(_, bits, turned)| (bits & 1).equal(1) & !turned, test).2
    }

    /// Whether either end of a span, given their momenta and the sum of all its momenta, is heading back.
    fn is_u_turn(&self, first: &Array, last: &Array, sum: &Array) -> Array {
        let direction = &self.inverse_mass * (sum - 0.5 * (first + last));
        (first * &direction).sum(0).less_equal(0) | (last * direction).sum(0).less_equal(0)
    }

    fn leapfrog(&self, Point { state, momentum }: Point, step: &Array) -> Point {
        let momentum = momentum + 0.5 * step * state.gradient;
        let state = State::new(state.position + step * &self.inverse_mass * &momentum, &self.log_density);
        Point { momentum: momentum + 0.5 * step * &state.gradient, state }
    }

    fn energy(&self, point: &Point) -> Array {
        0.5 * (&self.inverse_mass * point.momentum.square()).sum(0) - &point.state.log_density
    }
}
