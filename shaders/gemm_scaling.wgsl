// How `gemm.wgsl` brings operands of a wider range into f16, for its matrix units.
//
// The first pass takes the values as they are, and watches each row. If one is too large or too small, the tile is done
// again with every row scaled by a power of two that brings its ceiling, a bound on its values, to 2^14.
//
// A left row may span more than f16 can, if it has outliers. A scaled pass therefore takes only the band of its values
// that lies within 2^28 of the ceiling, and further passes take the bands below, until one has more than 8 large
// values. Those cannot all be outliers, so what is left is negligible. Values that are not finite are a band of their
// own.
//
// A cotangent is usually too small for f16. So that it needs no second pass, the first one lifts each of its rows by a
// power of two, guessed from the row's first step. The exponent of that lift stands in the place of its ceiling.
//
// Rows are numbered with the left ones first. Magnitudes are held as their bits.

var<workgroup> ceilings: array<u32, ROWS + COLUMNS>;
// The largest value that a pass did not deal with.
var<workgroup> peaks: array<atomic<u32>, ROWS + COLUMNS>;
// For each left row, how many of its chunks were large, in units of LARGE, and whether any was small but not zero.
var<workgroup> chunk_counts: array<atomic<u32>, ROWS>;
const LARGE = 0x10000u;

// What one thread has seen of a left row, in the same forms.
struct Seen { peak: u32, counts: u32 }

fn start_pass(thread: u32) {
    for (var row = thread; row < ROWS + COLUMNS; row += THREADS) {
        atomicStore(&peaks[row], 0u);
        if row < ROWS { atomicStore(&chunk_counts[row], 0u); }
    }
}

// The exponent of what a row is multiplied by.
fn gain_exponent(row: u32) -> i32 {
    let exponent = i32(ceilings[row] >> 23u);
    return select(min(141i - exponent, 126i), 0i, (ceilings[row] == 0u) | (exponent == 255i));
}

fn gain_of(row: u32) -> f32 { return power_of_two(gain_exponent(row)); }

// The gain that brings the peak of a left row so far up to 2^-3, which leaves room for far larger values after it. One
// thread of the row `notes` it.
fn lift_row(row: u32, notes: bool) -> f32 {
    let exponent = atomicLoad(&peaks[row]) >> 23u;
    let lift = select(124u - min(exponent, 124u), 0u, exponent == 0u);
    if notes { ceilings[row] = lift; }
    return power_of_two(i32(lift));
}

// A sum of a lifted row's products, as it would have been.
fn lowered(sum: f32, row: u32) -> f32 { return sum * power_of_two(-i32(ceilings[row])); }

// A sum of two scaled rows' products, as it would have been. Two equal steps overflow only if the result does.
fn unscaled(sum: f32, left_row: u32, right_row: u32) -> f32 {
    let exponent = -gain_exponent(left_row) - gain_exponent(right_row);
    return opaque(opaque(sum * power_of_two(exponent / 2i)) * power_of_two(exponent - exponent / 2i));
}

// Notes a chunk of a left row in a pass that is not scaled. One that is not `inside` the row repeats the last.
fn watch(seen: Seen, values: array<vec4f, 2>, inside: bool) -> Seen {
    let bound = select(0u, magnitude(sum_of_magnitudes(values)), inside);
    return Seen(max(seen.peak, bound), seen.counts + select(min(bound, 1u), LARGE, bound >= (119u << 23u)));
}

// The scaled values of a chunk of a left row that are in this pass's band, and zeros for the others.
fn take_band(values: array<vec4f, 2>, row: u32) -> array<vec4f, 2> {
    let ceiling = vec4u(ceilings[row]);
    let finite_floor = max(ceiling, vec4u(28u << 23u)) - (28u << 23u);
    let floor = select(finite_floor, vec4u(INFINITY_BITS - 1u), ceiling >= vec4u(INFINITY_BITS));
    var taken = values;
    var rest = vec4u();
    @unroll for (var q = 0u; q < 2u; q++) {
        let sizes = bitcast<vec4u>(values[q]) & vec4u(hidden_bits(~SIGN_BIT));
        taken[q] = select(vec4f(), values[q] * gain_of(row), (sizes > floor) & (sizes <= ceiling));
        rest = max(rest, select(vec4u(), sizes, sizes <= floor));
    }
    let is_large = magnitude(sum_of_magnitudes(taken)) >= (129u << 23u);
    let peak = max(max(rest.x, rest.y), max(rest.z, rest.w));
    report_left(row, Seen(peak, select(0u, LARGE, is_large && !has_enough_large(row))));
    return taken;
}

fn report_left(row: u32, seen: Seen) {
    atomicMax(&peaks[row], seen.peak);
    atomicAdd(&chunk_counts[row], min(seen.counts / LARGE, 9u) * LARGE + min(seen.counts % LARGE, 1u));
}

fn has_enough_large(row: u32) -> bool { return atomicLoad(&chunk_counts[row]) >= 9u * LARGE; }

// A row's ceiling in the next pass, which is 0 for a left row that has nothing more to add.
fn next_ceiling(row: u32, is_scaled: bool) -> u32 {
    let peak = atomicLoad(&peaks[row]);
    if !is_scaled { return peak; }
    if row >= ROWS { return ceilings[row]; }
    return select(peak, 0u, has_enough_large(row));
}

// Whether one of the rows that this thread looks after needs a scaled pass after the one that has just ended.
fn needs_another_pass(thread: u32, is_scaled: bool) -> bool {
    var needs = false;
    for (var row = thread; row < ROWS + select(COLUMNS, 0u, is_scaled); row += THREADS) {
        let ceiling = next_ceiling(row, is_scaled);
        let exponent = ceiling >> 23u;
        // Nothing can be done for a right row that is not finite.
        var fits = (exponent >= 119u && exponent <= 141u) || (exponent == 255u && row >= ROWS);
        if row < ROWS { fits &= has_enough_large(row) || atomicLoad(&chunk_counts[row]) % LARGE == 0u; }
        needs |= ceiling != 0u && (is_scaled || !fits);
    }
    return needs;
}

fn choose_ceilings(thread: u32, is_scaled: bool, may_lift: bool) {
    workgroupBarrier();
    for (var row = thread; row < ROWS + COLUMNS; row += THREADS) {
        let ceiling = next_ceiling(row, is_scaled);
        // A row that was lifted has a peak of at least 2^-3, so its exponent stays positive.
        let was_lifted = may_lift && !is_scaled && row < ROWS && ceiling < INFINITY_BITS;
        ceilings[row] = ceiling - select(0u, ceilings[row] << 23u, was_lifted);
    }
    workgroupBarrier();
}
