// store(row, column, dot(vectors[row], w[column])) in integers, for experts that each have a few rows and quantized
// weights, or a pair of them.
//
// Matrix units would need every weight unpacked into workgroup memory, which takes longer than these few products.
// A workgroup takes a band of 8 rows, of which the last may be NONE, and a strip of columns. A table lists each band's
// rows and its expert. The workgroup makes its rows ready in workgroup memory, a slab at a time.
// A set of MEMBERS threads, which are SPACING apart, has COLUMNS columns of each matrix. At each step a thread unpacks
// one chunk of each column, and uses it for all the rows.
//
// A subgroup here is a cluster of `lanes.wgsl`. The host guarantees that LANES is at least 8, and that a row is a whole
// number of chunks.

const NONE = 0xffffffffu;
const SETS = THREADS / MEMBERS;
// A line is one column of one matrix.
const LINES = COLUMNS * MATRICES;
alias Sums = array<array<f32, 8>, LINES>;

const SLAB_CHUNKS = MEMBERS * SLAB_STEPS;
const SLAB_PIECES = SLAB_CHUNKS * staging::PIECES;
const ROUNDS = (8u * SLAB_PIECES + THREADS - 1u) / THREADS;

// A bit for each slot whose row has outliers.
var<workgroup> slots_with_outliers: atomic<u32>;

// The rows of a band are in 8 slots. Each lane knows the slot that has its number, modulo 8.
struct Band { count: u32, base: u32, row: u32, source: u32 }

fn band_at(band: u32, slot: u32) -> Band {
    // The first bands of all tiles come first. The others are short or empty, and so fill the gaps at the end.
    let base = fused::table(band % size::tiles, 0u) * size::columns;
    let listed = fused::table(band % size::tiles, 1u + band / size::tiles * 8u + slot);
    let count = countOneBits(lanes::ballot(listed != NONE).x & 0xffu);
    if count == 0u { return Band(); }
    // The rows after the first go into blocks of 1, 2 and 4 slots, each full or unused, so that few branches part them.
    let block = 1u << firstLeadingBit(slot | 1u);
    let taken = lanes::shuffle(listed, ((count - 1u) & (block - 1u)) + slot + 1u - block);
    let row = select(NONE, taken, (slot == 0u) | (((count - 1u) & block) != 0u));
    return Band(count, base, row, fused::source(select(row, lanes::shuffle(listed, 0u), row == NONE)));
}

// What one thread takes of the weights.
struct Share { base: u32, first_column: u32, member: u32 }

fn weight_row(share: Share, line: u32) -> u32 {
    return share.base + min(share.first_column + line / MATRICES * SETS, size::columns - 1u);
}

fn fetch_step(share: Share, step: u32) -> array<w::Chunk, LINES> {
    var chunks: array<w::Chunk, LINES>;
    let c = min(step * MEMBERS + share.member, size::chunks - 1u);
    @unroll for (var line = 0u; line < LINES; line++) {
        chunks[line] = w[line % MATRICES]::fetch(weight_row(share, line), c);
    }
    return chunks;
}

// Unused slots are made ready too. A branch would make each load wait for the one before.
fn stage_slab(sources: array<u32, ROUNDS>, first_step: u32, thread: u32) {
    const EIGHTS = staging::PIECE / 8u;
    var firsts: array<u32, ROUNDS>;
    var loaded: array<array<vectors::Chunk, EIGHTS>, ROUNDS>;
    @unroll for (var i = 0u; i < ROUNDS; i++) {
        firsts[i] = (first_step * MEMBERS * staging::PIECES + (i * THREADS + thread) % SLAB_PIECES) * EIGHTS;
        @unroll for (var j = 0u; j < EIGHTS; j++) {
            loaded[i][j] = vectors::fetch(sources[i], min(firsts[i] + j, size::eights - 1u));
        }
    }
    workgroupBarrier();
    @unroll for (var i = 0u; i < ROUNDS; i++) {
        let is_inside = !HAS_SHORT_STEP | (firsts[i] < size::eights);
        var piece: staging::Piece;
        @unroll for (var j = 0u; j < EIGHTS; j++) {
            let values = vectors::decode(loaded[i][j], 1.0);
            piece[2u * j] = select(vec4f(), values[0], is_inside);
            piece[2u * j + 1u] = select(vec4f(), values[1], is_inside);
        }
        staging::stage(i * THREADS + thread, piece);
    }
    workgroupBarrier();
}

// Adds the products of the `chunks` with chunk `c` of the slab, for the first `count` rows.
fn add_step(sums: ptr<function, Sums>, chunks: array<w::Chunk, LINES>, c: u32, count: u32) {
    @unroll for (var end = 1u; end <= 8u; end *= 2u) {
        if end == 1u || ((count - 1u) & (end / 2u)) != 0u {
            @unroll for (var slot = end / 2u; slot < end; slot++) {
                let x = staging::load(slot * SLAB_CHUNKS + c);
                @unroll for (var line = 0u; line < LINES; line++) {
                    (*sums)[line][slot] = dots[line % MATRICES]::add((*sums)[line][slot], chunks[line], x);
                }
            }
        }
    }
}

fn redo_in_floats(sums: ptr<function, Sums>, share: Share, slot: u32, source: u32) {
    @unroll for (var line = 0u; line < LINES; line++) {
        var sum = 0.0;
        for (var step = 0u; step < size::steps; step++) {
            let c = step * MEMBERS + share.member;
            let chunk = w[line % MATRICES]::fetch(weight_row(share, line), min(c, size::chunks - 1u));
            let term = dots[line % MATRICES]::in_floats(chunk, min(c, size::chunks - 1u), source);
            sum += select(0.0, term, c < size::chunks);
        }
        @unroll for (var i = 0u; i < 8u; i++) {
            (*sums)[line][i] = select((*sums)[line][i], sum, slot == i);
        }
    }
}

fn store_totals(sums: Sums, share: Share, slot_row: u32) {
    const OWN_ROWS = totals::OWN;
    var own: array<array<f32, OWN_ROWS>, LINES>;
    @unroll for (var line = 0u; line < LINES; line++) {
        own[line] = totals::add_up(sums[line], share.member);
    }
    var rows: array<u32, OWN_ROWS>;
    @unroll for (var i = 0u; i < OWN_ROWS; i++) {
        rows[i] = lanes::shuffle(slot_row, i * MEMBERS + share.member);
    }
    @unroll for (var i = 0u; i < COLUMNS * OWN_ROWS; i++) {
        const ROW = i % OWN_ROWS;
        let column = share.first_column + i / OWN_ROWS * SETS;
        var results: array<f32, MATRICES>;
        @unroll for (var m = 0u; m < MATRICES; m++) {
            results[m] = own[i / OWN_ROWS * MATRICES + m][ROW];
        }
        if rows[ROW] != NONE && column < size::columns { fused::store(rows[ROW], column, results); }
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) real_subgroup: u32,
    @builtin(subgroup_invocation_id) real_lane: u32,
    @builtin(subgroup_size) real_size: u32,
) {
    let place = lanes::enter(real_subgroup, real_lane, real_size);
    let subgroup = place.x;
    let lane = place.y;
    let thread = subgroup * LANES + lane;
    let unit = size::first + group.x;
    let band = band_at(unit / size::strips, lane % 8u);
    if band.count == 0u { return; }

    let own_set = thread / (SPACING * MEMBERS) * SPACING + thread % SPACING;
    let share = Share(band.base, unit % size::strips * COLUMNS * SETS + own_set, thread / SPACING % MEMBERS);
    var sources: array<u32, ROUNDS>;
    @unroll for (var i = 0u; i < ROUNDS; i++) {
        sources[i] = lanes::shuffle(band.source, min((i * THREADS + thread) / SLAB_PIECES, 7u));
    }
    var next = fetch_step(share, 0u);
    if thread == 0u { atomicStore(&slots_with_outliers, 0u); }

    // Each subgroup watches the units of some slots.
    const SUBGROUPS = THREADS / LANES;
    const WATCHED = (8u + SUBGROUPS - 1u) / SUBGROUPS;
    var units: array<staging::Units, WATCHED>;
    var sums: Sums;
    for (var start = 0u; start < size::steps; start += SLAB_STEPS) {
        stage_slab(sources, start, thread);
        @unroll for (var i = 0u; i < WATCHED; i++) {
            units[i] = staging::watch_units(units[i], min(i * SUBGROUPS + subgroup, 7u) * SLAB_CHUNKS, lane);
        }
        // In a `for` loop, NVIDIA's compiler puts the loads off to the end of each step.
        let end = min(start + SLAB_STEPS, size::steps);
        var step = start;
        loop {
            let chunks = next;
            next = fetch_step(share, step + 1u);
            add_step(&sums, chunks, (step - start) * MEMBERS + share.member, band.count);
            continuing {
                step++;
                break if step == end;
            }
        }
    }
    @unroll for (var i = 0u; i < WATCHED; i++) {
        if staging::has_outliers(units[i]) { atomicOr(&slots_with_outliers, 1u << min(i * SUBGROUPS + subgroup, 7u)); }
    }
    workgroupBarrier();

    for (var slots = atomicLoad(&slots_with_outliers); slots != 0u; slots &= slots - 1u) {
        let slot = firstTrailingBit(slots);
        let source = lanes::shuffle(band.source, slot);
        if lanes::shuffle(band.row, slot) != NONE { redo_in_floats(&sums, share, slot, source); }
    }
    store_totals(sums, share, band.row);
}
