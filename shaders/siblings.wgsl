// Products that share one copy of a kernel's code, since they differ only in their arrays and their number of rows.
//
// Each of the SIBLINGS has workgroups of its own, and MATRICES modules of weights among `w`. Only loads of weights and
// stores of results have a branch for each. The modules of the first sibling decode the weights of all.
//
// With a PARTNER_GAP, the work on a result also needs that of the row so far from it, as RoPE does. Neighbouring lanes
// then have such partners. The host guarantees that a share is even, and that the rows are whole runs of twice the gap.

// What is stored for one row: a result for each matrix, and perhaps more.
alias Results = array<f32, RESULTS>;

// Which sibling a workgroup works for, the workgroup's number among that one's, and the rows of its matrices.
struct Sibling { number: u32, unit: u32, rows: u32 }

fn sibling_at(unit: u32) -> Sibling {
    var own = Sibling(0u, unit, siblings::start_and_rows().y);
    @unroll for (var s = 1u; s < SIBLINGS; s++) {
        let other = siblings[s]::start_and_rows();
        if unit >= other.x { own = Sibling(s, unit - other.x, other.y); }
    }
    return own;
}

// Puts rows in an order in which each is beside its partner.
fn beside_partner(i: u32) -> u32 {
    const RUN = 2u * PARTNER_GAP;
    @if(PARTNER_GAP > 1u) return i - i % RUN + i % RUN / 2u + i % 2u * PARTNER_GAP;
    @else return i;
}

// Chunk `j` of those that are fetched together.
fn chunk_of(run: array<u32, w::RUN * w::CHUNK_WORDS>, j: u32) -> w::Chunk {
    var chunk: w::Chunk;
    @unroll for (var i = 0u; i < w::RUN * w::CHUNK_WORDS; i++) {
        if w::RUN == 1u || j == i / w::CHUNK_WORDS { chunk[i % w::CHUNK_WORDS] = run[i]; }
    }
    return chunk;
}

// Chunk `c` of a row of a `matrix`. A kernel's main loop should branch once for all its loads, and not call this.
fn fetch_chunk(sibling: Sibling, matrix: u32, row: u32, c: u32) -> w::Chunk {
    var chunk: w::Chunk;
    @unroll for (var i = 0u; i < SIBLINGS * MATRICES; i++) {
        if sibling.number == i / MATRICES && matrix == i % MATRICES {
            chunk = chunk_of(w[i]::fetch(row, c / w::RUN), c % w::RUN);
        }
    }
    return chunk;
}

fn store_results(sibling: Sibling, part: u32, vector: u32, row: u32, results: Results) {
    @unroll for (var s = 0u; s < SIBLINGS; s++) {
        if sibling.number == s { siblings[s]::store(part, vector, row, results); }
    }
}
