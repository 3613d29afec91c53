// Decodes whole codes of 4 or 8 bits in f16, two at a time, which takes half the instructions of f32.
//
// One mask leaves a code in each half of a word, and with the exponent of 1024 around it, each is an exact f16. So the
// values come in another order: those of the low half of each word take turns with those of its high half.
//
// Codes are counted from the one whose value is nearest to zero, which is exact. What is left of the bias is small, so
// rounding it and the scale to f16 costs each value about as much as rounding the value itself does.

// The values of a chunk, times `gain`, or zeros if it is not `inside` its row.
fn decode_halves(chunk: operand::Chunk, gain: f32, inside: bool) -> array<vec4<f16>, operand::QUADS> {
    const WORD_QUADS = 8u / CODE_BITS;
    // The codes are divided by this and the scale is multiplied, which keeps it from being subnormal.
    const LIFT = f32(1u << (CODE_BITS - 2u));
    const MASK = operand::TOP * 0x10001u;
    let line = select(vec2f(), operand::scale_and_bias(chunk) * gain, inside);
    let zero = select(clamp(floor(0.5 - line.y / line.x), 0.0, f32(operand::TOP)), 0.0, line.x == 0.0);
    let scale = vec4<f16>(f16(line.x * LIFT));
    let bias = vec4<f16>(f16(fma(zero, line.x, line.y)));
    // The second pair of a quad is masked where it lies, if that is within the same bytes.
    let places = vec2f(1.0, select(1.0, 0.0625, CODE_BITS == 4u));
    let factors = vec2<f16>(places / LIFT).xxyy;
    let offsets = vec2<f16>((1024.0 * places + zero) / -LIFT).xxyy;
    // As a constant, it would take an instruction of its own beside the mask.
    let exponents = vec2u(hidden_bits(0x64006400u));
    var quads: array<vec4<f16>, operand::QUADS>;
    @unroll for (var q = 0u; q < operand::QUADS; q++) {
        let word = chunk[q / WORD_QUADS] >> (q % WORD_QUADS * 8u);
        let pairs = vec2u(word & MASK, select((word >> 8u) & MASK, word & (MASK << 4u), CODE_BITS == 4u));
        quads[q] = fma(fma(bitcast<vec4<f16>>(pairs | exponents), factors, offsets), scale, bias);
    }
    return quads;
}
