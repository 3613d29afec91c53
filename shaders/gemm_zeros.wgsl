// How `gemm.wgsl` leaves out the terms at which all of a tile's left rows are zero.

// A bit for each term of a step at which some left row is not zero.
var<workgroup> live_terms: array<atomic<u32>, 4>;
const PLACES = vec4u(1u, 2u, 4u, 8u);

fn start_step(thread: u32) {
    if thread < 4u { atomicStore(&live_terms[thread], 0u); }
    workgroupBarrier();
}

fn nonzero(values: vec4f) -> vec4u { return vec4u((bitcast<vec4u>(values) << vec4u(1u)) != vec4u()); }

fn mark_live(values: array<vec4f, 2>, chunk: u32) {
    let bits = dot(nonzero(values[0]) + 16u * nonzero(values[1]), PLACES);
    atomicOr(&live_terms[chunk / 4u], bits << (chunk % 4u * 8u));
}

fn only_live(values: array<vec4f, 2>, chunk: u32) -> array<vec4f, 2> {
    let bits = vec4u(atomicLoad(&live_terms[chunk / 4u]) >> (chunk % 4u * 8u));
    let low = select(vec4f(), values[0], (bits & PLACES) != vec4u());
    return array(low, select(vec4f(), values[1], (bits & (16u * PLACES)) != vec4u()));
}
