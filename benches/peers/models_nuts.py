"""One transition of the No-U-Turn sampler with unit masses: the twin of `examples/statistics/nuts.rs`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax, random

MAX_DEPTH = 10
MAX_ENERGY_ERROR = 1000.0
Density = Callable[[Array], Array]


class State(NamedTuple):
    position: Array
    log_density: Array
    gradient: Array


class Point(NamedTuple):
    state: State
    momentum: Array


class Span(NamedTuple):
    proposal: State
    log_weight: Array | float
    momentum_sum: Array
    acceptance_sum: Array | float = 0.0
    steps: Array | int = 0
    turned: Array | bool = False
    diverged: Array | bool = False


def state_at(log_density: Density, position: Array) -> State:
    return State(position, *jax.value_and_grad(log_density)(position))


def choose(condition: Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def leapfrog(log_density: Density, step: Array | float, point: Point) -> Point:
    momentum = point.momentum + 0.5 * step * point.state.gradient
    state = state_at(log_density, point.state.position + step * momentum)
    return Point(state, momentum + 0.5 * step * state.gradient)


def energy(point: Point) -> Array:
    return 0.5 * jnp.sum(point.momentum**2) - point.state.log_density


def can_grow(span: Span) -> Array:
    return ~(span.turned | span.diverged)


def is_u_turn(first: Array, last: Array, total: Array) -> Array:
    direction = total - 0.5 * (first + last)
    return (jnp.sum(first * direction) <= 0) | (jnp.sum(last * direction) <= 0)


def any_subtree_turns(leaf: Array, momentum: Array, total: Array, momenta: Array, sums_before: Array) -> Array:
    def test(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        row, bits, _ = carry
        return row - 1, bits >> 1, is_u_turn(momenta[row], momentum, total - sums_before[row])

    smallest = lax.population_count(leaf >> 1), leaf, False
    return lax.while_loop(lambda carry: (carry[1] & 1 == 1) & ~carry[2], test, smallest)[2]


def build_tree(
    log_density: Density, start: Point, step: Array, depth: Array, start_energy: Array, key: Array
) -> tuple[Span, Point]:
    def add_leaf(carry: tuple[Span, Point, Any]) -> tuple[Span, Point, Any]:
        span, point, (momenta, sums_before) = carry
        leaf, point = span.steps, leapfrog(log_density, step, point)
        error = energy(point) - start_energy
        error = jnp.where(jnp.isnan(error), jnp.inf, error)
        log_weight = jnp.logaddexp(span.log_weight, -error)
        moves = jnp.log(random.uniform(random.fold_in(key, leaf))) < -error - log_weight
        row = lax.population_count(leaf >> 1)
        checkpoints = lax.cond(
            leaf & 1 == 0,
            lambda: (momenta.at[row].set(point.momentum), sums_before.at[row].set(span.momentum_sum)),
            lambda: (momenta, sums_before),
        )
        momentum_sum = span.momentum_sum + point.momentum
        span = Span(
            proposal=choose(moves, point.state, span.proposal),
            log_weight=log_weight,
            momentum_sum=momentum_sum,
            acceptance_sum=span.acceptance_sum + jnp.minimum(jnp.exp(-error), 1),
            steps=leaf + 1,
            turned=any_subtree_turns(leaf, point.momentum, momentum_sum, *checkpoints),
            diverged=error > MAX_ENERGY_ERROR,
        )
        return span, point, checkpoints

    rows = jnp.zeros((MAX_DEPTH, start.momentum.size))
    empty = Span(start.state, -jnp.inf, jnp.zeros_like(start.momentum)), start, (rows, rows)
    return lax.while_loop(lambda carry: (carry[0].steps < 1 << depth) & can_grow(carry[0]), add_leaf, empty)[:2]


def transition(log_density: Density, step_size: float, state: State, key: Array) -> tuple[State, tuple[Array, ...]]:
    """The next state, and as outputs its position, the mean acceptance probability and the number of leapfrog steps."""
    for_momentum, for_doublings = random.split(key)
    start = Point(state, random.normal(for_momentum, state.position.shape))
    start_energy = energy(start)

    def double(carry: tuple[Array, Span, Point, Point]) -> tuple[Array, Span, Point, Point]:
        depth, whole, first, last = carry
        for_direction, for_tree, for_choice = random.split(random.fold_in(for_doublings, depth), 3)
        forwards = random.uniform(for_direction) < 0.5
        step = jnp.where(forwards, step_size, -step_size)
        half, end = build_tree(log_density, choose(forwards, last, first), step, depth, start_energy, for_tree)
        first, last = choose(forwards, (first, end), (end, last))
        moves = can_grow(half) & (jnp.log(random.uniform(for_choice)) < half.log_weight - whole.log_weight)
        momentum_sum = whole.momentum_sum + half.momentum_sum
        whole = Span(
            proposal=choose(moves, half.proposal, whole.proposal),
            log_weight=jnp.logaddexp(whole.log_weight, half.log_weight),
            momentum_sum=momentum_sum,
            acceptance_sum=whole.acceptance_sum + half.acceptance_sum,
            steps=whole.steps + half.steps,
            turned=half.turned | is_u_turn(first.momentum, last.momentum, momentum_sum),
            diverged=half.diverged,
        )
        return depth + 1, whole, first, last

    one_point = 0, Span(state, 0.0, start.momentum), start, start
    whole = lax.while_loop(lambda carry: (carry[0] < MAX_DEPTH) & can_grow(carry[1]), double, one_point)[1]
    return whole.proposal, (whole.proposal.position, whole.acceptance_sum / whole.steps, whole.steps)
