// Quantizes by the exact rules of MLX and GGML, which `src/quant/encode.rs` has too. One thread takes one group.
//
// The rules round quotients to whole codes, so they need correctly rounded division.

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let group = {{ first }} + id.x;
    if group >= {{ end }} { return; }
{% if rule == "Affine" %}
    var low = load(group, 0u);
    var high = low;
    for (var i = 1u; i < {{ group_size }}u; i++) {
        low = minimum(low, load(group, i));
        high = maximum(high, load(group, i));
    }
    // The edge of larger magnitude becomes the bias, and the scale is adjusted so that 0 has a code.
    let from_low = abs(low) > abs(high);
    let edge = select(high, low, from_low);
    let spacing = maximum(ieee_divide(high - low, {{ top }}.0), 1e-7);
    var scale = select(-spacing, spacing, from_low);
    let steps = round_even(ieee_divide(edge, scale));
    var bias = 0.0;
    if magnitude(steps) != 0u {
        scale = ieee_divide(edge, steps);
        bias = edge;
    }
    store2(group, bias);
{% else %}
    var extreme = load(group, 0u);
    for (var i = 1u; i < {{ group_size }}u; i++) {
        extreme = select(extreme, load(group, i), magnitude(load(group, i)) > magnitude(extreme));
    }
{% if rule == "Exponent" %}
    let scale = min((magnitude(ieee_divide(extreme, 6.0)) + 0x7fffffu) >> 23u, 253u);
    let inverse = from_bits((254u - scale) << 23u);
{% else %}
    let scale = ieee_divide({{ "extreme, -8.0" if rule == "Extreme" else "abs(extreme), 127.0" }});
    let inverse = select(ieee_divide(1.0, scale), 0.0, magnitude(scale) == 0u);
{% endif %}
{% endif %}
    store1(group, scale);

    var pending = 0u;
    for (var i = 0u; i < {{ group_size }}u; i++) {
        let x = load(group, i);
{% if rule == "Affine" %}
        let rounded = round_even(ieee_divide(x - bias, scale));
{% else %}
        // The rules round the product before they add to it.
        let y = opaque(x * inverse);
{% if rule == "Extreme" %}
        let rounded = y + 8.5;
{% elif rule == "Symmetric" %}
        let rounded = 128.0 + trunc(y) + select(0.0, sign(y), abs(y - trunc(y)) >= 0.5);
{% else %}
        // The codes are 0.5 apart up to 2, then 1 apart up to 4, then 2 apart.
        let size = abs(y);
        let steps = select(select(4.0 + round_even(0.5 * size), 2.0 + round_even(size), size < 4.0), round_even(2.0 * size), size < 2.0);
        let rounded = min(steps, 7.0) + f32(bitcast<u32>(x) >> 31u) * 8.0;
{% endif %}
{% endif %}
        let code = min(to_u32(rounded), {{ top }}u);
        let shift = i * {{ bits }}u % 32u;
        pending |= code << shift;
        if shift + {{ bits }}u >= 32u {
            store0(group, i * {{ bits }}u / 32u, pending);
            pending = code >> (32u - shift);
        }
    }
}
