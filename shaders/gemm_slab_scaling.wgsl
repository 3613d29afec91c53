// How `gemm_stationary.wgsl` brings its slabs into the range of f16.
//
// Nearly all slabs fit as they are, which a short test shows. The others are scaled by a power of two: each vector's by
// itself, and each tile's as a whole. Magnitudes are held as their bits.

// Whether the unit has no value that is too large, and two that are large enough. A slab of more than four such
// units has more than 8 of those, which cannot all be outliers.
fn needs_no_scaling(halves: VectorUnit) -> bool {
    var peaks = max(abs(halves[0][0].xy), abs(halves[0][0].zw));
    @unroll for (var q = 1u; q < 8u; q++) {
        peaks = max(peaks, max(abs(halves[q / 2u][q % 2u].xy), abs(halves[q / 2u][q % 2u].zw)));
    }
    return all((peaks >= vec2<f16>(0x1p-12)) & (peaks < vec2<f16>(0x1p15)));
}

// The bits of the lanes that have the same rows as this one, and for which `is_set`.
fn row_ballot(share: Share, is_set: bool) -> u32 {
    return extractBits(subgroupBallot(is_set).x, share.lane / UNITS * UNITS, UNITS);
}

// What scales a slab, what undoes that, and whether the slab then fits in f16.
struct Scaling { gain: f32, factor: f32, fits: bool }

// The scaling that brings `largest` to 2^13. Past 2^±`reach`, two factors could leave the range of f32.
fn scaling_of(largest: u32, reach: u32) -> Scaling {
    let exponent = clamp(largest >> 23u, 127u - reach, 127u + reach);
    let fits = (largest == 0u) | (exponent == largest >> 23u);
    return Scaling(power_of_two(140i - i32(exponent)), power_of_two(i32(exponent) - 140i), fits);
}

// The bits of a magnitude over 2^`gap`, or 1 if that is less.
fn far_below(largest: u32, gap: u32) -> u32 { return max(largest, (gap << 23u) + 1u) - (gap << 23u); }

// A vector's slab fits if more than 8 of its eights are large, since those cannot all be outliers, or if no value but 0
// is small.
fn vector_scaling(share: Share, eights: Eights) -> Scaling {
    var peaks: vec4u;
    @unroll for (var i = 0u; i < 4u; i++) {
        peaks[i] = select(0u, magnitude(largest_magnitude(vectors::decode(eights[i], 1.0))), has_unit(share));
    }
    var largest = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    @unroll for (var gap = 1u; gap < UNITS; gap *= 2u) {
        largest = max(largest, subgroupShuffleXor(largest, gap));
    }
    let least_large = far_below(largest, 20u);
    var large = 0u;
    @unroll for (var i = 0u; i < 4u; i++) {
        large += countOneBits(row_ballot(share, peaks[i] >= least_large));
    }
    var has_small = false;
    if large <= 8u {
        @unroll for (var i = 0u; i < 8u; i++) {
            let sizes = bitcast<vec4u>(vectors::decode(eights[i / 2u], 1.0)[i % 2u]) & vec4u(~SIGN_BIT);
            has_small |= any(sizes - 1u < vec4u(least_large - 1u));
        }
    }
    let scaling = scaling_of(largest, 60u);
    return Scaling(scaling.gain, scaling.factor, scaling.fits & !(has_small & has_unit(share)));
}

// The slab of a tile fits unless one of its rows is far smaller than another, and is not 0.
fn tile_scaling(share: Share, peaks: array<f32, SLOTS>) -> Scaling {
    var own = vec2f(peaks[0]);
    @unroll for (var slot = 1u; slot < SLOTS; slot++) {
        own = vec2f(min(own.x, peaks[slot]), max(own.y, peaks[slot]));
    }
    if subgroupAll((magnitude(own.x) >= (115u << 23u)) & (magnitude(own.y) < (141u << 23u))) {
        return Scaling(1.0, 1.0, true);
    }
    var largest = 0u;
    @unroll for (var slot = 0u; slot < SLOTS; slot++) {
        largest = max(largest, magnitude(peaks[slot]));
    }
    largest = subgroupMax(largest);
    var has_small_row = false;
    @unroll for (var slot = 0u; slot < SLOTS; slot++) {
        let peak = magnitude(peaks[slot]);
        has_small_row |= (row_ballot(share, peak >= far_below(largest, 24u)) == 0u) & (peak != 0u);
    }
    let scaling = scaling_of(largest, 30u);
    return Scaling(scaling.gain, scaling.factor, scaling.fits & !subgroupAny(has_small_row));
}

// Scales the vectors whose units are in `halves` into range. Leaves what undoes that in `factors`, and says whether
// they then fit.
fn scale_vectors(share: Share, halves: ptr<function, array<VectorUnit, VECTOR_SLOTS>>) -> bool {
    var do_all_fit = true;
    // This seldom runs, so it is a loop. Moving the slots down keeps them in registers.
    for (var slot = 0u; slot < hidden_bits(VECTOR_SLOTS); slot++) {
        let eights = fetch_vector(share, slot);
        let scaling = vector_scaling(share, eights);
        @unroll for (var i = 1u; i < VECTOR_SLOTS; i++) {
            (*halves)[i - 1u] = (*halves)[i];
        }
        (*halves)[VECTOR_SLOTS - 1u] = in_halves(eights, scaling.gain);
        do_all_fit &= scaling.fits;
        if share.lane % UNITS == 0u { factors[share.subgroup * FRAGMENT + row_of(share, slot)] = scaling.factor; }
    }
    return subgroupAll(do_all_fit);
}
