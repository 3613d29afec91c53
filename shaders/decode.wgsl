{#
The decoders that product kernels share. A chunk is `quads` times four consecutive values of a row.

Weights define `Chunk`, `load_chunk(c)`, `prepare(activations)`, which does once whatever all rows can share, and
`chunk_dot(chunk, prepared)`. Operands are read through `words(i)`, which gives `width` words.
#}

{# Word `i` of a chunk that was loaded as `name0`, `name1`, ... #}
{% macro word_of(name, operand, i) %}{{ name }}{{ i // operand.width }}{{ "[" ~ i % operand.width ~ "]" if operand.width > 1 else "" }}{% endmacro %}

{% macro load_words(operand, words) %}
{% set loads = words // operand.width %}
{% for i in range(loads) %}
    let raw{{ i }} = {{ operand.words }}({{ operand.start }} + c * {{ loads }}u + {{ i }}u);
{% endfor %}
{% endmacro %}

{% macro load_floats(name, operand, quads) %}
fn {{ name }}(c: u32) -> array<vec4f, {{ quads }}> {
{% set per_quad = 4 if operand.dtype == "f32" else 2 %}
{{ load_words(operand, quads * per_quad) }}
    return array(
{% for q in range(quads) %}
{% set a = word_of("raw", operand, q * per_quad) %}
{% set b = word_of("raw", operand, q * per_quad + 1) %}
{% if operand.dtype == "f32" %}
        bitcast<vec4f>(raw{{ q }}),
{% elif operand.dtype == "f16" %}
        vec4f(unpack2x16float({{ a }}), unpack2x16float({{ b }})),
{% else %}
        bitcast<vec4f>(vec4u({{ a }} << 16u, {{ a }} & 0xffff0000u, {{ b }} << 16u, {{ b }} & 0xffff0000u)),
{% endif %}
{% endfor %}
    );
}
{% endmacro %}

{% macro activation_functions(operand, quads) %}
{{ load_floats("load_activations", operand, quads) }}
{% endmacro %}

{% macro dense(operand, quads) %}
alias Chunk = array<vec4f, {{ quads }}>;
{{ load_floats("load_chunk", operand, quads) }}
fn prepare(x: Chunk) -> Chunk { return x; }
fn chunk_dot(w: Chunk, x: Chunk) -> f32 {
    return {% for q in range(quads) %}{{ "" if loop.first else " + " }}dot(w[{{ q }}], x[{{ q }}]){% endfor %};
}
{% endmacro %}

{#
value = scale * code + bias, so a chunk's dot product is scale * dot(codes, x) + bias * sum(x). Codes are masked
where they lie, not shifted down: the activations are divided by their place values instead, once for all rows.
#}
{% macro affine(operand, quads) %}
{% set words = quads * operand.bits // 8 %}
struct Chunk { codes: array<u32, {{ words }}>, scale: f32, bias: f32 }
struct Prepared { scaled: array<vec4f, {{ quads }}>, sum: f32 }

{% set masks = ["vec4u(0xfu, 0xf0u, 0xf00u, 0xf000u)", "vec4u(0xf0000u, 0xf00000u, 0xf000000u, 0xf0000000u)"] if operand.bits == 4
    else ["vec4u(0xffu, 0xff00u, 0xff0000u, 0xff000000u)"] %}
{% set places = ["vec4f(1.0, 0x1p-4f, 0x1p-8f, 0x1p-12f)", "vec4f(0x1p-16f, 0x1p-20f, 0x1p-24f, 0x1p-28f)"] if operand.bits == 4
    else ["vec4f(1.0, 0x1p-8f, 0x1p-16f, 0x1p-24f)"] %}
{% set per_word = masks | length %}

fn load_chunk(c: u32) -> Chunk {
{{ load_words(operand, words) }}
    let group = c / {{ operand.group_size // (4 * quads) }}u;
    let scale = group_scale(group);
    let bias = {{ "group_bias(group)" if operand.zero is none else "scale * -" ~ operand.zero ~ ".0" }};
    return Chunk(array({% for i in range(words) %}{{ word_of("raw", operand, i) }}, {% endfor %}), scale, bias);
}

fn prepare(x: array<vec4f, {{ quads }}>) -> Prepared {
    let sum = {% for q in range(quads) %}{{ "" if loop.first else " + " }}x[{{ q }}]{% endfor %};
    let scaled = array({% for q in range(quads) %}x[{{ q }}] * {{ places[q % per_word] }}, {% endfor %});
    return Prepared(scaled, (sum.x + sum.y) + (sum.z + sum.w));
}

fn chunk_dot(w: Chunk, x: Prepared) -> f32 {
    var total = 0.0;
{% for q in range(quads) %}
    {
        let codes = vec4f(vec4u(w.codes[{{ q // per_word }}]) & {{ masks[q % per_word] }});
{% for i in range(4) %}
        total += codes[{{ i }}] * x.scaled[{{ q }}][{{ i }}];
{% endfor %}
    }
{% endfor %}
    return w.scale * total + w.bias * x.sum;
}
{% endmacro %}

{% macro weight_functions(operand, quads) %}
{{ affine(operand, quads) if operand.bits else dense(operand, quads) }}
{% endmacro %}
