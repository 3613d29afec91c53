// A few vectors times the rows of a quantized matrix, in integers: store(part, v, row, dot(vectors[v], w[row])).
//
// A workgroup first stages one part of the terms of VECTORS vectors, as `staging.wgsl` describes. Its subgroups then
// take turns at its share of the rows, as `lines.wgsl` describes. So a weight is loaded and unpacked once for all the
// vectors, and the main loop has no barrier.
//
// Another kernel adds up the parts if there are several. Vectors and rows past the end repeat the last one, and are not
// stored. A subgroup here is a cluster of `lanes.wgsl`. Segments and pairs are as in `matvec.wgsl`, and siblings and
// partners as in `siblings.wgsl`. The host guarantees that a share is a multiple of ROWS, and that there is a
// subgroup for each vector.

const SUBGROUPS = THREADS / LANES;
const CHUNKS = ALL_RUNS * w::RUN;
const PART_CHUNKS = RUNS * w::RUN;

struct Share { sibling: Sibling, part: u32, first_row: u32, first_vector: u32, lane: u32 }

fn row_at(share: Share, place: u32) -> u32 { return beside_partner(share.first_row + place); }
fn weight_row(share: Share, place: u32) -> u32 { return min(row_at(share, place), share.sibling.rows - 1u); }
fn source_of(share: Share, v: u32) -> u32 { return min(share.first_vector + v, size::vectors - 1u); }

// Chunk `c` of the workgroup's part among all those of a row, and whether there is one.
fn chunk_at(share: Share, c: u32) -> u32 { return min(share.part * PART_CHUNKS + c, CHUNKS - 1u); }
fn has_chunk(share: Share, c: u32) -> bool { return (c < PART_CHUNKS) & (share.part * PART_CHUNKS + c < CHUNKS); }

fn run_at(share: Share, r: u32) -> u32 { return min(share.part * RUNS + r, ALL_RUNS - 1u); }

// The vectors are staged one after another. In each of ROUNDS a thread stages a chunk, which is EIGHTS eights.
const ROUNDS = (VECTORS * PART_CHUNKS + THREADS - 1u) / THREADS;
const EIGHTS = w::CHUNK / 8u;
alias Loaded = array<vectors::Chunk, ROUNDS * EIGHTS>;

fn load_vectors(share: Share, thread: u32) -> Loaded {
    var loaded: Loaded;
    @unroll for (var i = 0u; i < ROUNDS * EIGHTS; i++) {
        let c = i / EIGHTS * THREADS + thread;
        let first = chunk_at(share, c % PART_CHUNKS) * EIGHTS;
        loaded[i] = vectors::fetch(source_of(share, c / PART_CHUNKS), first + i % EIGHTS);
    }
    return loaded;
}

// This is a loop to keep the code short. Moving the chunks down keeps them in registers.
fn stage_vectors(share: Share, thread: u32, loaded: Loaded) {
    var left = loaded;
    for (var c = thread; c - share.lane < hidden_bits(VECTORS * PART_CHUNKS); c += THREADS) {
        let exists = PARTS * PART_CHUNKS == CHUNKS || has_chunk(share, c % PART_CHUNKS);
        var values: staging::Piece;
        @unroll for (var i = 0u; i < 2u * EIGHTS; i++) {
            values[i] = select(vec4f(), vectors::decode(left[i / 2u], 1.0)[i % 2u], exists);
        }
        staging::stage(c, values);
        @unroll for (var i = EIGHTS; i < ROUNDS * EIGHTS; i++) { left[i - EIGHTS] = left[i]; }
    }
    workgroupBarrier();
}

var<workgroup> vectors_with_outliers: array<u32, VECTORS>;

// A bit for each vector that has to be multiplied in floats.
fn find_outliers(subgroup: u32, lane: u32) -> u32 {
    if subgroup < VECTORS {
        let has_outliers = staging::has_outliers(staging::watch_units(staging::Units(), subgroup * PART_CHUNKS, lane));
        if lane == 0u { vectors_with_outliers[subgroup] = u32(has_outliers) << subgroup; }
    }
    workgroupBarrier();
    var with_outliers = 0u;
    @unroll for (var v = 0u; v < VECTORS; v++) { with_outliers |= vectors_with_outliers[v]; }
    return with_outliers;
}

// Stores the total with this `number` among the sums of the rows from `place` on, if its vector is one of the `chosen`.
// The other matrix of a pair, or a row's partner, is in the neighbouring lane.
fn store_total(share: Share, place: u32, number: u32, total: f32, chosen: u32) {
    var results: Results;
    results[0] = total;
    @if(RESULTS > 1u) results[1] = subgroupShuffleXor(total, 1u);
    let vector = share.first_vector + number / LINES;
    let row = row_at(share, place + number % LINES / MATRICES);
    let is_wanted = (number < VECTORS * LINES) & ((chosen >> (number / LINES)) % 2u == 1u) & (number % MATRICES == 0u);
    if is_wanted & (vector < size::vectors) & (row < share.sibling.rows) {
        store_results(share.sibling, share.part, vector, row, results);
    }
}

// The lanes of a subgroup never part here.
fn multiply(share: Share, first_place: u32, first_chunks: InFlight, chosen: u32) {
    // There is one for each vector and line, in that order.
    var sums: array<f32, SUMS>;
    var next = first_chunks;
    var next_place = first_place;
    var next_r = share.lane;
    loop {
        let chunks = next;
        let place = next_place;
        var r = next_r;
        next_r += UNROLL * LANES;
        let ends_rows = r - share.lane >= hidden_bits((TRIPS - 1u) * UNROLL * LANES);
        if ends_rows {
            next_place += SUBGROUPS * ROWS;
            next_r = share.lane;
        }
        let goes_on = next_place < hidden_bits(size::share);
        if goes_on {
            next = fetch_rows(share, next_place, next_r);
            // Otherwise NVIDIA's compiler moves the arithmetic up, ahead of these loads.
            r = hidden_bits(r);
        }

        @unroll for (var i = 0u; i < LANE_CHUNKS * VECTORS; i++) {
            const C = i / VECTORS;
            const V = i % VECTORS;
            var x = staging::load(V * PART_CHUNKS + chunk_in_line(r, C));
            x.unit_and_sum = select(vec2f(), x.unit_and_sum, is_inside(r, C));
            @unroll for (var line = 0u; line < LINES; line++) {
                sums[V * LINES + line] = dots[line % MATRICES]::add(sums[V * LINES + line], chunks[line][C], x);
            }
        }
        if ends_rows {
            let own = totals::add_up(sums, share.lane);
            @unroll for (var i = 0u; i < totals::OWN; i++) {
                store_total(share, place, i * LANES + share.lane, own[i], chosen);
            }
            sums = array<f32, SUMS>();
        }
        continuing { break if !goes_on; }
    }
}

// The sum over this part of one line and one vector, from decoded weights.
fn sum_in_floats(share: Share, place: u32, line: u32, v: u32) -> f32 {
    var sum = 0.0;
    for (var c = share.lane; c - share.lane < hidden_bits(PART_CHUNKS); c += LANES) {
        let at = chunk_at(share, c);
        let chunk = fetch_chunk(share.sibling, line % MATRICES, weight_row(share, place + line / MATRICES), at);
        @unroll for (var m = 0u; m < MATRICES; m++) {
            let is_wanted = m == line % MATRICES && has_chunk(share, c);
            if is_wanted { sum += dots[m]::in_floats(chunk, at, source_of(share, v)); }
        }
    }
    return lanes::sum(sum);
}

// The counts are hidden so that the driver does not unroll these loops, which seldom run.
fn multiply_in_floats(share: Share, first_place: u32, v: u32) {
    for (var place = first_place; place < hidden_bits(size::share); place += SUBGROUPS * ROWS) {
        var own = 0.0;
        for (var line = 0u; line < hidden_bits(LINES); line++) {
            own = select(own, sum_in_floats(share, place, line, v), share.lane == line);
        }
        store_total(share, place, v * LINES + share.lane, own, 1u << v);
    }
}

fn run(number: u32, subgroup: u32, lane: u32) {
    let sibling = sibling_at(number);
    let unit = sibling.unit;
    let first_row = unit / (BANDS * PARTS) * size::share;
    let share = Share(sibling, unit / BANDS % PARTS, first_row, unit % BANDS * VECTORS, lane);
    let thread = subgroup * LANES + lane;
    var loaded: Loaded;
    if keeps_loads_here(number) { loaded = load_vectors(share, thread); }

    // Weights that are asked for first would hold up the vectors.
    let zero = loaded[ROUNDS * EIGHTS - 1u][0] & hidden_zero();
    let has_rows = subgroup * ROWS + zero < size::share;
    var first_chunks: InFlight;
    if has_rows { first_chunks = fetch_rows(share, subgroup * ROWS, lane + zero); }
    stage_vectors(share, thread, loaded);
    var with_outliers = find_outliers(subgroup, lane);
    if !has_rows { return; }

    multiply(share, subgroup * ROWS, first_chunks, ~with_outliers);
    for (; with_outliers != 0u; with_outliers &= with_outliers - 1u) {
        multiply_in_floats(share, subgroup * ROWS, firstTrailingBit(with_outliers));
    }
}
