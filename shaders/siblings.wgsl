// Products that share one copy of a kernel's code, since they differ only in their arrays and their number of rows.
//
// Each of the SIBLINGS has workgroups of its own, and MATRICES modules of weights among `w`. Only loads of weights and
// stores of results have a branch for each. The modules of the first sibling decode the weights of all.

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

// Chunk `c` of a row of a `matrix`. A kernel's main loop should branch once for all its loads, and not call this.
fn fetch_chunk(sibling: Sibling, matrix: u32, row: u32, c: u32) -> w::Chunk {
    var chunk: w::Chunk;
    @unroll for (var i = 0u; i < SIBLINGS * MATRICES; i++) {
        if sibling.number == i / MATRICES && matrix == i % MATRICES { chunk = w[i]::fetch(row, c); }
    }
    return chunk;
}

fn store_results(sibling: Sibling, part: u32, vector: u32, row: u32, results: Results) {
    @unroll for (var s = 0u; s < SIBLINGS; s++) {
        if sibling.number == s { siblings[s]::store(part, vector, row, results); }
    }
}
