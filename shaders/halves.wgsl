// How an operand of `dense.wgsl` becomes f16 for the matrix units, as it is. What it holds is watched on the way.

// A chunk as f16, or zeros if it is not `inside` its row. `peak` grows to the bits of a bound on its magnitudes. An
// operand that is stored as f16 always fits, so its peak only says whether it is finite, and only if it IS_SUMMED.
fn to_halves(chunk: Chunk, inside: bool, peak: ptr<function, u32>) -> array<vec4<f16>, 2> {
    @if(IS_F16 && BITS == 16u) {
        let words = select(vec4u(), vec4u(chunk[0], chunk[1], chunk[2], chunk[3]), inside);
        @if(IS_SUMMED) {
            // Only an exponent of all ones carries into the sign.
            let carries = (words & vec4u(0x7c007c00u)) + vec4u(0x04000400u);
            if ((carries.x | carries.y | carries.z | carries.w) & 0x80008000u) != 0u { *peak = INFINITY_BITS; }
        }
        return array(bitcast<vec4<f16>>(words.xy), bitcast<vec4<f16>>(words.zw));
    } @else {
        let values = decode(chunk, 1.0);
        *peak = max(*peak, magnitude(sum_of_magnitudes(values)));
        return array(vec4<f16>(select(vec4f(), values[0], inside)), vec4<f16>(select(vec4f(), values[1], inside)));
    }
}

// Whether f16 holds values with this `peak`, and keeps 13 bits of the largest.
fn fits_halves(peak: u32) -> bool {
    @if(IS_F16) return peak < INFINITY_BITS;
    @else return peak == 0u || (peak >= bitcast<u32>(0x1p-9f) && peak < bitcast<u32>(65504.0f));
}
