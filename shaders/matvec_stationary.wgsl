// A few vectors times the rows of a quantized matrix, in integers: store(part, v, row, dot(vectors[v], w[row])).
//
// The vectors are stationary. Each thread turns OWN chunks of each of VECTORS vectors into integers, as `staging.wgsl`
// describes, and keeps them in registers. The workgroup's share of the rows then streams past, ROWS at a time. So the
// main loop has no barrier, and reads nothing but weights.
//
// A workgroup's threads cover one part of the terms, and another kernel adds up the parts if there are several. Vectors
// and rows past the end repeat the last one, and are not stored. A subgroup here is a cluster of `lanes.wgsl`. Segments
// and pairs are as in `matvec.wgsl`, and siblings as in `siblings.wgsl`.
// The host guarantees that SUMS is at most LANES.

const SUBGROUPS = THREADS / LANES;
// A line is one row of one matrix.
const LINES = ROWS * MATRICES;
const SUMS = LINES * VECTORS;
alias Held = array<array<staging::Staged, OWN>, VECTORS>;
alias InFlight = array<array<w::Chunk, OWN>, LINES>;

// Each subgroup's sums, by line and then by vector.
var<workgroup> partial: array<f32, SUBGROUPS * MOST_SUMS>;

struct Share {
    sibling: Sibling,
    first_row: u32,
    first_vector: u32,
    first_chunk: u32,
    thread: u32,
    subgroup: u32,
    lane: u32,
}

fn weight_row(share: Share, place: u32) -> u32 { return min(share.first_row + place, share.sibling.rows - 1u); }
fn source_of(share: Share, v: u32) -> u32 { return min(share.first_vector + v, size::vectors - 1u); }

// A thread's chunk `i`, and whether there is one.
fn chunk_at(share: Share, i: u32) -> u32 { return min(share.first_chunk + i * THREADS + share.thread, CHUNKS - 1u); }

fn has_chunk(share: Share, i: u32) -> bool {
    let c = i * THREADS + share.thread;
    return IS_WHOLE | ((c < PART_CHUNKS) & (share.first_chunk + c < CHUNKS));
}

fn fetch_rows(share: Share, place: u32) -> InFlight {
    var chunks: InFlight;
    @unroll for (var s = 0u; s < SIBLINGS; s++) {
        if share.sibling.number == s {
            @unroll for (var i = 0u; i < LINES * OWN; i++) {
                const LINE = i / OWN;
                let row = weight_row(share, place + LINE / MATRICES);
                chunks[LINE][i % OWN] = w[s * MATRICES + LINE % MATRICES]::fetch(row, chunk_at(share, i % OWN));
            }
        }
    }
    return chunks;
}

// Also leaves the unit of each chunk in workgroup memory, for the test of outliers.
fn hold_vectors(share: Share) -> Held {
    const EIGHTS = w::CHUNK / 8u;
    var loaded: array<array<vectors::Chunk, EIGHTS>, VECTORS * OWN>;
    @unroll for (var i = 0u; i < VECTORS * OWN * EIGHTS; i++) {
        let first = chunk_at(share, i / EIGHTS % OWN) * EIGHTS;
        loaded[i / EIGHTS][i % EIGHTS] = vectors::fetch(source_of(share, i / EIGHTS / OWN), first + i % EIGHTS);
    }
    var held: Held;
    @unroll for (var i = 0u; i < VECTORS * OWN; i++) {
        var values: staging::Piece;
        @unroll for (var j = 0u; j < EIGHTS; j++) {
            let eight = vectors::decode(loaded[i][j], 1.0);
            values[2u * j] = eight[0];
            values[2u * j + 1u] = eight[1];
        }
        var chunk = staging::made_ready(values);
        chunk.unit_and_sum = select(vec2f(), chunk.unit_and_sum, has_chunk(share, i % OWN));
        staged_terms[i * THREADS + share.thread] = chunk.unit_and_sum;
        held[i / OWN][i % OWN] = staging::Staged(chunk.words, chunk.unit_and_sum);
    }
    return held;
}

fn multiply(share: Share) {
    var next = fetch_rows(share, 0u);
    let held = hold_vectors(share);
    var place = 0u;
    loop {
        let chunks = next;
        let goes_on = place + ROWS < hidden_bits(size::share);
        if goes_on { next = fetch_rows(share, place + ROWS); }
        var sums: array<f32, SUMS>;
        @unroll for (var i = 0u; i < LINES * OWN * VECTORS; i++) {
            const LINE = i / VECTORS / OWN;
            const C = i / VECTORS % OWN;
            const AT = LINE * VECTORS + i % VECTORS;
            sums[AT] = dots[LINE % MATRICES]::add(sums[AT], chunks[LINE][C], held[i % VECTORS][C]);
        }
        let total = totals::add_up(sums, share.lane)[0];
        if share.lane < SUMS { partial[share.subgroup * MOST_SUMS + place * MATRICES * VECTORS + share.lane] = total; }
        continuing {
            place += ROWS;
            break if !goes_on;
        }
    }
}

fn redo_in_floats(share: Share, v: u32) {
    for (var place = 0u; place < hidden_bits(size::share); place++) {
        @unroll for (var m = 0u; m < MATRICES; m++) {
            var sum = 0.0;
            @unroll for (var i = 0u; i < OWN; i++) {
                let chunk = fetch_chunk(share.sibling, m, weight_row(share, place), chunk_at(share, i));
                let term = dots[m]::in_floats(chunk, chunk_at(share, i), source_of(share, v));
                sum += select(0.0, term, has_chunk(share, i));
            }
            let total = lanes::sum(sum);
            if share.lane == 0u { partial[share.subgroup * MOST_SUMS + (place * MATRICES + m) * VECTORS + v] = total; }
        }
    }
}

fn run(number: u32, subgroup: u32, lane: u32) {
    let sibling = sibling_at(number);
    let unit = sibling.unit;
    let thread = subgroup * LANES + lane;
    let part = unit / BANDS % PARTS;
    let first_row = unit / (BANDS * PARTS) * size::share;
    let share = Share(sibling, first_row, unit % BANDS * VECTORS, part * PART_CHUNKS, thread, subgroup, lane);
    multiply(share);
    workgroupBarrier();

    var with_outliers = 0u;
    @unroll for (var v = 0u; v < VECTORS; v++) {
        let units = staging::watch_units(staging::Units(), v * OWN * THREADS, lane);
        with_outliers |= u32(staging::has_outliers(units)) << v;
    }
    for (; with_outliers != 0u; with_outliers &= with_outliers - 1u) {
        redo_in_floats(share, firstTrailingBit(with_outliers));
    }
    workgroupBarrier();

    for (var output = thread; output < size::share * VECTORS; output += THREADS) {
        let place = output / VECTORS;
        let v = output % VECTORS;
        var results: Results;
        @unroll for (var i = 0u; i < SUBGROUPS * MATRICES; i++) {
            const M = i % MATRICES;
            results[M] += partial[i / MATRICES * MOST_SUMS + (place * MATRICES + M) * VECTORS + v];
        }
        if share.first_vector + v < size::vectors && first_row + place < sibling.rows {
            store_results(sibling, part, share.first_vector + v, first_row + place, results);
        }
    }
}
