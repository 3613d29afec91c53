// A few vectors times the rows of a matrix: store(0, v, row, dot(vectors[v], w[row])), in f32.
//
// A workgroup takes ROWS rows and VECTORS vectors, and all its threads lie along the rows. A thread loads one chunk of
// each row at a time, and uses its activations for all of them. The host guarantees that a row is a whole number of
// chunks. Rows and vectors past the end repeat the last one and are not stored. In a masked product, a row that no
// vector keeps is not read. In a routed one, a workgroup has one vector, which names its source and its matrix.
//
// Products of the same vectors share a dispatch. Those whose results meet, as in SwiGLU, are the MATRICES of one
// segment, and a workgroup takes the same rows of each. Others are segments with workgroups of their own.

// A line is one row of one matrix.
const LINES = ROWS * MATRICES;
const OUTPUTS = ROWS * VECTORS;
alias Sums = array<array<f32, VECTORS>, LINES>;

// Each subgroup's sums. Without subgroups, each thread is its own.
var<workgroup> partial: array<f32, MOST_SUMS * MOST_SUBGROUPS>;

struct Tile {
    sources: array<u32, VECTORS>,
    rows: array<u32, ROWS>,
    is_needed: array<bool, ROWS>,
    needed_rows: u32,
}

fn tile_at(first_row: u32, first_vector: u32) -> Tile {
    var tile: Tile;
    let base = fused::first_weight_row(first_vector);
    @unroll for (var v = 0u; v < VECTORS; v++) {
        tile.sources[v] = fused::source(min(first_vector + v, size::vectors - 1u));
    }
    @unroll for (var r = 0u; r < ROWS; r++) {
        let row = min(first_row + r, size::rows - 1u);
        tile.rows[r] = base + row;
        @unroll for (var v = 0u; v < VECTORS; v++) {
            tile.is_needed[r] |= fused::keeps(min(first_vector + v, size::vectors - 1u), row);
        }
        tile.needed_rows += u32(tile.is_needed[r]);
    }
    return tile;
}

// One thread's share of the dot products.
fn multiply(tile: Tile, thread: u32) -> Sums {
    var sums: Sums;
    // A branch for each row makes its loads wait for the row before, so there is also a copy of the loops without any.
    @unroll for (var copy = 0u; copy < select(1u, 2u, MASKED); copy++) {
        const PICKS_ROWS = copy == 1u;
        if tile.needed_rows > 0u && (tile.needed_rows < ROWS) == PICKS_ROWS {
            // Threads take UNROLL chunks at a time, then all of those that are left for each, and then some take one.
            @unroll for (var phase = 0u; phase < 3u; phase++) {
                const START = select(CHUNKS - CHUNKS % (select(UNROLL, 1u, phase == 2u) * THREADS), 0u, phase == 0u);
                const COUNT = select(max((CHUNKS - START) / THREADS, 1u), UNROLL, phase == 0u);
                const END = select(CHUNKS - (CHUNKS - START) % (COUNT * THREADS), CHUNKS, phase == 2u);
                @if(START < END)
                for (var c = START + thread; c < END || END - START == COUNT * THREADS; c += COUNT * THREADS) {
                    var chunks: array<array<w::Chunk, COUNT>, LINES>;
                    var x: array<array<vectors::Values, COUNT>, VECTORS>;
                    @unroll for (var u = 0u; u < COUNT; u++) {
                        @unroll for (var line = 0u; line < LINES && !PICKS_ROWS; line++) {
                            chunks[line][u] = w[line % MATRICES]::fetch(tile.rows[line / MATRICES], c + u * THREADS);
                        }
                        @unroll for (var v = 0u; v < VECTORS; v++) {
                            x[v][u] = vectors::decode(vectors::fetch(tile.sources[v], c + u * THREADS), 1.0);
                        }
                    }
                    @unroll for (var r = 0u; r < ROWS; r++) {
                        if tile.is_needed[r] || !PICKS_ROWS {
                            @unroll for (var i = 0u; i < COUNT * MATRICES && PICKS_ROWS; i++) {
                                const U = i / MATRICES;
                                let chunk = w[i % MATRICES]::fetch(tile.rows[r], c + U * THREADS);
                                chunks[r * MATRICES + i % MATRICES][U] = chunk;
                            }
                            @unroll for (var i = 0u; i < COUNT * MATRICES * VECTORS; i++) {
                                const U = i / VECTORS / MATRICES;
                                const LINE = r * MATRICES + i / VECTORS % MATRICES;
                                const V = i % VECTORS;
                                sums[LINE][V] += w[LINE % MATRICES]::dot_product(chunks[LINE][U], x[V][U]);
                            }
                        }
                    }
                    if END - START <= COUNT * THREADS { break; }
                }
            }
            return sums;
        }
    }
    return sums;
}

fn run(unit: u32, thread: u32, subgroup: u32, lane: u32, subgroups: u32) {
    let first_row = unit / size::vector_tiles * ROWS;
    let first_vector = unit % size::vector_tiles * VECTORS;
    let tile = tile_at(first_row, first_vector);
    let sums = multiply(tile, thread);

    @unroll for (var line = 0u; line < LINES; line++) {
        if tile.is_needed[line / MATRICES] {
            @unroll for (var v = 0u; v < VECTORS; v++) {
                var sum = sums[line][v];
                @if(HAS_SUBGROUPS) sum = subgroupAdd(sum);
                let at = (subgroup * MATRICES + line % MATRICES) * OUTPUTS + v * ROWS + line / MATRICES;
                if lane == 0u { partial[at] = sum; }
            }
        }
    }
    workgroupBarrier();

    let row = first_row + thread % ROWS;
    let vector = first_vector + thread / ROWS;
    if thread < OUTPUTS && row < size::rows && vector < size::vectors {
        var totals: array<f32, MATRICES>;
        let is_kept = fused::keeps(vector, row);
        @unroll for (var i = 0u; i < MOST_SUBGROUPS * MATRICES; i++) {
            if i / MATRICES < subgroups && is_kept { totals[i % MATRICES] += partial[i * OUTPUTS + thread]; }
        }
        fused::store(0u, vector, row, totals);
    }
}
