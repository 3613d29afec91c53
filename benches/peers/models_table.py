"""The models of `benches/bench/models/table` in JAX, which documents them. Both sides split their keys alike."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import models_nuts as nuts
import numpy as np
from jax import Array, lax, random
from jax.scipy.linalg import cho_factor, cho_solve
from jax.scipy.special import logsumexp

Arrays = tuple[Array, ...]


class Sizes(NamedTuple):
    items: int
    steps: int


class Model(NamedTuple):
    # From the sizes and a key to the data.
    data: Callable[[Sizes, Array], Arrays]
    # From the sizes, a key and the data to the outputs. This is what is timed.
    run: Callable[..., Arrays]
    # From the outputs, as NumPy's arrays, to the values of lazuli's summaries, in the same order.
    summarize: Callable[..., list[Any]]


# Hamiltonian Monte Carlo and the No-U-Turn sampler.


def hmc(sizes: Sizes, key: Array, dimensions: int, step: float, log_density: nuts.Density) -> Arrays:
    def transition(state: nuts.State, key: Array) -> tuple[nuts.State, Arrays]:
        for_momentum, for_choice = random.split(key)
        start = nuts.Point(state, random.normal(for_momentum, (dimensions,)))
        end = lax.fori_loop(0, 10, lambda _, point: nuts.leapfrog(log_density, step, point), start)
        gain = nuts.energy(start) - nuts.energy(end)
        state = nuts.choose(jnp.log(random.uniform(for_choice)) < gain, end.state, state)
        return state, (state.position, jnp.minimum(jnp.exp(gain), 1))

    def chain(key: Array) -> Arrays:
        return lax.scan(transition, nuts.state_at(log_density, jnp.zeros(dimensions)), random.split(key, sizes.steps))[
            1
        ]

    return jax.vmap(chain)(random.split(key, sizes.items))


def summarize_chains(draws: np.ndarray, *diagnostics: np.ndarray) -> list[Any]:
    return [draws[:, draws.shape[1] // 2 :, :4].mean((0, 1)), *map(np.mean, diagnostics)]


def logistic_data(_: Sizes, key: Array) -> Arrays:
    for_features, for_weights, for_labels = random.split(key, 3)
    features = random.normal(for_features, (1000, 25))
    chances = jax.nn.sigmoid(features @ (0.3 * random.normal(for_weights, (25,))))
    return features, (random.uniform(for_labels, (1000,)) < chances).astype(float)


def logistic(sizes: Sizes, key: Array, features: Array, labels: Array) -> Arrays:
    def log_density(weights: Array) -> Array:
        logits = features @ weights
        return jnp.sum(labels * logits - jax.nn.softplus(logits)) - 0.5 * jnp.sum(weights**2)

    return hmc(sizes, key, features.shape[1], 0.02, log_density)


HOMES, COUNTIES = 919, 85


def radon_data(_: Sizes, key: Array) -> Arrays:
    for_counties, for_floors, for_intercepts, for_noise = random.split(key, 4)
    counties = (random.uniform(for_counties, (HOMES,)) ** 2 * COUNTIES).astype(int)
    floors = (random.uniform(for_floors, (HOMES,)) < 0.2).astype(float)
    intercepts = 1.5 + 0.3 * random.normal(for_intercepts, (COUNTIES,))
    return counties, floors, intercepts[counties] - 0.7 * floors + 0.75 * random.normal(for_noise, (HOMES,))


def radon(sizes: Sizes, key: Array, counties: Array, floors: Array, log_radon: Array) -> Arrays:
    def log_density(position: Array) -> Array:
        mean, log_spread, slope, log_noise = position[:4]
        intercepts = mean + jnp.exp(log_spread) * position[4:]
        residuals = (log_radon - intercepts[counties] - slope * floors) / jnp.exp(log_noise)
        return -0.5 * jnp.sum(residuals**2) - log_noise * HOMES - 0.5 * jnp.sum(position**2)

    return hmc(sizes, key, 4 + COUNTIES, 0.005, log_density)


def schools(sizes: Sizes, key: Array, starts: Array) -> Arrays:
    effects, errors = jnp.array([28.0, 8, -3, 7, -1, 1, 18, 12]), jnp.array([15.0, 10, 16, 11, 9, 11, 10, 18])

    def log_density(position: Array) -> Array:
        mu, log_tau, z = position[0], position[1], position[2:]
        tau = jnp.exp(log_tau)
        prior = -0.5 * (mu / 5) ** 2 - jnp.log1p((tau / 5) ** 2) + log_tau - 0.5 * jnp.sum(z**2)
        return prior - 0.5 * jnp.sum(((effects - mu - tau * z) / errors) ** 2)

    def chain(start: Array, key: Array) -> Arrays:
        transition = partial(nuts.transition, log_density, 0.3)
        return lax.scan(transition, nuts.state_at(log_density, start), random.split(key, sizes.steps))[1]

    return jax.vmap(chain)(starts, random.split(key, sizes.items))


# Elliptical slice sampling.

POINTS = 64


def slice_data(_: Sizes, key: Array) -> Arrays:
    x = jnp.linspace(-3, 3, POINTS)
    covariance = 4 * jnp.exp(-0.5 * (x[:, None] - x) ** 2) + 0.05 * jnp.eye(POINTS)
    labels = jnp.where(random.uniform(key, (POINTS,)) < jax.nn.sigmoid(3 * jnp.sin(2 * x)), 1.0, -1.0)
    return jnp.linalg.cholesky(covariance), labels


def elliptical_slice(sizes: Sizes, key: Array, factor: Array, labels: Array) -> Arrays:
    def log_likelihood(latent: Array) -> Array:
        return jnp.sum(jax.nn.log_sigmoid(labels * latent))

    def transition(state: Arrays, key: Array) -> tuple[Arrays, Arrays]:
        (latent, likelihood), (for_ellipse, for_level, for_angle, for_retries) = state, random.split(key, 4)
        other = factor @ random.normal(for_ellipse, (POINTS,))
        level, angle = likelihood + jnp.log(random.uniform(for_level)), 2 * jnp.pi * random.uniform(for_angle)

        def on_ellipse(angle: Array) -> Array:
            return latent * jnp.cos(angle) + other * jnp.sin(angle)

        def shrink(carry: Arrays) -> Arrays:
            _, angle, low, high, retries = carry
            low, high = jnp.where(angle < 0, angle, low), jnp.where(angle < 0, high, angle)
            angle = low + (high - low) * random.uniform(random.fold_in(for_retries, retries))
            return log_likelihood(on_ellipse(angle)), angle, low, high, retries + 1

        first = log_likelihood(on_ellipse(angle)), angle, angle - 2 * jnp.pi, angle, 0
        likelihood, angle, _, _, retries = lax.while_loop(lambda it: (it[0] < level) & (it[4] < 100), shrink, first)
        return (on_ellipse(angle), likelihood), (on_ellipse(angle), retries)

    def chain(key: Array) -> Arrays:
        origin = jnp.zeros(POINTS)
        return lax.scan(transition, (origin, log_likelihood(origin)), random.split(key, sizes.steps))[1]

    return jax.vmap(chain)(random.split(key, sizes.items))


# Differential equations.

STAGES = [
    [1 / 5],
    [3 / 40, 9 / 40],
    [44 / 45, -56 / 15, 32 / 9],
    [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
    [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
    [35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
]
ERROR = [71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40]


def weighted_sum(weights: Sequence[float], slopes: Sequence[Array]) -> Array:
    return sum(weight * slope for weight, slope in zip(weights, slopes, strict=True) if weight)


def runge_kutta(sizes: Sizes, _: Array, rayleighs: Array) -> Arrays:
    def solve(rayleigh: Array) -> Arrays:
        def lorenz(state: Array) -> Array:
            x, y, z = state
            return jnp.stack([10 * (y - x), x * (rayleigh - z) - y, x * y - 8 / 3 * z])

        def attempt(carry: Arrays) -> Arrays:
            remaining, step, slope, state, attempts = carry
            step, slopes = jnp.minimum(step, remaining), [slope]
            for weights in STAGES:
                after = state + step * weighted_sum(weights, slopes)
                slopes.append(lorenz(after))
            allowed = 1e-5 * (1 + jnp.maximum(jnp.abs(state), jnp.abs(after)))
            error = jnp.sqrt(jnp.mean((step * weighted_sum(ERROR, slopes) / allowed) ** 2))
            moved = remaining - step, slopes[-1], after
            remaining, slope, state = nuts.choose(error <= 1, moved, (remaining, slope, state))
            return remaining, step * jnp.clip(0.9 * error**-0.2, 0.2, 10), slope, state, attempts + 1

        start = float(sizes.steps), 0.01, lorenz(jnp.ones(3)), jnp.ones(3), 0
        return lax.while_loop(lambda carry: carry[0] > 0, attempt, start)[3:]

    return jax.vmap(solve)(rayleighs)


def n_body_data(sizes: Sizes, key: Array) -> Arrays:
    (for_positions, for_velocities), shape = random.split(key), (sizes.items, 32, 3)
    return random.normal(for_positions, shape), 0.3 * random.normal(for_velocities, shape)


def n_body(sizes: Sizes, _: Array, positions: Array, velocities: Array) -> Arrays:
    dt, softening = 0.01, 0.01

    def leapfrog(_: Array, carry: Arrays) -> Arrays:
        positions, velocities = carry
        positions = positions + 0.5 * dt * velocities
        offsets = positions[None] - positions[:, None]
        inverse_distances = lax.rsqrt(jnp.sum(offsets**2, 2, keepdims=True) + softening)
        velocities = velocities + dt * jnp.mean(offsets * inverse_distances**3, 1)
        return positions + 0.5 * dt * velocities, velocities

    return jax.vmap(lambda start: lax.fori_loop(0, sizes.steps, leapfrog, start))((positions, velocities))


def greeks(sizes: Sizes, key: Array, parameters: Array) -> Arrays:
    dt, strike = 1 / sizes.steps, 1.0

    def option_price(parameters: Array) -> Array:
        spot, rate, level, reversion, noise, correlation = parameters

        def advance(carry: Arrays, key: Array) -> tuple[Arrays, None]:
            price, log_volatility, average = carry
            shocks = dt**0.5 * random.normal(key, (2,))
            correlated = correlation * shocks[0] + jnp.sqrt(1 - correlation**2) * shocks[1]
            price = price * (1 + rate * dt + jnp.exp(log_volatility) * shocks[0])
            log_volatility = log_volatility + reversion * (level - log_volatility) * dt + noise * correlated
            return (price, log_volatility, average + price * dt), None

        def payoff(key: Array) -> Array:
            (_, _, average), _ = lax.scan(advance, (spot, level, 0.0), random.split(key, sizes.steps))
            return jax.nn.relu(average - strike)

        return jnp.exp(-rate) * jnp.mean(jax.vmap(payoff)(random.split(key, sizes.items)))

    return jax.value_and_grad(option_price)(parameters)


# Filters.

STATE, OBSERVED = 8, 4


def kalman_data(sizes: Sizes, key: Array) -> Arrays:
    for_motion, for_sensor, for_motion_noise, for_sensor_noise, for_observations = random.split(key, 5)
    return (
        0.7 * jnp.eye(STATE) + 0.05 * random.normal(for_motion, (sizes.items, STATE, STATE)),
        0.5 * random.normal(for_sensor, (sizes.items, OBSERVED, STATE)),
        (0.1 + 0.2 * random.uniform(for_motion_noise, (sizes.items, 1, 1))) * jnp.eye(STATE),
        (0.5 + random.uniform(for_sensor_noise, (sizes.items, 1, 1))) * jnp.eye(OBSERVED),
        random.normal(for_observations, (sizes.items, sizes.steps, OBSERVED)),
    )


def kalman(motion: Array, sensor: Array, motion_noise: Array, sensor_noise: Array, observations: Array) -> Arrays:
    def step(belief: Arrays, observed: Array) -> tuple[Arrays, Arrays]:
        mean, covariance = motion @ belief[0], motion @ belief[1] @ motion.T + motion_noise
        innovation, sensed = observed - sensor @ mean, sensor @ covariance
        factor = cho_factor(sensed @ sensor.T + sensor_noise, lower=True)
        gain = cho_solve(factor, sensed).T
        log_determinant = 2 * jnp.sum(jnp.log(jnp.diagonal(factor[0])))
        distance = innovation @ cho_solve(factor, innovation)
        log_likelihood = -0.5 * (distance + log_determinant + OBSERVED * jnp.log(2 * jnp.pi))
        mean = mean + gain @ innovation
        return (mean, covariance - gain @ sensed), (mean, log_likelihood)

    means, log_likelihoods = lax.scan(step, (jnp.zeros(STATE), jnp.eye(STATE)), observations)[1]
    return means, jnp.sum(log_likelihoods)


MEAN, PERSISTENCE, NOISE = -1.0, 0.95, 0.25


def stationary(noise: Array | float, key: Array, shape: tuple[int, ...]) -> Array:
    return MEAN + noise / (1 - PERSISTENCE**2) ** 0.5 * random.normal(key, shape)


def advance(noise: Array | float, x: Array, key: Array) -> Array:
    return MEAN + PERSISTENCE * (x - MEAN) + noise * random.normal(key, x.shape)


def volatility_data(sizes: Sizes, key: Array) -> Arrays:
    for_start, for_steps, for_returns = random.split(key, 3)
    start, keys = stationary(NOISE, for_start, ()), random.split(for_steps, sizes.steps)
    path = lax.scan(lambda x, key: (advance(NOISE, x, key),) * 2, start, keys)[1]
    return (jnp.exp(path / 2) * random.normal(for_returns, (sizes.steps,)),)


def particle_filter(returns: Array, particles: int, noise: Array | float, key: Array) -> Arrays:
    even = jnp.full(particles, -np.log(particles), jnp.float32)

    def resample(x: Array, log_weights: Array, key: Array) -> Arrays:
        sums = jnp.cumsum(jnp.exp(log_weights))
        points = (jnp.arange(particles) + random.uniform(key)) / particles * sums[-1]
        # The default method is a loop, which costs a GPU a launch for each halving.
        return x[jnp.searchsorted(sums, points, method="scan_unrolled")], even

    def step(carry: Arrays, inputs: Arrays) -> tuple[Arrays, Arrays]:
        (x, log_weights), (observed, key) = carry, inputs
        for_parents, for_motion = random.split(key)
        is_low = 1 / jnp.sum(jnp.exp(2 * log_weights)) < particles / 2
        x, log_weights = lax.cond(is_low, lambda: resample(*carry, for_parents), lambda: carry)
        x = advance(noise, x, for_motion)
        log_weights = log_weights - 0.5 * (jnp.log(2 * jnp.pi) + x + observed**2 * jnp.exp(-x))
        increment = logsumexp(log_weights)
        log_weights = log_weights - increment
        return (x, log_weights), (increment, jnp.sum(jnp.exp(log_weights) * x))

    for_start, for_steps = random.split(key)
    start = stationary(noise, for_start, (particles,)), even
    increments, means = lax.scan(step, start, (returns, random.split(for_steps, len(returns))))[1]
    return jnp.sum(increments), means


def small_filters(sizes: Sizes, key: Array, returns: Array) -> Arrays:
    noises = jnp.linspace(0.8 * NOISE, 1.2 * NOISE, sizes.items)
    return jax.vmap(partial(particle_filter, returns, 256))(noises, random.split(key, sizes.items))[:1]


STATES, SYMBOLS = 16, 32


def hidden_markov_data(sizes: Sizes, key: Array) -> Arrays:
    for_transitions, for_emissions, for_sequences = random.split(key, 3)
    return (
        jax.nn.log_softmax(random.normal(for_transitions, (STATES, STATES))),
        jax.nn.log_softmax(random.normal(for_emissions, (STATES, SYMBOLS))),
        (random.uniform(for_sequences, (sizes.items, sizes.steps)) * SYMBOLS).astype(int),
    )


def hidden_markov(_sizes: Sizes, _key: Array, transitions: Array, emissions: Array, sequences: Array) -> Arrays:
    def step(forward: Array, symbol: Array) -> tuple[Array, None]:
        return logsumexp(forward[:, None] + transitions, 0) + emissions[:, symbol], None

    even = jnp.full(STATES, -np.log(STATES), jnp.float32)
    return (jax.vmap(lambda sequence: logsumexp(lax.scan(step, even, sequence)[0]))(sequences),)


# A gated recurrent unit.

WIDTH = 256


def gru_data(sizes: Sizes, key: Array) -> Arrays:
    for_input, for_state, for_bias, for_sequences = random.split(key, 4)
    return (
        random.normal(for_input, (WIDTH, 3 * WIDTH)) / WIDTH**0.5,
        random.normal(for_state, (WIDTH, 3 * WIDTH)) / WIDTH**0.5,
        0.1 * random.normal(for_bias, (3 * WIDTH,)),
        random.normal(for_sequences, (sizes.items, sizes.steps, WIDTH)),
    )


def gru_states(of_input: Array, of_state: Array, bias: Array, sequences: Array) -> Array:
    def cell(state: Array, projected: Array) -> Arrays:
        x, h = jnp.split(projected, 3), jnp.split(state @ of_state, 3)
        reset, update = jax.nn.sigmoid(x[0] + h[0]), jax.nn.sigmoid(x[1] + h[1])
        state = (1 - update) * jnp.tanh(x[2] + reset * h[2]) + update * state
        return state, state

    return jax.vmap(lambda sequence: lax.scan(cell, jnp.zeros(WIDTH), sequence @ of_input + bias)[1])(sequences)


def gru_gradient(_sizes: Sizes, _key: Array, *data: Array) -> Arrays:
    return jax.grad(lambda *data: jnp.mean(gru_states(*data) ** 2), argnums=(0, 1, 2))(*data)


def mean_squares(*outputs: np.ndarray) -> list[Any]:
    return [np.mean(output**2) for output in outputs]


def means(*outputs: np.ndarray) -> list[Any]:
    return [np.mean(output) for output in outputs]


MODELS = {
    "hmc logistic": Model(logistic_data, logistic, summarize_chains),
    "nuts eight schools": Model(lambda sizes, key: (random.normal(key, (sizes.items, 10)),), schools, summarize_chains),
    "runge-kutta lorenz": Model(
        lambda sizes, key: (10 + 30 * random.uniform(key, (sizes.items,)),),
        runge_kutta,
        lambda states, attempts: [states.mean(0), attempts.mean()],
    ),
    "kalman": Model(
        kalman_data,
        lambda _sizes, _key, *data: jax.vmap(kalman)(*data),
        lambda filtered, log_likelihoods: mean_squares(filtered) + means(log_likelihoods),
    ),
    "volatility filter": Model(
        volatility_data, lambda sizes, key, returns: particle_filter(returns, sizes.items, NOISE, key), means
    ),
    "gru": Model(gru_data, lambda _sizes, _key, *data: (gru_states(*data),), mean_squares),
    "gru gradient": Model(gru_data, gru_gradient, lambda *gradients: [list(map(np.linalg.norm, gradients))]),
    "hmc radon": Model(radon_data, radon, summarize_chains),
    "hidden markov": Model(hidden_markov_data, hidden_markov, lambda totals: [totals.mean(), totals[:2]]),
    "n-body": Model(n_body_data, n_body, mean_squares),
    "sde greeks": Model(
        lambda _sizes, _key: (jnp.array([1.0, 0.03, -1.6, 2.0, 0.5, -0.6]),),
        greeks,
        lambda price, slopes: [price, slopes[:3], slopes[3:]],
    ),
    "elliptical slice": Model(
        slice_data,
        elliptical_slice,
        lambda draws, retries: [draws[:, draws.shape[1] // 2 :, ::16].mean((0, 1)), retries.mean()],
    ),
    "small particle filters": Model(volatility_data, small_filters, means),
}
