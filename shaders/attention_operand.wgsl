// How the other rows of one `operand` of `attention_fragments.wgsl` get into workgroup memory, from quad FIRST on.
//
// A step has STEP rows. FEATURES of each are staged: all that it has and then zeros, or if it IS_SLICED those of the
// tile's columns. Each thread moves a few chunks, which are its slots.

const ROW_CHUNKS = FEATURES / 8u;
// The quads from one row to the next. The padding puts neighbouring rows in different banks.
const PITCH = FEATURES / 4u + 2u;
const SLOTS = (STEP * ROW_CHUNKS + THREADS - 1u) / THREADS;
alias InFlight = array<operand::Chunk, SLOTS>;

var<workgroup> staged: array<tiles::Halves, STAGED_QUADS * tiles::QUAD_ELEMENTS>;

fn chunk_of(tile: tiles::Tile, slot: u32) -> u32 {
    return select(0u, tile.first_column / 8u, IS_SLICED) + slot % ROW_CHUNKS;
}

fn fetch_step(tile: tiles::Tile, start: u32, thread: u32) -> InFlight {
    var chunks: InFlight;
    @unroll for (var s = 0u; s < SLOTS; s++) {
        let slot = s * THREADS + thread;
        chunks[s] =
            operand::fetch(tiles::other_row(tile, start + slot / ROW_CHUNKS), min(chunk_of(tile, slot), CHUNKS - 1u));
    }
    return chunks;
}

fn stage(tile: tiles::Tile, chunks: InFlight, thread: u32, peak: ptr<function, u32>) {
    @unroll for (var s = 0u; s < SLOTS; s++) {
        let slot = s * THREADS + thread;
        // The columns of a slice past the end are never stored, so they need not be zeros.
        let halves =
            operand::to_halves(chunks[s], IS_SLICED || CHUNKS == ROW_CHUNKS || slot % ROW_CHUNKS < CHUNKS, peak);
        if (s + 1u) * THREADS <= STEP * ROW_CHUNKS || slot < STEP * ROW_CHUNKS {
            let at = FIRST + slot / ROW_CHUNKS * PITCH + slot % ROW_CHUNKS * 2u;
            @if(FRAGMENT == 16u) @unroll for (var q = 0u; q < 2u; q++) { staged[at + q] = halves[q]; }
            @else @unroll for (var i = 0u; i < 8u; i++) { staged[4u * at + i] = halves[i / 4u][i % 4u]; }
        }
    }
}

// Where the fragment with this first row and feature is, and how far apart its rows are.
fn fragment_at(row: u32, feature: u32) -> u32 { return (FIRST + row * PITCH + feature / 4u) * tiles::QUAD_ELEMENTS; }
const STRIDE = PITCH * tiles::QUAD_ELEMENTS;
