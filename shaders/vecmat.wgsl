// Vectors times a matrix whose rows are the terms of the sum: out[v] is the sum over k of x[v, k] * w[k].
//
// A workgroup takes one vector, a band of columns and a slice of the rows. In each round, a thread tests a few rows, and
// those that are kept go into a list in a fixed order. So the sum is the same on every run, and the other rows are not
// read. A set of threads has one for each chunk of the band, and takes a share of the list. The sums of SLICES
// workgroups are then added up in a fixed tree, and stored as one part. Products of the same vectors share a dispatch,
// as segments with workgroups of their own.
//
// Quantized weights are first summed with their biases apart, which saves an instruction for each. If a thread finds
// that its sums are not finite, or far smaller than the terms that cancelled in them, the workgroup starts again and
// decodes each weight.
//
// The host guarantees that a band has no more columns than a workgroup has threads.

const ROUND = TESTS * THREADS;
const BAND_CHUNKS = COLUMNS / w::CHUNK;
const SETS = THREADS / BAND_CHUNKS;

// The number and the factor of each listed row. At the end, eight sums of each thread.
var<workgroup> room: array<u32, 2u * ROUND>;

fn float_at(at: u32) -> f32 { return from_bits(room[at]); }
fn factor_of(listed: u32) -> f32 { return float_at(2u * listed + 1u); }

// Lists the kept rows of the round from `start` on, and gives their count.
fn list_rows(vector: u32, start: u32, end: u32, thread: u32) -> u32 {
    let first = start + TESTS * thread;
    // For each row of a run, the bits of its factor and whether it is kept.
    var runs: array<array<vec2u, RUN>, TESTS / RUN>;
    if keeps_loads_here(start) {
        @unroll for (var i = 0u; i < TESTS / RUN; i++) {
            runs[i] = fused::terms(vector, min(first + i * RUN, end - 1u) / RUN);
        }
    }
    var is_kept: array<bool, TESTS>;
    var kept = 0u;
    @unroll for (var i = 0u; i < TESTS; i++) {
        is_kept[i] = (first + i < end) & (runs[i / RUN][i % RUN].y != 0u);
        kept += u32(is_kept[i]);
    }
    @if(MASKED) let before_and_all = prefix::sums(thread, kept);
    @else let before_and_all = vec2u(TESTS * thread, min(end - start, ROUND));
    var place = before_and_all.x;
    @unroll for (var i = 0u; i < TESTS; i++) {
        if is_kept[i] {
            room[2u * place] = first + i;
            room[2u * place + 1u] = runs[i / RUN][i % RUN].x;
            place++;
        }
    }
    workgroupBarrier();
    return before_and_all.y;
}

// Past the end, the first of the rows in flight is loaded again. A branch would make each load wait for the one before.
fn fetch_listed(first: u32, count: u32, c: u32) -> array<w::Chunk, UNROLL> {
    var chunks: array<w::Chunk, UNROLL>;
    @unroll for (var u = 0u; u < UNROLL; u++) {
        chunks[u] = w::fetch(room[2u * select(first, first + u * SETS, first + u * SETS < count)], c);
    }
    return chunks;
}

// With quantized weights, the sum of the terms `x * bias` is kept apart, with the bits of the largest magnitude in it.
struct Sums { columns: w::Values, biases: f32, peak: u32 }

@if(w::IS_QUANTIZED) {
    var<workgroup> is_inaccurate: atomic<u32>;

    fn add_row(sums: ptr<function, Sums>, chunk: w::Chunk, factor: f32) {
        let line = w::scale_and_bias(chunk) * factor;
        let codes = w::codes_of(chunk);
        (*sums).biases += line.y;
        (*sums).peak = max((*sums).peak, magnitude(line.y));
        @unroll for (var q = 0u; q < w::QUADS; q++) {
            (*sums).columns[q] += line.x * w::LIFT * codes[q];
        }
    }

    // Puts the biases back in, and tells whether all the sums of the workgroup can be trusted.
    fn join_biases(sums: ptr<function, Sums>) -> bool {
        let places = w::places();
        var sizes = vec4f();
        @unroll for (var q = 0u; q < w::QUADS; q++) {
            (*sums).columns[q] = (*sums).columns[q] * places[q] + (*sums).biases;
            sizes += abs((*sums).columns[q]);
        }
        let total = dot(sizes, vec4f(1.0));
        if !is_finite(total) || (*sums).peak > magnitude(total * 0x1p6f) { atomicStore(&is_inaccurate, 1u); }
        return workgroupUniformLoad(&is_inaccurate) == 0u;
    }
} @else {
    fn add_row(sums: ptr<function, Sums>, chunk: w::Chunk, factor: f32) {
        (*sums).columns = w::add_multiple((*sums).columns, chunk, factor);
    }
}

// One thread's share of the sums of chunk `c`, over the rows from `first_row` to `end`.
fn multiply(vector: u32, first_row: u32, end: u32, c: u32, thread: u32) -> w::Values {
    var sums: Sums;
    var is_careful = false;
    @if(w::IS_QUANTIZED) if thread == 0u { atomicStore(&is_inaccurate, 0u); }
    var start = first_row;
    while start < end {
        let count = list_rows(vector, start, end, thread);
        var i = thread / BAND_CHUNKS;
        @if(w::IS_QUANTIZED)
        for (; is_careful && i < count; i += SETS) {
            sums.columns = w::add_multiple(sums.columns, w::fetch(room[2u * i], c), factor_of(i));
        }
        var next: array<w::Chunk, UNROLL>;
        if i < count { next = fetch_listed(i, count, c); }
        for (; i < count; i += UNROLL * SETS) {
            let chunks = next;
            if i + UNROLL * SETS < count { next = fetch_listed(i + UNROLL * SETS, count, c); }
            @unroll for (var u = 0u; u < UNROLL; u++) {
                if i + u * SETS < count { add_row(&sums, chunks[u], factor_of(i + u * SETS)); }
            }
        }
        start += ROUND;
        @if(w::IS_QUANTIZED)
        if start >= end && !is_careful {
            if join_biases(&sums) { break; }
            is_careful = true;
            sums.columns = w::Values();
            start = first_row;
        }
        workgroupBarrier();
    }
    return sums.columns;
}

// Adds up the sets' sums in two stages, eight columns of each chunk at a time. Each thread ends with one column of its
// chunk: the one that has its set's number.
fn add_up_sets(sums: w::Values, thread: u32) -> f32 {
    const EIGHTH = THREADS / 8u;
    let own = thread / BAND_CHUNKS;
    var total = 0.0;
    @unroll for (var eight = 0u; eight < w::QUADS / 2u; eight++) {
        if eight > 0u { workgroupBarrier(); }
        @unroll for (var i = 0u; i < 8u; i++) {
            room[i * THREADS + thread] = bitcast<u32>(sums[2u * eight + i / 4u][i % 4u]);
        }
        workgroupBarrier();
        let at = thread / EIGHTH * THREADS + thread % EIGHTH;
        var sum = float_at(at);
        @unroll for (var i = 1u; i < 8u; i++) {
            sum += float_at(at + i * EIGHTH);
        }
        room[at] = bitcast<u32>(sum);
        workgroupBarrier();
        if own / 8u == eight {
            let first = own % 8u * THREADS + thread % BAND_CHUNKS;
            total = float_at(first);
            @unroll for (var i = BAND_CHUNKS; i < EIGHTH; i += BAND_CHUNKS) {
                total += float_at(first + i);
            }
        }
    }
    return total;
}

// `number` is that of the workgroup in its dispatch.
fn run(unit: u32, number: u32, thread: u32) {
    let own_chunk = unit % size::bands * BAND_CHUNKS + thread % BAND_CHUNKS;
    let vector = unit / size::bands % size::vectors;
    let part = unit / size::bands / size::vectors;
    let slice = number % SLICES;
    let first_row = (part * SLICES + slice) * size::slice_rows;
    let end = min(first_row + size::slice_rows, size::rows);
    var total = add_up_sets(multiply(vector, first_row, end, min(own_chunk, size::chunks - 1u), thread), thread);

    let column = own_chunk * w::CHUNK + thread / BAND_CHUNKS;
    if thread / BAND_CHUNKS >= w::CHUNK || column >= size::columns { return; }
    // At each fork of the tree, the second to arrive goes on. Both would get the same sum.
    @if(SLICES > 1u)
    for (var fork = (SLICES + slice) / 2u; fork > 0u; fork /= 2u) {
        let other = meet_float((number - slice + fork) * THREADS + thread, total);
        if other == 0u { return; }
        total += met_float(other);
    }
    fused::store(part, vector, column, total);
}
