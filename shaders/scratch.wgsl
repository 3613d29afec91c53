// Words through which workgroups hand each other a result. They are all 0 between dispatches.

// Two threads of any workgroups each bring a word other than 0 to one place. The first to come gets 0, and the second
// gets the first's word. Neither waits, and all that passes between them is in one atomic word, so WGSL needs no fence.
fn meet(place: u32, own: u32) -> u32 {
    @if(GUARDED) guarded(place, 0u, SCRATCH_WORDS);
    let other = atomicExchange(&scratch[place], own);
    if other != 0u { atomicStore(&scratch[place], 0u); }
    return other;
}

// `meet` for floats, which gives 0 or what `met_float` reads. Only a NaN is all ones, and it stays one.
fn meet_float(place: u32, own: f32) -> u32 { return meet(place, max(~bitcast<u32>(own), 1u)); }
fn met_float(word: u32) -> f32 { return from_bits(~word); }
