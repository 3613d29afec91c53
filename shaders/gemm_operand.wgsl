// How one `operand` of `gemm.wgsl` gets into workgroup memory, where its OWN_ROWS rows start at row FIRST_ROW.
//
// At every step, each thread moves a few chunks of it, which are its slots.

const ROW_CHUNKS = DEPTH / operand::CHUNK;
const SLOTS = (OWN_ROWS * ROW_CHUNKS + THREADS - 1u) / THREADS;
// Whether its values may not fit the f16 of the matrix units.
const IS_WATCHED = FRAGMENT > 0u && !operand::IS_F16;

@if(FRAGMENT > 0u) alias Element = Halves;
@else alias Element = vec4f;
// The quads from one row to the next. The padding puts neighbouring rows in different banks.
const PITCH = DEPTH / 4u + select(1u, 2u, FRAGMENT > 0u);
var<workgroup> staged: array<Element, (ROWS + COLUMNS) * PITCH * QUAD_ELEMENTS>;

struct Slot {
    exists: bool,
    // Its place in the tile, and the row of the operand that it reads.
    row: u32,
    chunk: u32,
    source: u32,
    // What it multiplies its values by in this pass, and what it has seen of them.
    gain: f32,
    peak: f32,
    magnitudes: f32,
    @if(IS_WATCHED) { seen: scaling::Seen, }
}
alias Slots = array<Slot, SLOTS>;
alias Step = array<operand::Chunk, SLOTS>;
alias InFlight = array<Step, AHEAD>;

// Neighbouring threads take neighbouring elements of memory. The caller fills in the sources.
fn slots_of(thread: u32) -> Slots {
    var slots: Slots;
    @unroll for (var s = 0u; s < SLOTS; s++) {
        let number = s * THREADS + thread;
        slots[s].exists = (s + 1u) * THREADS <= OWN_ROWS * ROW_CHUNKS || number < OWN_ROWS * ROW_CHUNKS;
        slots[s].row = select(number, number / ROW_CHUNKS, operand::RUNS_ALONG_ROWS) % OWN_ROWS;
        slots[s].chunk = select(number / OWN_ROWS, number, operand::RUNS_ALONG_ROWS) % ROW_CHUNKS;
    }
    return slots;
}

fn start_pass(slots: ptr<function, Slots>, is_scaled: bool) {
    @unroll for (var s = 0u; s < SLOTS; s++) {
        (*slots)[s].gain = 1.0;
        (*slots)[s].peak = 0.0;
        (*slots)[s].magnitudes = 0.0;
        @if(IS_WATCHED && IS_LEFT) (*slots)[s].seen = scaling::Seen();
        @else @if(IS_WATCHED) if is_scaled { (*slots)[s].gain = scaling::gain_of(FIRST_ROW + (*slots)[s].row); }
    }
}

// Gives each row of a cotangent the gain that suits the `chunks` of its first step.
@if(IS_WATCHED && IS_LEFT && SKIPS_ZEROS)
fn lift_rows(slots: ptr<function, Slots>, chunks: Step) {
    workgroupBarrier();
    @unroll for (var s = 0u; s < SLOTS; s++) {
        let peak = magnitude(largest_magnitude(operand::decode(chunks[s], 1.0)));
        if (*slots)[s].exists { atomicMax(&peaks[(*slots)[s].row], peak); }
    }
    workgroupBarrier();
    @unroll for (var s = 0u; s < SLOTS; s++) {
        let slot = (*slots)[s];
        (*slots)[s].gain = scaling::lift_row(slot.row, slot.exists && slot.chunk == 0u);
    }
}

fn is_inside(slot: Slot, step: u32) -> bool { return !IS_RAGGED || step * ROW_CHUNKS + slot.chunk < size::chunks; }

fn fetch_steps(chunks: ptr<function, InFlight>, slots: Slots, first_step: u32) {
    @unroll for (var i = 0u; i < SLOTS * AHEAD; i++) {
        let slot = slots[i / AHEAD];
        let wanted = (first_step + i % AHEAD) * ROW_CHUNKS + slot.chunk;
        let c = select(wanted, min(wanted, size::chunks - 1u), IS_RAGGED);
        if slot.exists { (*chunks)[i % AHEAD][i / AHEAD] = operand::fetch(slot.source, c); }
    }
}

// Where a quad of a step is in its staged row. Terms can be in any order that both operands share, and in this one the
// threads that store at once reach different banks. The right operand's chunks have RIGHT_QUADS.
fn place_of(quad: u32) -> u32 {
    const RIGHT_CHUNKS = DEPTH / 4u / RIGHT_QUADS;
    @if(FRAGMENT > 0u && RIGHT_CHUNKS > 1u) {
        let chunk = quad / RIGHT_QUADS;
        let turn = select(0u, chunk / 2u * 16u / RIGHT_CHUNKS, RIGHT_QUADS == 8u);
        return chunk / 2u * 2u * RIGHT_QUADS + 2u * ((quad % RIGHT_QUADS) ^ turn) + chunk % 2u;
    } @else {
        return quad;
    }
}

@if(FRAGMENT > 0u) alias Quads = array<vec4<f16>, operand::QUADS>;
@else alias Quads = operand::Values;

fn put(slot: Slot, quads: Quads) {
    @unroll for (var q = 0u; q < operand::QUADS; q++) {
        let at = (FIRST_ROW + slot.row) * PITCH + place_of(slot.chunk * operand::QUADS + q);
        @if(QUAD_ELEMENTS == 1u) staged[at] = quads[q];
        @else @unroll for (var i = 0u; i < 4u; i++) { staged[4u * at + i] = quads[q][i]; }
    }
}

// The `values` of a `chunk` as they are staged, or zeros if it is not `inside` its row.
@if(IS_LEFT || CODE_BITS == 0u)
fn quads_of(chunk: operand::Chunk, values: operand::Values, inside: bool) -> Quads {
    var quads: Quads;
    @unroll for (var q = 0u; q < operand::QUADS; q++) {
        @if(FRAGMENT > 0u && operand::IS_F16 && operand::BITS == 16u) {
            quads[q] = bitcast<vec4<f16>>(select(vec2u(), vec2u(chunk[2u * q], chunk[2u * q + 1u]), inside));
        } @else @if(FRAGMENT > 0u) {
            quads[q] = vec4<f16>(select(vec4f(), values[q], inside));
        } @else {
            quads[q] = select(vec4f(), values[q], inside);
        }
    }
    @if(CODE_BITS > 0u) return in_code_order(quads);
    @else return quads;
}

@else
fn quads_of_codes(chunk: operand::Chunk, gain: f32, inside: bool) -> Quads {
    let by = decoder(chunk, gain, inside);
    var quads: Quads;
    @unroll for (var i = 0u; i < operand::QUADS / 2u; i++) {
        let eight = decode_eight(chunk, by, i);
        quads[2u * i] = eight[0];
        quads[2u * i + 1u] = eight[1];
    }
    return quads;
}

fn stage(slots: ptr<function, Slots>, chunks: Step, step: u32, skips_dead_terms: bool) {
    @unroll for (var s = 0u; s < SLOTS; s++) {
        let slot = (*slots)[s];
        if slot.exists {
            let inside = is_inside(slot, step);
            var values = operand::decode(chunks[s], slot.gain);
            @if(operand::SKIPS_ZEROS) {
                if skips_dead_terms { values = zeros::only_live(values, slot.chunk); }
                (*slots)[s].magnitudes += sum_of_magnitudes(values);
            }
            @if(IS_WATCHED && IS_LEFT) (*slots)[s].seen = scaling::watch(slot.seen, values, inside);
            @else @if(IS_WATCHED && operand::IS_QUANTIZED)
            (*slots)[s].peak = max(slot.peak, operand::peak_of(chunks[s]));
            @else @if(IS_WATCHED) (*slots)[s].peak = max(slot.peak, largest_magnitude(values));
            @if(IS_LEFT || CODE_BITS == 0u) put(slot, quads_of(chunks[s], values, inside));
            @else put(slot, quads_of_codes(chunks[s], slot.gain, inside));
        }
    }
}

// Loads and stages a step again, for a scaled pass. A branch for this in `stage` would cost every pass 4%.
@if(IS_WATCHED && IS_LEFT)
fn stage_band(slots: Slots, step: u32) {
    @unroll for (var s = 0u; s < SLOTS; s++) {
        let slot = slots[s];
        if slot.exists && is_inside(slot, step) {
            let chunk = operand::fetch(slot.source, step * ROW_CHUNKS + slot.chunk);
            put(slot, quads_of(chunk, scaling::take_band(operand::decode(chunk, 1.0), slot.row), true));
        }
    }
    workgroupBarrier();
}

@if(SKIPS_ZEROS && IS_LEFT)
fn mark_live_terms(slots: Slots, chunks: Step, thread: u32) {
    zeros::start_step(thread);
    @unroll for (var s = 0u; s < SLOTS; s++) {
        if slots[s].exists { zeros::mark_live(operand::decode(chunks[s], 1.0), slots[s].chunk); }
    }
    workgroupBarrier();
}

// Tells the workgroup what this thread has seen in a pass. Gives false if a value that meets a cotangent is not finite.
fn end_pass(slots: Slots, is_scaled: bool) -> bool {
    var magnitudes = 0.0;
    @unroll for (var s = 0u; s < SLOTS; s++) {
        magnitudes += slots[s].magnitudes;
        @if(IS_WATCHED && IS_LEFT) if !is_scaled { scaling::report_left(slots[s].row, slots[s].seen); }
        @else @if(IS_WATCHED) atomicMax(&peaks[FIRST_ROW + slots[s].row], magnitude(slots[s].peak));
    }
    return is_finite(magnitudes);
}
