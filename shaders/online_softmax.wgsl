// A softmax of scores that come a few at a time, and sums of values weighted by it.
//
// Weights are relative to the largest score so far. Whenever that grows, all that was summed before shrinks.

@if(SCORES == 4u) alias Scores = vec4f;
@else alias Scores = array<f32, SCORES>;

struct Softmax { largest: f32, total: f32 }
struct Weighed { shrink: f32, weights: Scores }

fn no_scores() -> Softmax { return Softmax(LOWEST, 0.0); }

// Makes the weights relative to `largest`, which is at least what it was. Gives what they shrink by.
fn rescale(softmax: ptr<function, Softmax>, largest: f32) -> f32 {
    let shrink = ieee_exp((*softmax).largest - largest);
    *softmax = Softmax(largest, (*softmax).total * shrink);
    return shrink;
}

// Takes in more `scores`. Threads that share a row must agree on `peak`, the largest of all their new ones.
fn weigh(softmax: ptr<function, Softmax>, scores: Scores, peak: f32) -> Weighed {
    var weighed = Weighed(rescale(softmax, max((*softmax).largest, peak)), scores);
    @unroll for (var i = 0u; i < SCORES; i++) {
        weighed.weights[i] = ieee_exp(scores[i] - (*softmax).largest);
        (*softmax).total += weighed.weights[i];
    }
    return weighed;
}

// A key without weight adds nothing, even if its value is infinite or NaN.
fn add_weighted(sum: vec4f, weight: f32, value: vec4f) -> vec4f {
    return select(sum + weight * value, sum, weight == 0.0);
}

// A weighted sum over its total weight, which is 0 for a query that sees no key.
fn weighted_mean(sum: f32, total: f32) -> f32 {
    @if(HAS_HALF_WEIGHTS) return select(sum / total, 0.0, magnitude(total) == 0u);
    @else return select(ieee_divide(sum, total), 0.0, magnitude(total) == 0u);
}

// A shift and a factor that turn a score into its probability, as `exp(score - shift) * factor`. The shift is the
// logarithm of the sum of exponentials, and the factor makes up for its rounding. It is 0 for a query that sees no key.
fn normalizer(softmax: Softmax) -> vec2f {
    let shift = opaque(softmax.largest + ieee_log(softmax.total));
    return select(
        vec2f(shift, ieee_exp(opaque(shift - softmax.largest)) / softmax.total), vec2f(),
            magnitude(softmax.total) == 0u,
    );
}
