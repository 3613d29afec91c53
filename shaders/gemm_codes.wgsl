// Decodes quantized weights to f16. Codes of 4 bits and whole ones of 8, the CODE_BITS, are decoded in f16 itself, two
// at a time, which takes half the instructions of f32.
//
// One mask leaves a code in each half of a word, and with the exponent of 1024 around it, each is an exact f16. So the
// values come in another order: those of the low half of each word take turns with those of its high half. Levels go
// the same way, as bytes, and the bits of 4-bit floats are moved into place.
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
    // The bits of the number that a code stands for.
    const BITS = select(CODE_BITS, 8u, operand::HAS_LEVELS);
    // The codes are divided by this and the scale is multiplied, which keeps it from being subnormal.
    const LIFT = f32(1u << (BITS - 2u));
    // What turns each pair of `quad_of_codes` into steps of the scale, and what it then has too much. The second pair
    // is masked where it lies, if that is within the same bytes.
    const PLACES = select(vec2f(1.0, select(1.0, 0.0625, BITS == 4u)), vec2f(0x1p14f), operand::IS_E2M1);
    const EXCESS = select(1024.0 * PLACES, vec2f(), operand::IS_E2M1);

    // Quad `q` of the codes from `8 eight` on.
    fn quad_of_codes(chunk: operand::Chunk, eight: u32, q: u32) -> vec4<f16> {
        const MASK = ((1u << BITS) - 1u) * 0x10001u;
        var words = chunk;
        @if(operand::HAS_LEVELS) {
            let levels = operand::levels_of(chunk);
            let pairs = (vec2u(levels[0][eight], levels[1][eight]) >> vec2u(8u * q)) & vec2u(MASK);
        } @else @if(CODE_BITS == 4u) {
            let pairs = vec2u(words[eight] >> (8u * q)) & vec2u(MASK, MASK << 4u);
        } @else {
            let pairs = vec2u(words[2u * eight + q], words[2u * eight + q] >> 8u) & vec2u(MASK);
        }
        @if(operand::IS_E2M1) return bitcast<vec4<f16>>(vec2u(e2m1_halves(pairs.x), e2m1_halves(pairs.y >> 4u)));
        // Unless it seems to differ between lanes, the exponent takes an instruction of its own beside each mask.
        @else return bitcast<vec4<f16>>(pairs | vec2u(0x64006400u | (words[0] & hidden_zero())));
    }

    struct Decoder { scale: f16, bias: f16, offsets: vec2<f16> }

    fn decoder(chunk: operand::Chunk, gain: f32, inside: bool) -> Decoder {
        let line = select(vec2f(), operand::scale_and_bias(chunk) * gain, inside);
        @if(operand::ZERO_CODE > 0u || operand::IS_E2M1) {
            let zero = f32(operand::ZERO_CODE);
            let bias = 0.0;
        } @else {
            let zero = select(clamp(floor(0.5 - line.y / line.x), 0.0, f32(operand::TOP)), 0.0, line.x == 0.0);
            let bias = fma(zero, line.x, line.y);
        }
        return Decoder(f16(line.x * LIFT), f16(bias), vec2<f16>((EXCESS + zero) / -LIFT));
    }

    fn decode_eight(chunk: operand::Chunk, by: Decoder, eight: u32) -> array<vec4<f16>, 2> {
        var quads: array<vec4<f16>, 2>;
        @unroll for (var q = 0u; q < 2u; q++) {
            let codes = fma(quad_of_codes(chunk, eight, q), vec2<f16>(PLACES / LIFT).xxyy, by.offsets.xxyy);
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
