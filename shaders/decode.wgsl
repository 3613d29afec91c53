{#
How product kernels read their operands. A chunk is `quads` times four consecutive values of a row, and `operand`
defines, for an operand `o` called NAME:

    NAME_fetch(row, c)         loads chunk `c` of a row, and does as little else as it can
    NAME_values(chunk, gain)   its values times `gain`, as an array of vec4f
    NAME_peak(chunk)           a bound on their magnitudes, if they are quantized
    NAME_dot(chunk, x)         the dot product with the values `x`
    NAME_add(sum, chunk, x)    `sum` plus the number `x` times the chunk

These decode each weight before they multiply it. For quantized ones, `NAME_dot_apart` and `NAME_add_apart` save an
instruction for each weight by adding up `x * scale * code` and `x * bias` apart. That turns an infinite `x` into NaN, and
leaves the rounding error of a large one even where its weight is 0, so their users must check for such values.

Contiguous operands are read through `o.words(i)`, which gives `o.width` words. Others have `NAME_element(row, k)`.

naga gives an alias of an array a type of its own in MSL and SPIR-V, so a value of one is always made by that name.
#}

{% macro fetch_words(o, type) %}
{% set loads = o.quads * o.bits // 8 // o.width %}
    let at = row * {{ o.chunks }} + c;
{% for i in range(loads) %}
    let raw{{ i }} = {{ o.words }}({{ o.start }} + at * {{ loads }}u + {{ i }}u);
{% endfor %}
    let words = {{ type }}({% for i in range(loads * o.width) %}raw{{ i // o.width }}{{ "[" ~ i % o.width ~ "]" if o.width > 1 else "" }}, {% endfor %});
{% endmacro %}

{% macro floats(name, o) %}
{% if o.words %}
alias {{ name }}_chunk = array<u32, {{ o.quads * o.bits // 8 }}>;
fn {{ name }}_fetch(row: u32, c: u32) -> {{ name }}_chunk {
{{ fetch_words(o, name ~ "_chunk") }}
    return words;
}
{% else %}
alias {{ name }}_chunk = array<f32, {{ 4 * o.quads }}>;
fn {{ name }}_fetch(row: u32, c: u32) -> {{ name }}_chunk {
    let k = c * {{ 4 * o.quads }}u;
    return {{ name }}_chunk(
{% for i in range(4 * o.quads) %}
        select(0.0, {{ name }}_element(row, min(k + {{ i }}u, {{ o.len }} - 1u)), k + {{ i }}u < {{ o.len }}),
{% endfor %}
    );
}
{% endif %}

fn {{ name }}_values(w: {{ name }}_chunk, gain: f32) -> array<vec4f, {{ o.quads }}> {
    return array(
{% for q in range(o.quads) %}
{% if o.dtype == "f32" or not o.words %}
        gain * bitcast<vec4f>(vec4(w[{{ 4 * q }}], w[{{ 4 * q + 1 }}], w[{{ 4 * q + 2 }}], w[{{ 4 * q + 3 }}])),
{% elif o.dtype == "f16" %}
        gain * vec4f(unpack2x16float(w[{{ 2 * q }}]), unpack2x16float(w[{{ 2 * q + 1 }}])),
{% else %}
        gain * bitcast<vec4f>(vec4u(w[{{ 2 * q }}] << 16u, w[{{ 2 * q }}] & 0xffff0000u, w[{{ 2 * q + 1 }}] << 16u, w[{{ 2 * q + 1 }}] & 0xffff0000u)),
{% endif %}
{% endfor %}
    );
}
{% endmacro %}

{#
Code `i` of a chunk as a float, times a power of two that `places` and `lift` undo. A code is masked where it lies, not
shifted down, which saves an instruction for each weight. With `halves`, one mask leaves two codes as subnormal f16s.
#}
{% macro code(o, i, halves) %}
{% set word = i * o.bits // 32 %}
{% set shift = i * o.bits % 32 %}
{% if o.float_codes %}
e2m1_pair(w.codes[{{ word }}] >> {{ shift % 16 }}u)[{{ shift // 16 }}]
{%- elif halves %}
unpack2x16float((w.codes[{{ word }}] >> {{ shift % 16 // 8 * 8 }}u) & {{ (2 ** o.bits - 1) * 65537 * 2 ** (shift % 8) }}u)[{{ shift // 16 }}]
{%- elif shift + o.bits <= 32 %}
f32(w.codes[{{ word }}] & {{ (2 ** o.bits - 1) * 2 ** shift }}u)
{%- else %}
f32(((w.codes[{{ word }}] >> {{ shift }}u) | (w.codes[{{ word + 1 }}] << {{ 32 - shift }}u)) & {{ 2 ** o.bits - 1 }}u)
{%- endif %}
{% endmacro %}

{% macro places(o, q, halves) %}
vec4f({% for i in range(4 * q, 4 * q + 4) %}{% set shift = i * o.bits % 32 %}0x1p{{ 14 if o.float_codes else -(shift % 8) if halves else -shift if shift + o.bits <= 32 else 0 }}f, {% endfor %})
{%- endmacro %}

{% macro lift(halves) %}{{ " * 0x1p24f" if halves else "" }}{% endmacro %}

{# A value is scale * code + bias. A chunk is in one group. #}
{% macro quantized(name, o) %}
{# Lifting a scale of a wider type could overflow. #}
{% set halves = o.halves and o.has_small_scales %}
struct {{ name }}_chunk { codes: array<u32, {{ o.quads * o.bits // 8 }}>, group: array<u32, {{ o.group_words }}> }

fn {{ name }}_fetch(row: u32, c: u32) -> {{ name }}_chunk {
{{ fetch_words(o, "array") }}
    return {{ name }}_chunk(words, {{ name }}_group(at / {{ o.group_size // (4 * o.quads) }}u));
}

fn {{ name }}_values(w: {{ name }}_chunk, gain: f32) -> array<vec4f, {{ o.quads }}> {
    let line = {{ name }}_scale_and_bias(w.group) * gain;
    return array(
{% for q in range(o.quads) %}
        fma(vec4f({% for i in range(4) %}{{ code(o, 4 * q + i, halves) }}, {% endfor %}), line.x{{ lift(halves) }} * {{ places(o, q, halves) }}, vec4f(line.y)),
{% endfor %}
    );
}

fn {{ name }}_peak(w: {{ name }}_chunk) -> f32 {
    let line = {{ name }}_scale_and_bias(w.group);
    return max(abs(line.y), abs(line.x * {{ 2 ** o.bits - 1 }}.0 + line.y));
}

// `scaled` is `x` times the `places` of its codes, and `sum` the sum of `x`.
fn {{ name }}_dot_apart(w: {{ name }}_chunk, scaled: array<vec4f, {{ o.quads }}>, sum: f32) -> f32 {
    var total = 0.0;
{% for i in range(4 * o.quads) %}
    total += {{ code(o, i, false) }} * scaled[{{ i // 4 }}][{{ i % 4 }}];
{% endfor %}
    return dot({{ name }}_scale_and_bias(w.group), vec2f(total, sum));
}

// The sum of the terms `x * bias`, and the bits of the largest magnitude among them.
struct {{ name }}_biases { sum: f32, peak: u32 }

fn {{ name }}_add_apart(sum: {{ name }}_floats, biases: ptr<function, {{ name }}_biases>, w: {{ name }}_chunk, x: f32) -> {{ name }}_floats {
    let line = {{ name }}_scale_and_bias(w.group) * x;
    *biases = {{ name }}_biases((*biases).sum + line.y, max((*biases).peak, magnitude(line.y)));
    return {{ name }}_floats(
{% for q in range(o.quads) %}
        sum[{{ q }}] + line.x{{ lift(o.halves) }} * vec4f({% for i in range(4) %}{{ code(o, 4 * q + i, o.halves) }}, {% endfor %}),
{% endfor %}
    );
}

fn {{ name }}_join(sum: {{ name }}_floats, biases: {{ name }}_biases) -> {{ name }}_floats {
    return {{ name }}_floats({% for q in range(o.quads) %}sum[{{ q }}] * {{ places(o, q, o.halves) }} + biases.sum, {% endfor %});
}
{% endmacro %}

{% macro operand(name, o) %}
{{ quantized(name, o) if o.group_size else floats(name, o) }}

alias {{ name }}_floats = array<vec4f, {{ o.quads }}>;

fn {{ name }}_dot(w: {{ name }}_chunk, x: array<vec4f, {{ o.quads }}>) -> f32 {
    let values = {{ name }}_values(w, 1.0);
    var total = 0.0;
{% for q in range(o.quads) %}
    let quad{{ q }} = {{ "select(values[" ~ q ~ "], vec4f(), x[" ~ q ~ "] == vec4f())" if o.skips_zeros else "values[" ~ q ~ "]" }};
    total = fma(quad{{ q }}.w, x[{{ q }}].w, fma(quad{{ q }}.z, x[{{ q }}].z, fma(quad{{ q }}.y, x[{{ q }}].y, fma(quad{{ q }}.x, x[{{ q }}].x, total))));
{% endfor %}
    return total;
}

fn {{ name }}_add(sum: {{ name }}_floats, w: {{ name }}_chunk, x: f32) -> {{ name }}_floats {
{% if o.skips_zeros %}
    if magnitude(x) == 0u { return sum; }
{% endif %}
    let values = {{ name }}_values(w, 1.0);
    return {{ name }}_floats({% for q in range(o.quads) %}fma(values[{{ q }}], vec4f(x), sum[{{ q }}]), {% endfor %});
}
{% endmacro %}
