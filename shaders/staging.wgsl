{#
How a vector is kept in workgroup memory, in the form that the weights of a segment `s` need.

    NAME_stage(piece, x)          stores `s.piece` consecutive values. Consecutive threads take consecutive pieces
    NAME_load(c)                  what was stored for chunk `c`
    W_staged_add(sum, chunk, x)   `sum` plus the dot product of a chunk of the matrix W with that

Word `i` of chunk `c` is `staged[i * pitch + c]`, so neighbouring lanes read neighbouring words.

With `s.integers`, the values of a chunk become 16-bit multiples of a unit, 2^-14 of the power of two below the largest.
Their low and high bytes are packed apart, and each is multiplied by four codes at a time. That takes a third of the
instructions of floats. A half type loses nothing unless a value is far smaller than its neighbours.

An outlier would round its neighbours away, which matters where its own weight is 0. So each run of `s.span` pieces is
tested. If more than 8 of its values are at least 2^-7 of the power of two below its largest, then whichever 8 are
outliers, another is over 200 times its rounding error. A run that fails, or is not finite, is left out: its chunks add
0, and the kernel's flag `has_left_out` is set, so that it multiplies them in floats afterwards.

    NAME_is_left_out(c)           whether chunk `c` was
    W_dot_in_floats(row, c, v)    the dot product of chunk `c` of a row with that of vector `v`, read by `vector_at`
#}

{% from "bytes.wgsl" import code_bytes, member %}

{# Replaces `name` by its `operation` over each `count` neighbouring lanes. #}
{% macro across_lanes(name, operation, count, lanes) %}
{% if count == lanes %}
    {{ name }} = {{ "subgroupMax" if operation == "max" else "subgroupAdd" }}({{ name }});
{% else %}
{% for gap in [1, 2, 4, 8, 16, 32] if gap < count %}
    {{ name }} = {{ "max(" ~ name ~ ", " if operation == "max" else "(" ~ name ~ " + " }}subgroupShuffleXor({{ name }}, {{ gap }}u));
{% endfor %}
{% endif %}
{% endmacro %}

{% macro staging(name, s, lanes) %}
{% set o = s.weights[0] %}
{% set quads = s.piece // 4 %}
{% set sharers = o.quads // quads %}
{% set words = quads // 2 if s.integers else quads %}
struct {{ name }}_staged { words: array<vec4u, {{ words * sharers }}>{{ ", unit_and_sum: vec2f" if s.integers else "" }} }

fn {{ name }}_stage(piece: u32, x: array<vec4f, {{ quads }}>) {
    let c = piece / {{ sharers }}u;
{% if s.integers %}
    // Each of these is the largest exponent among a quarter of the values.
    var peaks = vec4u();
{% for q in range(quads) %}
    peaks = max(peaks, bitcast<vec4u>(x[{{ q }}]) & vec4u(INFINITY_BITS));
{% endfor %}
    var peak = select(0u, max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), c < {{ s.chunks }}u);
    var run_peak = peak;
{{ across_lanes("peak", "max", sharers, lanes) }}
{{ across_lanes("run_peak", "max", s.span, lanes) }}
    let are_large = vec4u(peaks >= vec4u(max(run_peak, 22u << 23u) - (7u << 23u)));
    var large = select(0u, are_large.x + are_large.y + are_large.z + are_large.w, c < {{ s.chunks }}u);
{{ across_lanes("large", "add", s.span, lanes) }}
    // Past 2^100, sums of codes times values could overflow where the product does not.
    let is_left_out = ((large <= 8u) | (run_peak > (227u << 23u))) & (peak != 0u);

    let exponent = max(peak >> 23u, 15u);
    let unit = from_bits(select((exponent - 14u) << 23u, SIGN_BIT, is_left_out));
    let gain = from_bits((268u - exponent) << 23u);
{% for q in range(quads) %}
    let bytes{{ q }} = split_bytes(gain * vec4f({% for i in range(4) %}{% set at = member(o, q, i) | int %}x[{{ at // 4 }}][{{ at % 4 }}], {% endfor %}));
{% endfor %}
    let words = array({% for i in range(words) %}vec4u(bytes{{ 2 * i }}, bytes{{ 2 * i + 1 }}), {% endfor %});
    let sums = {% for q in range(quads) %}{{ "" if loop.first else " + " }}dot_bytes(0x01010101u, bytes{{ q }}){% endfor %};
    var sum = sums.x + 256 * sums.y;
{{ across_lanes("sum", "add", sharers, lanes) }}
    if c < {{ s.chunks }}u && piece % {{ sharers }}u == 0u { staged_terms[c] = vec2f(unit, unit * f32(sum)); }
    if is_left_out { atomicStore(&has_left_out, 1u); }
{% else %}
    let words = array({% for q in range(quads) %}bitcast<vec4u>(x[{{ q }}]), {% endfor %});
{% endif %}
    if c < {{ s.chunks }}u {
{% for i in range(words) %}
        staged[(piece % {{ sharers }}u * {{ words }}u + {{ i }}u) * {{ s.pitch }}u + c] = words[{{ i }}];
{% endfor %}
    }
}

fn {{ name }}_load(c: u32) -> {{ name }}_staged {
    return {{ name }}_staged(array({% for i in range(words * sharers) %}staged[{{ i * s.pitch }}u + c], {% endfor %}){{ ", staged_terms[c]" if s.integers else "" }});
}

{% if s.integers %}
// Such a chunk has the unit -0.
fn {{ name }}_is_left_out(c: u32) -> bool { return bitcast<u32>(staged_terms[c].x) == SIGN_BIT; }
{% endif %}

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
    return sum + {{ w }}_dot(w, array({% for q in range(o.quads) %}bitcast<vec4f>(x.words[{{ q }}]), {% endfor %}));
{% endif %}
}

{% if s.integers %}
fn {{ w }}_dot_in_floats(row: u32, c: u32, vector: u32) -> f32 {
{% for eight in range(o.quads // 2) %}
    let x{{ eight }} = vector_at(vector, c * {{ o.quads // 2 }}u + {{ eight }}u);
{% endfor %}
    return {{ w }}_dot({{ w }}_fetch(row, c), array({% for q in range(o.quads) %}x{{ q // 2 }}[{{ q % 2 }}], {% endfor %}));
}
{% endif %}
{% endfor %}
{% endmacro %}
