// Decodes quantized weights to f16. Whole codes of 4 or 8 bits, the CODE_BITS, are decoded in f16 itself, two at a
// time, which takes half the instructions of f32.
//
// One mask leaves a code in each half of a word, and with the exponent of 1024 around it, each is an exact f16. So the
// values come in another order: those of the low half of each word take turns with those of its high half.
//
// Codes are counted from the one whose value is nearest to zero, which is exact. What is left of the bias is small, so
// rounding it and the scale to f16 costs each value about as much as rounding the value itself does.

// Eight values of the other operand, in the order in which `decode_eight` gives its own.
fn in_code_order(quads: array<vec4<f16>, 2>) -> array<vec4<f16>, 2> {
    let low = quads[0];
    let high = quads[1];
    @if(CODE_BITS == 4u) return array(vec4(low.x, high.x, low.y, high.y), vec4(low.z, high.z, low.w, high.w));
    @else @if(CODE_BITS == 8u) return array(low.xzyw, high.xzyw);
    @else return quads;
}

// `decoder` does what all the values of a chunk share. It makes them `gain` times as large, or zeros if the chunk is
// not `inside` its row. `decode_eight` then gives values `8 eight` to `8 eight + 7`.
@if(CODE_BITS > 0u && operand::IS_QUANTIZED) {
    // The codes are divided by this and the scale is multiplied, which keeps it from being subnormal.
    const LIFT = f32(1u << (CODE_BITS - 2u));
    // The second pair of a quad is masked where it lies, if that is within the same bytes.
    const PLACES = vec2f(1.0, select(1.0, 0.0625, CODE_BITS == 4u));

    struct Decoder { scale: f16, bias: f16, offsets: vec2<f16> }

    fn decoder(chunk: operand::Chunk, gain: f32, inside: bool) -> Decoder {
        let line = select(vec2f(), operand::scale_and_bias(chunk) * gain, inside);
        @if(operand::ZERO_CODE > 0u) {
            let zero = f32(operand::ZERO_CODE);
            let bias = 0.0;
        } @else {
            let zero = select(clamp(floor(0.5 - line.y / line.x), 0.0, f32(operand::TOP)), 0.0, line.x == 0.0);
            let bias = fma(zero, line.x, line.y);
        }
        return Decoder(f16(line.x * LIFT), f16(bias), vec2<f16>((1024.0 * PLACES + zero) / -LIFT));
    }

    fn decode_eight(chunk: operand::Chunk, by: Decoder, eight: u32) -> array<vec4<f16>, 2> {
        const MASK = operand::TOP * 0x10001u;
        // As a constant, it would take an instruction of its own beside the mask.
        let exponents = vec2u(hidden_bits(0x64006400u));
        var words = chunk;
        var quads: array<vec4<f16>, 2>;
        @unroll for (var q = 0u; q < 2u; q++) {
            @if(CODE_BITS == 4u) let pairs = vec2u(words[eight] >> (8u * q)) & vec2u(MASK, MASK << 4u);
            @else let pairs = vec2u(words[2u * eight + q], words[2u * eight + q] >> 8u) & vec2u(MASK);
            let codes = fma(bitcast<vec4<f16>>(pairs | exponents), vec2<f16>(PLACES / LIFT).xxyy, by.offsets.xxyy);
            quads[q] = fma(codes, vec4(by.scale), vec4(by.bias));
        }
        return quads;
    }
} @else {
    // Other codes go by way of f32.
    struct Decoder { gain: f32 }

    fn decoder(chunk: operand::Chunk, gain: f32, inside: bool) -> Decoder {
        return Decoder(select(0.0, gain, inside));
    }

    fn decode_eight(chunk: operand::Chunk, by: Decoder, eight: u32) -> array<vec4<f16>, 2> {
        var values = operand::decode(chunk, by.gain);
        return array(vec4<f16>(values[2u * eight]), vec4<f16>(values[2u * eight + 1u]));
    }
}
