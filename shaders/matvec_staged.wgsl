// One vector times the rows of a matrix: store(0, v, row, dot(vectors[v], w[row])), in f32.
//
// A workgroup first makes the vector ready in workgroup memory, and asks at once for all that this takes. If the vector
// is the result of a norm, every workgroup works that out for itself, which saves a dispatch. Then each subgroup works
// through its share of whole rows, as `lines.wgsl` describes.
//
// A subgroup here is a cluster of `lanes.wgsl`. The host guarantees that a share is at most LANES or 32, and that a row
// is a whole number of chunks. Segments, pairs, masks and routing are as in `matvec.wgsl`. Siblings and
// partners are as in `siblings.wgsl`.

const SUBGROUPS = THREADS / LANES;
const CHUNKS = RUNS * w::RUN;

struct Share {
    sibling: Sibling,
    subgroup: u32,
    first_row: u32,
    // Where the rows of its matrix start.
    base: u32,
    // How many of its rows it has to compute. They come first.
    count: u32,
}

@if(MASKED) {
    // The rows that each subgroup found to be kept, and the workgroup's rows with those first.
    var<workgroup> kept_counts: array<u32, SUBGROUPS>;
    var<workgroup> order: array<u32, SUBGROUPS * MOST_SHARE>;

    fn row_at(share: Share, place: u32) -> u32 { return order[place * SUBGROUPS + share.subgroup]; }

    // Deals the kept rows out evenly, since a workgroup takes as long as its busiest subgroup. Gives this one's count.
    fn deal_rows(vector: u32, rows: u32, first_row: u32, subgroup: u32, lane: u32) -> u32 {
        let is_kept = siblings::keeps(vector, min(first_row + min(lane, size::share - 1u), rows - 1u));
        let kept_bits = lanes::ballot(is_kept).x & (0xffffffffu >> (32u - size::share));
        if lane == 0u { kept_counts[subgroup] = countOneBits(kept_bits); }
        workgroupBarrier();
        var all_kept = 0u;
        var kept_before = countOneBits(kept_bits & ((1u << lane) - 1u));
        @unroll for (var other = 0u; other < SUBGROUPS; other++) {
            all_kept += kept_counts[other];
            kept_before += select(0u, kept_counts[other], other < subgroup);
        }
        let skipped_before = subgroup * size::share + lane - kept_before;
        if lane < size::share { order[select(all_kept + skipped_before, kept_before, is_kept)] = first_row + lane; }
        workgroupBarrier();
        return (all_kept + SUBGROUPS - 1u - subgroup) / SUBGROUPS;
    }
} @else {
    fn row_at(share: Share, place: u32) -> u32 { return beside_partner(share.first_row + place); }

    fn deal_rows(vector: u32, rows: u32, first_row: u32, subgroup: u32, lane: u32) -> u32 { return size::share; }
}

fn weight_row(share: Share, place: u32) -> u32 {
    return share.base + min(row_at(share, place), share.sibling.rows - 1u);
}

fn run_at(share: Share, r: u32) -> u32 { return min(r, RUNS - 1u); }

// A thread stages ROUNDS pieces of the vector, and each piece is EIGHTS eights of values.
const PIECES = CHUNKS * staging::PIECES;
const ROUNDS = (PIECES + THREADS - 1u) / THREADS;
const EIGHTS = staging::PIECE / 8u;
// What it has loaded to make each of those eights.
alias Loaded = array<array<f32, LOADED>, ROUNDS * EIGHTS>;

fn eight_at(thread: u32, i: u32) -> u32 {
    return min(i / EIGHTS * THREADS + thread, PIECES - 1u) * EIGHTS + i % EIGHTS;
}

// 0, as soon as all that was `loaded` has arrived.
fn zero_after(loaded: Loaded) -> u32 {
    var bits = 0u;
    @unroll for (var i = 0u; i < ROUNDS * EIGHTS; i++) {
        @unroll for (var last = 7u; last < LOADED; last += 8u) { bits |= bitcast<u32>(loaded[i][last]); }
    }
    return bits & hidden_zero();
}

// Works out each sum of the norm that makes the vector.
fn find_norm(thread: u32, loaded: Loaded) {
    @unroll for (var s = 0u; s < NORM_SUMS; s++) {
        var own = 0.0;
        @unroll for (var i = 0u; i < ROUNDS * EIGHTS; i++) {
            let exists = ((i / EIGHTS + 1u) * THREADS <= PIECES) | (i / EIGHTS * THREADS + thread < PIECES);
            own += select(0.0, norm_sums[s]::terms(0u, eight_at(thread, i), loaded[i]), exists);
        }
        norm_sums[s]::finish(thread, own);
    }
}

fn stage_vector(source: u32, thread: u32, loaded: Loaded) {
    var pieces: array<staging::Piece, ROUNDS>;
    @unroll for (var i = 0u; i < ROUNDS * EIGHTS; i++) {
        let values = vectors::decode(vectors::from_loaded(source, eight_at(thread, i), loaded[i]), 1.0);
        pieces[i / EIGHTS][i % EIGHTS * 2u] = values[0];
        pieces[i / EIGHTS][i % EIGHTS * 2u + 1u] = values[1];
    }
    workgroupBarrier();
    @unroll for (var i = 0u; i < ROUNDS; i++) {
        staging::stage(i * THREADS + thread, pieces[i]);
    }
    workgroupBarrier();
}

// The lanes of a subgroup never part here. Each keeps the results of the row whose place is its number.
fn multiply(share: Share, lane: u32, first_chunks: InFlight) -> Results {
    var results: Results;
    var sums: array<f32, LINES>;
    var next = first_chunks;
    var next_place = 0u;
    var next_r = lane;
    var goes_on = share.count > 0u;
    for (var trip = 1u; goes_on; trip++) {
        let chunks = next;
        let place = next_place;
        var r = next_r;
        let ends_rows = trip % TRIPS == 0u;
        next_r += UNROLL * LANES;
        if ends_rows {
            next_place += ROWS;
            next_r = lane;
            // If NVIDIA's compiler can count the trips, long rows take 6% longer.
            goes_on = !IS_ONE_PASS && next_place < hidden_bits(share.count);
        }
        if goes_on {
            next = fetch_rows(share, next_place, next_r);
            // Otherwise NVIDIA's compiler moves the arithmetic up, ahead of these loads.
            r = hidden_bits(r);
        }

        @unroll for (var i = 0u; i < LANE_CHUNKS; i++) {
            let x = staging::load(chunk_in_line(r, i));
            @unroll for (var line = 0u; line < LINES; line++) {
                let added = dots[line % MATRICES]::add(sums[line], chunks[line][i], x);
                sums[line] = select(sums[line], added, is_inside(r, i));
            }
        }
        if ends_rows {
            @unroll for (var line = 0u; line < LINES; line++) {
                const M = line % MATRICES;
                results[M] = select(results[M], lanes::sum(sums[line]), lane == place + line / MATRICES);
                sums[line] = 0.0;
            }
        }
    }
    return results;
}

@if(staging::SUMS_APART)
fn multiply_in_floats(share: Share, lane: u32, source: u32) -> Results {
    const STEPS = (CHUNKS + LANES - 1u) / LANES;
    var results: Results;
    // The count is hidden so that the driver does not unroll this loop, which seldom runs.
    for (var trip = 0u; trip < hidden_bits(share.count * STEPS); trip++) {
        let place = trip / STEPS;
        let c = trip % STEPS * LANES + lane;
        @unroll for (var m = 0u; m < MATRICES; m++) {
            let chunk = fetch_chunk(share.sibling, m, weight_row(share, place), min(c, CHUNKS - 1u));
            let term = dots[m]::in_floats(chunk, min(c, CHUNKS - 1u), source);
            results[m] += select(0.0, lanes::sum(select(0.0, term, c < CHUNKS)), lane == place);
        }
    }
    return results;
}

fn run(unit: u32, subgroup: u32, lane: u32) {
    let thread = subgroup * LANES + lane;
    let sibling = sibling_at(unit);
    let vector = select(0u, sibling.unit / size::tiles, ROUTED);
    let first_row = ((sibling.unit - vector * size::tiles) * SUBGROUPS + subgroup) * size::share;
    let source = siblings::source(vector);
    var loaded: Loaded;
    if keeps_loads_here(unit) {
        @unroll for (var i = 0u; i < ROUNDS * EIGHTS; i++) {
            loaded[i] = vectors::load(source, eight_at(thread, i));
        }
    }
    let count = deal_rows(vector, sibling.rows, first_row, subgroup, lane);
    let share = Share(sibling, subgroup, first_row, siblings::first_weight_row(vector), count);

    // Weights that are asked for first hold up the vector, and with it all later passes. So they wait for it, unless
    // there is only one.
    var first_chunks: InFlight;
    @if(IS_ONE_PASS) {
        if share.count > 0u { first_chunks = fetch_rows(share, 0u, lane); }
    } @else {
        let zero = zero_after(loaded);
        if share.count > 0u && keeps_loads_here(unit + 1u + zero) { first_chunks = fetch_rows(share, 0u, lane + zero); }
    }
    find_norm(thread, loaded);
    stage_vector(source, thread, loaded);

    // The test comes first, while the weights are still on their way.
    @if(staging::SUMS_APART) let has_outliers = staging::has_outliers(staging::watch_units(staging::Units(), 0u, lane));
    var results = multiply(share, lane, first_chunks);
    @if(staging::SUMS_APART) if has_outliers { results = multiply_in_floats(share, lane, source); }

    @if(PARTNER_GAP > 0u) results[MATRICES] = subgroupShuffleXor(results[0], 1u);
    if lane >= size::share { return; }
    let row = row_at(share, lane);
    if row < sibling.rows { store_results(sibling, 0u, vector, row, results); }
}
