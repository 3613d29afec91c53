// Quantizes by the exact rules of MLX (affine) or GGML (Q4_0). One thread takes one group of values.
//
// Both rules round quotients to whole codes, so they need correctly rounded division.

@compute @workgroup_size({{ threads }})
fn main(@builtin(global_invocation_id) id: vec3u) {
    let group = {{ first }} + id.x;
    if group >= {{ end }} { return; }
{% if zero is none %}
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
    let steps = round(ieee_divide(edge, scale));
    var bias = 0.0;
    if magnitude(steps) != 0u {
        scale = ieee_divide(edge, steps);
        bias = edge;
    }
    store_bias(group, bias);
{% else %}
    var extreme = load(group, 0u);
    for (var i = 1u; i < {{ group_size }}u; i++) {
        extreme = select(extreme, load(group, i), magnitude(load(group, i)) > magnitude(extreme));
    }
    let scale = extreme * (-1.0 / {{ zero }}.0);
    let inverse = select(ieee_divide(1.0, scale), 0.0, magnitude(scale) < 0x800000u);
{% endif %}
    store_scale(group, scale);

    for (var w = 0u; w < {{ group_size // per_word }}u; w++) {
        var codes = 0u;
        for (var i = 0u; i < {{ per_word }}u; i++) {
            let x = load(group, w * {{ per_word }}u + i);
{% if zero is none %}
            let code = round(ieee_divide(x - bias, scale));
{% else %}
            // The compiler cannot know that this parameter is 0, so it cannot fuse the product with the sum.
            let code = from_bits(bitcast<u32>(x * inverse) ^ {{ opaque_zero }}) + {{ zero }}.5;
{% endif %}
            codes |= min(to_u32(code), {{ top }}u) << (i * {{ bits }}u);
        }
        store_codes(group, w, codes);
    }
}
