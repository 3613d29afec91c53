{#
How `matvec_one.wgsl` keeps its vector in workgroup memory, in the form that the weights of a segment `s` need.

    NAME_stage(piece, x)       stores `s.piece` consecutive values. All threads call it, for consecutive pieces
    NAME_load(c)               what was stored for chunk `c`
    W_staged_dot(chunk, x)     the dot product of a chunk of the matrix W with that

Word `i` of chunk `c` is `staged[i * pitch + c]`, so neighbouring lanes read neighbouring words.

With `s.integers`, the values of a chunk become 16-bit multiples of a unit, 2^-14 of the power of two below the largest.
Their low and high bytes are packed apart, and each is multiplied by four codes at a time. That takes a third of the
instructions of floats. A half type loses nothing unless a value is far smaller than its neighbours.
#}

{% from "decode.wgsl" import places %}

{# Codes of 2 or 4 bits are masked out of all four bytes of a word at once, so a group's values are not neighbours. #}
{% macro member(bits, group, i) %}
{% set apart = 8 // bits if 8 % bits == 0 else 1 %}
{{ group // apart * 4 * apart + group % apart + i * apart }}
{%- endmacro %}

{# The four codes of a group, one in each byte. #}
{% macro code_bytes(bits, group) %}
{% set word = group * bits // 8 %}
{% set shift = group * bits % 8 * (1 if 8 % bits == 0 else 4) %}
{% if 8 % bits == 0 %}
(w.codes[{{ word }}] >> {{ shift }}u)
{%- else %}
spread_codes((w.codes[{{ word }}] >> {{ shift }}u){{ " | (w.codes[" ~ (word + 1) ~ "] << " ~ (32 - shift) ~ "u)" if shift + 4 * bits > 32 else "" }}, {{ bits }}u)
{%- endif %} & {{ (2 ** bits - 1) * 16843009 }}u
{%- endmacro %}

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
    let bytes{{ q }} = split_bytes(gain * vec4f({% for i in range(4) %}{% set at = member(o.bits, q, i) | int %}x[{{ at // 4 }}][{{ at % 4 }}], {% endfor %}));
{% endfor %}
    let words = array({% for i in range(words) %}vec4u(bytes{{ 2 * i }}, bytes{{ 2 * i + 1 }}), {% endfor %});
    let sums = {% for q in range(quads) %}{{ "" if loop.first else " + " }}dot_bytes(0x01010101u, bytes{{ q }}){% endfor %};
    var sum = unit * f32(sums.x + 256 * sums.y);
{% else %}
    let words = array({% for q in range(quads) %}bitcast<vec4u>(x[{{ q }}]{{ " * " ~ places(o, q) if o.group_size else "" }}), {% endfor %});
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
fn {{ w }}_staged_dot(w: {{ w }}_chunk, x: {{ name }}_staged) -> f32 {
{% if s.integers %}
    var sums = vec2i();
{% for q in range(o.quads) %}
    sums += dot_bytes({{ code_bytes(o.bits, q) }}, x.words[{{ q // 2 }}].{{ "zw" if q % 2 else "xy" }});
{% endfor %}
    return w.scale_and_bias.x * (x.unit_and_sum.x * f32(sums.x + 256 * sums.y)) + w.scale_and_bias.y * x.unit_and_sum.y;
{% else %}
    let values = array({% for q in range(o.quads) %}bitcast<vec4f>(x.words[{{ q }}]), {% endfor %});
    return {{ w }}_dot(w, {{ w ~ "_prepared(values, x.unit_and_sum.y)" if o.group_size else "values" }});
{% endif %}
}
{% endfor %}
{% endmacro %}

{% macro integer_functions() %}
// The low bytes and the high bytes of four values, each rounded to an i16.
fn split_bytes(x: vec4f) -> vec2u {
    // The last place of this sum is 1.
    let bits = bitcast<vec4u>(x + 0x1.8p23f);
    let pairs = (bits.xy & vec2u(0xffffu)) | (bits.zw << vec2u(16u));
    return vec2u((pairs.x & 0xff00ffu) | ((pairs.y << 8u) & 0xff00ff00u), ((pairs.x >> 8u) & 0xff00ffu) | (pairs.y & 0xff00ff00u));
}

// Codes are below 128, so they are the same with a sign or without.
fn dot_bytes(codes: u32, bytes: vec2u) -> vec2i { return vec2i(i32(dot4U8Packed(codes, bytes.x)), dot4I8Packed(codes, bytes.y)); }

// Moves the four lowest codes of a word each to the bottom of a byte. The other bits are left for the caller to mask.
fn spread_codes(codes: u32, bits: u32) -> u32 {
    let pairs = (codes & 0xffffu) | ((codes << (16u - 2u * bits)) & 0xffff0000u);
    return (pairs & 0xff00ffu) | ((pairs << (8u - bits)) & 0xff00ff00u);
}
{% endmacro %}
