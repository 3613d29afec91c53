{#
How a vector is kept in workgroup memory, in the form that the weights of a segment `s` need.

    NAME_stage(piece, x)          stores `s.piece` consecutive values. Consecutive threads take consecutive pieces
    NAME_load(c)                  what was stored for chunk `c`
    W_staged_add(sum, chunk, x)   `sum` plus the dot product of a chunk of the matrix W with that

Word `i` of chunk `c` is `staged[i * pitch + c]`, so neighbouring lanes read neighbouring words.

With `s.integers`, the values of a chunk become 16-bit multiples of a unit, 2^-14 of the power of two below the largest.
Their low and high bytes are packed apart, and each is multiplied by four codes at a time. That takes a third of the
instructions of floats. A half type loses nothing unless a value is far smaller than its neighbours.

Without them, `s.sums_apart` takes the biases out of the sums, as `NAME_dot_apart` of `decode.wgsl` does. Integers do too.

Either way an outlier rounds its neighbours away, which matters where its own weight is 0. So a kernel tests the units of
each vector, with `has_outliers`, and if it must, computes that vector's results again from decoded weights:

    W_dot_in_floats(row, c, v)    the dot product of chunk `c` of a row with that of vector `v`, read by `vector_at`
#}

{% from "bytes.wgsl" import code_bytes, member %}
{% from "decode.wgsl" import places %}

{#
Defines `NAME_has_outliers`, which a whole subgroup calls with the bits of a vector's units, `count` in each lane. A unit
may be the largest of several, and 0 stands for none.

A vector passes if more than 8 of them are at least 2^-`gap` of the largest. One of those then has no outlier, if there
are at most 8, and the host chooses the gap so that a vector of such values is 200 times its rounding error. A vector that
is not finite fails. So does one that is past 2^90 or below 2^-80, and not zero, since its sums could leave the range of f32.
#}
{% macro outlier_test(name, count, gap, lanes) %}
fn {{ name }}_has_outliers(units: array<u32, {{ count }}>) -> bool {
    var own = units[0];
{% for i in range(1, count) %}
    own = max(own, units[{{ i }}]);
{% endfor %}
    let largest = subgroupMax(own);
    let least_large = max(largest, {{ gap + 1 }}u << 23u) - ({{ gap }}u << 23u);
    var large = vec4u();
{% for i in range(count) %}
    large += countOneBits(subgroupBallot(units[{{ i }}] >= least_large));
{% endfor %}
    return {% for i in range((lanes + 31) // 32) %}large[{{ i }}] + {% endfor %}0u <= 8u || largest > (203u << 23u) || (largest < (33u << 23u) && largest > LEAST_NORMAL_BITS);
}
{% endmacro %}

{% macro staging(name, s) %}
{% set o = s.weights[0] %}
{% set quads = s.piece // 4 %}
{% set sharers = o.quads // quads %}
{% set words = quads // 2 if s.integers else quads %}
struct {{ name }}_staged { words: array<vec4u, {{ words * sharers }}>{{ ", unit_and_sum: vec2f" if s.sums_apart else "" }} }

fn {{ name }}_stage(piece: u32, x: array<vec4f, {{ quads }}>) {
    let c = piece / {{ sharers }}u;
{% if s.sums_apart %}
    var peaks = vec4u();
{% for q in range(quads) %}
    peaks = max(peaks, bitcast<vec4u>(x[{{ q }}]) & vec4u(INFINITY_BITS));
{% endfor %}
    var exponent = max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)) >> 23u, 15u);
{% for gap in [1, 2] if gap < sharers %}
    exponent = max(exponent, subgroupShuffleXor(exponent, {{ gap }}u));
{% endfor %}
    let unit = from_bits((exponent - 14u) << 23u);
{% endif %}
{% if s.integers %}
    let gain = from_bits((268u - exponent) << 23u);
{% for q in range(quads) %}
    let bytes{{ q }} = split_bytes(gain * vec4f({% for i in range(4) %}{% set at = member(o, q, i) | int %}x[{{ at // 4 }}][{{ at % 4 }}], {% endfor %}));
{% endfor %}
    let words = array({% for i in range(words) %}vec4u(bytes{{ 2 * i }}, bytes{{ 2 * i + 1 }}), {% endfor %});
    let sums = {% for q in range(quads) %}{{ "" if loop.first else " + " }}dot_bytes(0x01010101u, bytes{{ q }}){% endfor %};
    var sum = unit * f32(sums.x + 256 * sums.y);
{% else %}
    let words = array({% for q in range(quads) %}bitcast<vec4u>(x[{{ q }}]{{ " * " ~ places(o, q, false) if s.sums_apart else "" }}), {% endfor %});
    var sum = dot({% for q in range(quads) %}{{ "" if loop.first else " + " }}x[{{ q }}]{% endfor %}, vec4f(1.0));
{% endif %}
{% for gap in [1, 2] if gap < sharers and s.sums_apart %}
    sum += subgroupShuffleXor(sum, {{ gap }}u);
{% endfor %}
    if c < {{ s.chunks }}u {
{% for i in range(words) %}
        staged[(piece % {{ sharers }}u * {{ words }}u + {{ i }}u) * {{ s.pitch }}u + c] = words[{{ i }}];
{% endfor %}
{% if s.sums_apart %}
        if piece % {{ sharers }}u == 0u { staged_terms[c] = vec2f(unit, sum); }
{% endif %}
    }
}

fn {{ name }}_load(c: u32) -> {{ name }}_staged {
    return {{ name }}_staged(array({% for i in range(words * sharers) %}staged[{{ i * s.pitch }}u + c], {% endfor %}){{ ", staged_terms[c]" if s.sums_apart else "" }});
}

{% for w in s.matrices %}
fn {{ w }}_staged_add(sum: f32, w: {{ w }}_chunk, x: {{ name }}_staged) -> f32 {
{% if s.integers %}
    let codes = w.codes;
    var sums = vec2i();
{% for q in range(o.quads) %}
    sums += dot_bytes({{ code_bytes(o, q) }}, x.words[{{ q // 2 }}].{{ "zw" if q % 2 else "xy" }});
{% endfor %}
    let total = x.unit_and_sum.x * f32(sums.x + 256 * sums.y);
    let terms = vec2f({{ "0.5 * total - 7.5 * x.unit_and_sum.y" if o.float_codes else "total" }}, x.unit_and_sum.y);
    let line = {{ w }}_scale_and_bias(w.group);
    return fma(line.x, terms.x, fma(line.y, terms.y, sum));
{% else %}
    let values = array({% for q in range(o.quads) %}bitcast<vec4f>(x.words[{{ q }}]), {% endfor %});
    return sum + {{ w }}_dot{{ "_apart(w, values, x.unit_and_sum.y)" if s.sums_apart else "(w, values)" }};
{% endif %}
}

{% if s.sums_apart %}
{% set piece_words = s.piece * o.bits // 32 %}
// It takes a piece at a time, moving the codes down for the next, so that it needs fewer registers than the integers
// do.
fn {{ w }}_dot_in_floats(row: u32, c: u32, vector: u32) -> f32 {
    var w = {{ w }}_fetch(row, c);
    var sums = vec4f();
    for (var piece = c * {{ sharers }}u; piece < hidden_bits((c + 1u) * {{ sharers }}u); piece++) {
        let values = {{ w }}_values(w, 1.0);
{% for eight in range(quads // 2) %}
        let x{{ eight }} = vector_at(vector, piece * {{ quads // 2 }}u + {{ eight }}u);
        sums += values[{{ 2 * eight }}] * x{{ eight }}[0] + values[{{ 2 * eight + 1 }}] * x{{ eight }}[1];
{% endfor %}
{% for i in range(piece_words, piece_words * sharers) %}
        w.codes[{{ i - piece_words }}] = w.codes[{{ i }}];
{% endfor %}
    }
    return (sums.x + sums.y) + (sums.z + sums.w);
}
{% endif %}
{% endfor %}
{% endmacro %}
