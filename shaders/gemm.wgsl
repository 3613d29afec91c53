// The tiled matrix product: store(part, row, column, dot(left[row], right[column])), summed in f32.
//
// A workgroup computes a tile of ROWS x COLUMNS, over one part of the terms. Both operands pass through workgroup
// memory, DEPTH values of each row at a time, decoded on the way by `gemm_operand.wgsl`. Those of the next AHEAD steps
// are loaded while earlier ones are multiplied, and the steps of a part are a multiple of that. Rows and columns past
// the end repeat the last one, and are not stored.
//
// With matrix units, the operands are f16 and each of ACROSS x DOWN subgroups takes a block of fragments, whose side is
// FRAGMENT. Without them, that is 0, the operands are f32, and each of 16 x 16 threads has a block in its registers.
// There are threads enough for the largest subgroups that the driver may choose. If it chooses smaller ones, it
// HAS_SPARE_SUBGROUPS, and several share a block: each takes every `sharers`th column of its fragments.
//
// A tile nearly always takes one pass over its operands. It takes more if that pass finds values that do not fit in
// f16, as `gemm_scaling.wgsl` describes, or if the left operand is a cotangent and the right one is not finite. Then
// the terms at which all of the tile's left rows are zero are left out.
//
// A thread finishes RUN neighbouring columns at once. Products of the same left rows may share a dispatch, as in
// `matvec.wgsl`.
//
// A routed product gives each tile its own expert and its own list of rows, in which NONE marks a gap.

const NONE = 0xffffffffu;
const PITCH = left::PITCH;
const MAY_SCALE = left::IS_WATCHED || right::IS_WATCHED;
const MAY_REPEAT = MAY_SCALE || SKIPS_ZEROS;
const MAY_LIFT = SKIPS_ZEROS && left::IS_WATCHED;

@if(FRAGMENT > 0u) {
    const BLOCK_ROWS = ROWS / DOWN / FRAGMENT;
    const BLOCK_COLUMNS = COLUMNS / ACROSS / FRAGMENT;
    // One fragment each of FINISHERS subgroups, on their way to the epilogue. The subgroups take turns.
    const FINISHED = FINISHERS * FRAGMENT * FRAGMENT;
    const TURNS = ACROSS * DOWN / FINISHERS;
    var<workgroup> finished: array<Floats, FINISHED / 4u * QUAD_ELEMENTS>;

    fn finished_run(at: u32) -> array<f32, RUN> {
        var run: array<f32, RUN>;
        @unroll for (var i = 0u; i < RUN; i++) {
            @if(FRAGMENT == 16u) run[i] = finished[at / 4u + i / 4u][select(at % 4u, 0u, RUN >= 4u) + i % 4u];
            @else run[i] = finished[at + i];
        }
        return run;
    }
} @else {
    const BLOCK_ROWS = ROWS / 16u;
    const BLOCK_COLUMNS = COLUMNS / 16u;
    alias Sum = f32;
}
const BLOCK = BLOCK_ROWS * BLOCK_COLUMNS;

// What the threads found in a pass.
var<workgroup> findings: array<atomic<u32>, 4>;
const NEEDS_SCALING = 1u;
const NOT_FINITE = 2u;

// Where row `i` of a band of tiles goes in the output.
fn output_row(band: u32, i: u32) -> u32 {
    @if(GROUPED) {
        return fused::table(band, 1u + i);
    } @else @if(ROUTED) {
        return select(NONE, band, i == 0u);
    } @else {
        let row = band % size::bands * ROWS + i;
        return select(NONE, band / size::bands * size::rows + row, row < size::rows);
    }
}

// The column of the tile that a staged right row is for. Without matrix units a thread has every sixteenth row, so
// those take the columns in runs.
fn column_of(row: u32) -> u32 {
    @if(FRAGMENT > 0u) return row;
    @else return (row / 16u / RUN * 16u + row % 16u) * RUN + row / 16u % RUN;
}

fn matrix_of(band: u32) -> u32 {
    @if(GROUPED) return fused::table(band, 0u);
    @else @if(ROUTED) return fused::expert(band);
    @else return band / size::bands;
}

fn run(unit: u32, thread: u32, @if(FRAGMENT > 0u) { own_subgroup: u32, subgroups: u32, }) {
    @if(FRAGMENT > 0u && HAS_SPARE_SUBGROUPS) {
        let sharers = min(subgroups / (ACROSS * DOWN), BLOCK_COLUMNS);
        let sharer = own_subgroup / (ACROSS * DOWN);
        let subgroup = own_subgroup % (ACROSS * DOWN);
    } @else @if(FRAGMENT > 0u) {
        let sharers = 1u;
        let sharer = 0u;
        let subgroup = own_subgroup;
    } @else {
        let place = place_in_square(thread, 16u);
    }
    let tile = unit / size::parts;
    let part = unit % size::parts;
    let start = part * size::part_steps;
    let end = min(start + size::part_steps, size::steps);
    let band = tile / size::strips;
    let first_column = tile % size::strips * COLUMNS;
    let first_row = output_row(band, 0u);
    if first_row == NONE { return; }

    let base = matrix_of(band) * size::columns;
    var left_slots = left::slots_of(thread);
    var right_slots = right::slots_of(thread);
    @unroll for (var s = 0u; s < left::SLOTS; s++) {
        let row = output_row(band, left_slots[s].row);
        left_slots[s].source = fused::source(select(row, first_row, row == NONE));
    }
    @unroll for (var s = 0u; s < right::SLOTS; s++) {
        right_slots[s].source = base + min(first_column + column_of(right_slots[s].row), size::columns - 1u);
    }
    var left_next: left::InFlight;
    var right_next: right::InFlight;
    @unroll var sums: array<array<Sum, BLOCK_COLUMNS>, BLOCK_ROWS>;

    var is_scaled = false;
    var skips_dead_terms = false;
    // This thread's results from earlier bands of the left rows' values.
    @if(MAY_SCALE) var earlier: array<f32, (ROWS * COLUMNS + THREADS - 1u) / THREADS + BLOCK * TURNS * RUN>;
    var has_earlier = false;
    loop {
        @if(MAY_REPEAT) if thread < 4u { atomicStore(&findings[thread], 0u); }
        @if(MAY_SCALE) scaling::start_pass(thread);
        left::start_pass(&left_slots, is_scaled);
        right::start_pass(&right_slots, is_scaled);
        @unroll for (var i = 0u; i < BLOCK; i++) {
            sums[i / BLOCK_COLUMNS][i % BLOCK_COLUMNS] = Sum();
        }
        left::fetch_steps(&left_next, left_slots, start);
        right::fetch_steps(&right_next, right_slots, start);
        @if(MAY_LIFT) if !is_scaled { left::lift_rows(&left_slots, left_next[0]); }

        var first_step = start;
        loop {
            let left_chunks = left_next;
            let right_chunks = right_next;
            @unroll for (var later = 0u; later < AHEAD; later++) {
                let step = first_step + later;
                @if(SKIPS_ZEROS) if skips_dead_terms { left::mark_live_terms(left_slots, left_chunks[later], thread); }
                left::stage(&left_slots, left_chunks[later], step, skips_dead_terms);
                right::stage(&right_slots, right_chunks[later], step, skips_dead_terms);
                // Matrix units gain if loads are asked for while others are still staging. Plain arithmetic loses.
                @if(FRAGMENT == 0u) workgroupBarrier();
                @if(later == 0u)
                if step + AHEAD < end {
                    left::fetch_steps(&left_next, left_slots, step + AHEAD);
                    right::fetch_steps(&right_next, right_slots, step + AHEAD);
                }
                @if(FRAGMENT > 0u) workgroupBarrier();
                @if(left::IS_WATCHED) if is_scaled { left::stage_band(left_slots, step); }

                @if(FRAGMENT > 0u)
                if sharer < sharers {
                    const ELEMENTS = QUAD_ELEMENTS;
                    let first_left = subgroup / ACROSS * (BLOCK_ROWS * FRAGMENT * PITCH);
                    let first_right = ROWS * PITCH + subgroup % ACROSS * (BLOCK_COLUMNS * FRAGMENT * PITCH);
                    @unroll for (var k = 0u; k < DEPTH / 4u; k += FRAGMENT / 4u) {
                        @unroll var a: array<Left, BLOCK_ROWS>;
                        @unroll for (var i = 0u; i < BLOCK_ROWS; i++) {
                            let at = (first_left + (i * FRAGMENT * PITCH + k)) * ELEMENTS;
                            a[i] = coopLoadT<Left>(&staged[at], PITCH * ELEMENTS);
                        }
                        @unroll for (var j = 0u; j < BLOCK_COLUMNS; j++) {
                            if j * sharers < BLOCK_COLUMNS {
                                let at = (first_right + ((j * sharers + sharer) * FRAGMENT * PITCH + k)) * ELEMENTS;
                                let b = coopLoad<Right>(&staged[at], PITCH * ELEMENTS);
                                @unroll for (var i = 0u; i < BLOCK_ROWS; i++) {
                                    sums[i][j] = coopMultiplyAdd(a[i], b, sums[i][j]);
                                }
                            }
                        }
                    }
                }
                @else @unroll for (var k = 0u; k < DEPTH / 4u; k++) {
                    @unroll var b: array<vec4f, BLOCK_COLUMNS>;
                    @unroll for (var j = 0u; j < BLOCK_COLUMNS; j++) {
                        b[j] = staged[k + (ROWS + 16u * j + place.x) * PITCH];
                    }
                    @unroll for (var i = 0u; i < BLOCK_ROWS; i++) {
                        let a = staged[k + (16u * i + place.y) * PITCH];
                        @unroll for (var j = 0u; j < BLOCK_COLUMNS; j++) {
                            sums[i][j] = add_dot(sums[i][j], a, b[j]);
                        }
                    }
                }
                workgroupBarrier();
            }
            continuing {
                first_step += AHEAD;
                break if first_step >= end;
            }
        }

        var found = 0u;
        @if(MAY_REPEAT) {
            left::end_pass(left_slots, is_scaled);
            let is_all_finite = right::end_pass(right_slots, is_scaled);
            if SKIPS_ZEROS && !is_all_finite && !skips_dead_terms && !is_scaled { atomicOr(&findings[0], NOT_FINITE); }
            @if(MAY_SCALE) {
                workgroupBarrier();
                if scaling::needs_another_pass(thread, is_scaled) { atomicOr(&findings[0], NEEDS_SCALING); }
            }
            found = workgroupUniformLoad(&findings[0]);
        }
        @if(SKIPS_ZEROS)
        if (found & NOT_FINITE) != 0u {
            skips_dead_terms = true;
            continue;
        }
        let is_last = !MAY_SCALE || found == 0u;

        // One copy of the epilogue serves every cell of the block.
        @if(FRAGMENT > 0u) {
            var own_cell = 0u;
            for (var turn = 0u; turn < BLOCK * TURNS && (is_last || is_scaled); turn++) {
                let cell = turn / TURNS;
                if subgroup / FINISHERS == turn % TURNS && cell % sharers == sharer {
                    let at = subgroup % FINISHERS * (FRAGMENT * FRAGMENT / 4u * QUAD_ELEMENTS);
                    const STRIDE = FRAGMENT / 4u * QUAD_ELEMENTS;
                    switch cell - cell % BLOCK_COLUMNS + cell % BLOCK_COLUMNS / sharers {
                        @unroll for (var i = 0u; i < BLOCK; i++) {
                            case i { coopStoreT(sums[i / BLOCK_COLUMNS][i % BLOCK_COLUMNS], &finished[at], STRIDE); }
                        }
                        default {}
                    }
                }
                workgroupBarrier();
                for (var at = thread * RUN; at < FINISHED; at += THREADS * RUN) {
                    let owner = turn % TURNS * FINISHERS + at / (FRAGMENT * FRAGMENT);
                    let i = (owner / ACROSS * BLOCK_ROWS + cell / BLOCK_COLUMNS) * FRAGMENT + at / FRAGMENT % FRAGMENT;
                    let j = (owner % ACROSS * BLOCK_COLUMNS + cell % BLOCK_COLUMNS) * FRAGMENT + at % FRAGMENT;
                    var results = finished_run(at);
                    @if(MAY_LIFT)
                    if !is_scaled {
                        @unroll for (var r = 0u; r < RUN; r++) { results[r] = scaling::lowered(results[r], i); }
                    }
                    @if(MAY_SCALE)
                    if is_scaled {
                        @unroll for (var r = 0u; r < RUN; r++) {
                            results[r] = scaling::unscaled(results[r], i, ROWS + j + r);
                            if has_earlier { results[r] += earlier[own_cell + r]; }
                            if !is_last { earlier[own_cell + r] = results[r]; }
                        }
                        own_cell += RUN;
                    }
                    let row = output_row(band, i);
                    let column = first_column + j;
                    if is_last && row != NONE && column < size::columns {
                        fused::store(part, row, column / RUN, results);
                    }
                }
                workgroupBarrier();
            }
        } @else {
            // A copy, so that the running sums are never indexed by a variable, and stay in registers.
            var runs: array<array<f32, RUN>, BLOCK / RUN>;
            @unroll for (var i = 0u; i < BLOCK; i++) {
                runs[i / RUN][i % RUN] = sums[i / BLOCK_COLUMNS][i % BLOCK_COLUMNS];
            }
            for (var cell = 0u; cell < BLOCK; cell += RUN) {
                let row = output_row(band, cell / BLOCK_COLUMNS * 16u + place.y);
                let column = first_column + column_of(cell % BLOCK_COLUMNS * 16u + place.x);
                if row != NONE && column < size::columns { fused::store(part, row, column / RUN, runs[cell / RUN]); }
            }
        }
        if is_last { break; }
        @if(MAY_SCALE) scaling::choose_ceilings(thread, is_scaled, MAY_LIFT);
        has_earlier = is_scaled;
        is_scaled = true;
    }
}
