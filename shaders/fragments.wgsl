// The fragments of the matrix units, whose side is FRAGMENT: a Sum is a Left times a Right.
//
// They are loaded from workgroup arrays of quads, and those of 8 from arrays of scalars: Metal takes nothing else, and
// only it has them. A quad is QUAD_ELEMENTS elements of such an array. Fragments must be aligned to 16 bytes, which
// WGSL cannot ask for, so every workgroup variable of a kernel that has them is a multiple of that size.

const QUAD_ELEMENTS = select(1u, 4u, FRAGMENT == 8u);

@if(FRAGMENT == 16u) {
    alias Left = coop_mat16x16<f16, A>;
    alias Right = coop_mat16x16<f16, B>;
    alias Sum = coop_mat16x16<f32, C>;
    alias Halves = vec4<f16>;
    alias Floats = vec4f;
} @else @if(FRAGMENT == 8u) {
    alias Left = coop_mat8x8<f16, A>;
    alias Right = coop_mat8x8<f16, B>;
    alias Sum = coop_mat8x8<f32, C>;
    alias Halves = f16;
    alias Floats = f32;
}

// lavapipe takes a subgroup's barrier for one of the workgroup. Its lanes are those of one vector, and need none.
@if(FRAGMENT > 0u)
fn wait_for_subgroup() {
    @if(!IS_SOFTWARE) subgroupBarrier();
}
