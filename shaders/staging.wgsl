{#
How a vector is kept in workgroup memory, in the form that the weights of a segment `s` need.

    NAME_stage(piece, x)          stores `s.piece` consecutive values. Consecutive threads take consecutive pieces
    NAME_load(c)                  what was stored for chunk `c`
    W_staged_add(sum, chunk, x)   `sum` plus the dot product of a chunk of the matrix W with that

Word `i` of chunk `c` is `staged[i * pitch + c]`, so neighbouring lanes read neighbouring words.

With `s.integers`, the values of a chunk become 16-bit multiples of a unit, 2^-14 of the power of two below the largest.
Their low and high bytes are packed apart, and each is multiplied by four codes at a time. That takes a third of the
instructions of floats. A half type loses nothing unless a value is far smaller than its neighbours.
#}

{% from "bytes.wgsl" import code_bytes, member %}
{% from "decode.wgsl" import places %}

{% macro staging(name, s) %}
{% set o = s.weights[0] %}
{% set quads = s.piece // 4 %}
{% set sharers = o.quads // quads %}
{% set words = quads // 2 if s.integers else quads %}
struct {{ name }}_staged { words: array<vec4u, {{ words * sharers }}>, unit_and_sum: vec2f }

fn {{ name }}_stage(piece: u32, x: array<vec4f, {{ quads }}>) {
    var unit = 1.0;
{% if s.integers %}
    var peaks = vec4u();
{% for q in range(quads) %}
    peaks = max(peaks, bitcast<vec4u>(x[{{ q }}]) & vec4u(INFINITY_BITS));
{% endfor %}
    var exponent = max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)) >> 23u, 15u);
{% for gap in [1, 2] if gap < sharers %}
    exponent = max(exponent, subgroupShuffleXor(exponent, {{ gap }}u));
{% endfor %}
    // An infinity or a NaN spoils the whole sum, as it would in floats.
    unit = from_bits(select((exponent - 14u) << 23u, 0x7fc00000u, exponent == 255u));
    let gain = from_bits((268u - exponent) << 23u);
{% for q in range(quads) %}
    let bytes{{ q }} = split_bytes(gain * vec4f({% for i in range(4) %}{% set at = member(o, q, i) | int %}x[{{ at // 4 }}][{{ at % 4 }}], {% endfor %}));
{% endfor %}
    let words = array({% for i in range(words) %}vec4u(bytes{{ 2 * i }}, bytes{{ 2 * i + 1 }}), {% endfor %});
    let sums = {% for q in range(quads) %}{{ "" if loop.first else " + " }}dot_bytes(0x01010101u, bytes{{ q }}){% endfor %};
    var sum = unit * f32(sums.x + 256 * sums.y);
{% else %}
    let words = array({% for q in range(quads) %}bitcast<vec4u>(x[{{ q }}]{{ " * " ~ places(o, q, false) if o.group_size else "" }}), {% endfor %});
    let sums = {% for q in range(quads) %}{{ "" if loop.first else " + " }}x[{{ q }}]{% endfor %};
    var sum = (sums.x + sums.y) + (sums.z + sums.w);
{% endif %}
{% for gap in [1, 2] if gap < sharers %}
    sum += subgroupShuffleXor(sum, {{ gap }}u);
{% endfor %}
    let c = piece / {{ sharers }}u;
    if c < {{ s.chunks }}u {
{% for i in range(words) %}
        staged[(piece % {{ sharers }}u * {{ words }}u + {{ i }}u) * {{ s.pitch }}u + c] = words[{{ i }}];
{% endfor %}
        if piece % {{ sharers }}u == 0u { staged_terms[c] = vec2f(unit, sum); }
    }
}

fn {{ name }}_load(c: u32) -> {{ name }}_staged {
    return {{ name }}_staged(array({% for i in range(words * sharers) %}staged[{{ i * s.pitch }}u + c], {% endfor %}), staged_terms[c]);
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
    return sum + {{ w }}_dot(w, {{ w ~ "_prepared(values, x.unit_and_sum.y)" if o.group_size else "values" }});
{% endif %}
}
{% endfor %}
{% endmacro %}
