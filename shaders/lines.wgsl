// How a subgroup loads whole rows of weights, for a kernel that has a `Share` with `weight_row` and `run_at`.
//
// It takes ROWS rows at a time, and a line is one row of one matrix. Neighbouring lanes take neighbouring runs of a
// line, of which it has RUNS. A lane has UNROLL of them in flight, and each trip of the main loop takes so many.

const LINES = ROWS * MATRICES;
const TRIPS = (RUNS + UNROLL * LANES - 1u) / (UNROLL * LANES);
const LANE_CHUNKS = UNROLL * w::RUN;
alias InFlight = array<array<w::Chunk, LANE_CHUNKS>, LINES>;

// Loads from run `r` on, of the rows from `place` on.
fn fetch_rows(share: Share, place: u32, r: u32) -> InFlight {
    var chunks: InFlight;
    @unroll for (var s = 0u; s < SIBLINGS; s++) {
        if share.sibling.number == s {
            @unroll for (var i = 0u; i < ROWS * UNROLL * MATRICES; i++) {
                const R = i / MATRICES / UNROLL;
                const U = i / MATRICES % UNROLL;
                const M = i % MATRICES;
                let run = w[s * MATRICES + M]::fetch(weight_row(share, place + R), run_at(share, r + U * LANES));
                @unroll for (var j = 0u; j < w::RUN; j++) {
                    chunks[R * MATRICES + M][U * w::RUN + j] = chunk_of(run, j);
                }
            }
        }
    }
    return chunks;
}

// Whether chunk `i` of those that a lane has in flight from run `r` on is inside the line.
fn is_inside(r: u32, i: u32) -> bool {
    let u = i / w::RUN;
    return (((TRIPS - 1u) * UNROLL + u + 1u) * LANES <= RUNS) | (r + u * LANES < RUNS);
}

// Which chunk of the line that is. Past the end, it is one of the last run.
fn chunk_in_line(r: u32, i: u32) -> u32 {
    return select(RUNS - 1u, r + i / w::RUN * LANES, is_inside(r, i)) * w::RUN + i % w::RUN;
}
