{#
Codes and activations as bytes, for dot products of four at a time.

Codes repeat their places in bytes with a period of 1, 3 or 5 bytes, so that many words hold four periods. The number is
odd, so byte `j` of each period has another place in its word, and masks alone gather the four into one word, a plane.
A quad is the same code of each period.
#}

{# Which value of a piece is in byte `i` of quad `q`. #}
{% macro member(o, q, i) %}
{% set codes = 8 * o.period // o.bits %}
{{ q // codes * 4 * codes + (i - q % codes * o.bits // 8) * o.period % 4 * codes + q % codes }}
{%- endmacro %}

{# A mask that the compiler cannot see. NVIDIA's pushes a constant one back through the work that quads could share. #}
{% macro mask(o, bits) %}
({{ bits }}u{{ " + " ~ o.zero if o.zero else "" }})
{%- endmacro %}

{% macro plane(o, first, j) %}
{{ "with_byte(" * (3 if o.period > 1 else 0) }}codes[{{ first + j // 4 }}]
{%- for i in range(1, 4) if o.period > 1 %}, codes[{{ first + (j + i * o.period) // 4 }}], {{ mask(o, 255 * 256 ** ((j + i * o.period) % 4)) }}){% endfor %}
{%- endmacro %}

{# Quad `q` of `codes`. The rest of a code that leaves its byte is one byte up in the next plane. #}
{% macro code_bytes(o, q) %}
{% set codes = 8 * o.period // o.bits %}
{% set first, j, shift = q // codes * o.period, q % codes * o.bits // 8, q % codes * o.bits % 8 %}
{% set low = 2 ** ([o.bits, 8 - shift] | min) - 1 %}
{% if o.float_codes %}
e2m1_bytes(codes[{{ first }}], {{ mask(o, 15 * 16843009) }})[{{ q % 2 }}]
{%- else %}
(({{ plane(o, first, j) }} >> {{ shift }}u) & {{ mask(o, low * 16843009) }})
{%- if shift + o.bits > 8 %} | (rotated({{ plane(o, first, j + 1) }}, {{ shift }}u) & {{ mask(o, (2 ** o.bits - 1 - low) * 16843009) }}){% endif %}
{%- endif %}
{%- endmacro %}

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

fn with_byte(bits: u32, other: u32, mask: u32) -> u32 { return (bits & ~mask) | (other & mask); }
fn rotated(bits: u32, right: u32) -> u32 { return (bits >> right) | (bits << (32u - right)); }

// 15 plus twice each 4-bit float, as the bytes of two words: the low nibbles, and the high ones.
fn e2m1_bytes(codes: u32, nibbles: u32) -> vec2u {
    // Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12: the three low bits, plus 1, 2 or 5 for the last three.
    let extra = codes & (((codes >> 2u) & 0x11111111u) * 3u);
    let doubled = (codes & 0x77777777u) + extra + (extra & (extra << 1u));
    let positive = (~vec2u(codes >> 3u, codes >> 7u) & vec2u(0x01010101u)) * 15u;
    // 15 - x is x with its bits flipped.
    return (~(vec2u(doubled, doubled >> 4u) ^ positive) & vec2u(nibbles)) + positive;
}
{% endmacro %}
