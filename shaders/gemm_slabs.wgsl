// Which part of a slab each lane of `gemm_stationary.wgsl` has, and where it stages that.
//
// A slab is UNITS units of 32 terms, and each lane has the same unit of several rows, which are its slots. Step `s` of
// four stages values `8 s` to `8 s + 7` of every unit. Terms can be in any order that both operands share.

const SUBGROUPS = THREADS / LANES;
const ROW_SETS = LANES / UNITS;
const SLOTS = FRAGMENT / ROW_SETS;
const VECTOR_SLOTS = VECTORS / ROW_SETS;
const STEP_FRAGMENTS = 8u * UNITS / FRAGMENT;
const CELLS = FRAGMENT * FRAGMENT;
const OUTPUTS = VECTORS * FRAGMENT;
// The quads from one staged row to the next. The padding puts neighbouring rows in different banks.
const PITCH = 2u * UNITS + 2u;
// A unit of weights is one run of chunks.
const OWN = w::RUN;
alias Unit = array<w::Chunk, OWN>;
alias Tile = array<Unit, SLOTS>;

var<workgroup> staged: array<Halves, SUBGROUPS * FRAGMENT * PITCH * QUAD_ELEMENTS>;
// Each subgroup's sums, by vector and then by row, and what undoes the scaling of each vector's.
var<workgroup> partial: array<f32, SUBGROUPS * CELLS>;
var<workgroup> factors: array<f32, SUBGROUPS * FRAGMENT>;

struct Share { sibling: Sibling, first_row: u32, first_vector: u32, first_unit: u32, subgroup: u32, lane: u32 }

fn row_of(share: Share, slot: u32) -> u32 { return slot * ROW_SETS + share.lane / UNITS; }
fn weight_row(share: Share, place: u32) -> u32 { return min(share.first_row + place, share.sibling.rows - 1u); }
fn source_of(share: Share, v: u32) -> u32 { return min(share.first_vector + v, size::vectors - 1u); }
fn own_unit(share: Share) -> u32 { return min(share.first_unit + share.lane % UNITS, TERMS / 32u - 1u); }
fn has_unit(share: Share) -> bool { return IS_WHOLE | (share.first_unit + share.lane % UNITS < TERMS / 32u); }

// A lane's unit of a vector, as it is stored and as it is staged.
alias Eights = array<vectors::Chunk, 4>;
alias Eight = array<vec4<f16>, 2>;
alias VectorUnit = array<Eight, 4>;

fn fetch_vector(share: Share, slot: u32) -> Eights {
    var eights: Eights;
    @unroll for (var i = 0u; i < 4u; i++) {
        eights[i] = vectors::fetch(source_of(share, row_of(share, slot)), 4u * own_unit(share) + i);
    }
    return eights;
}

fn in_halves(eights: Eights, gain: f32) -> VectorUnit {
    var halves: VectorUnit;
    @unroll for (var i = 0u; i < 4u; i++) {
        let values = vectors::decode(eights[i], gain);
        halves[i] = codes::in_code_order(array(vec4<f16>(values[0]), vec4<f16>(values[1])));
    }
    return halves;
}

fn put(share: Share, slot: u32, eight: Eight) {
    let first = (share.subgroup * FRAGMENT + row_of(share, slot)) * PITCH + share.lane % UNITS * 2u;
    @unroll for (var q = 0u; q < 2u; q++) {
        @if(FRAGMENT == 16u) staged[first + q] = eight[q];
        @else @unroll for (var i = 0u; i < 4u; i++) { staged[4u * (first + q) + i] = eight[q][i]; }
    }
}

// Where fragment `i` of a step starts in `staged`.
fn fragment_at(share: Share, i: u32) -> u32 {
    return (share.subgroup * FRAGMENT * PITCH + i * (FRAGMENT / 4u)) * QUAD_ELEMENTS;
}
