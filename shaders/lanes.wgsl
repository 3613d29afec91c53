// Subgroup operations on a cluster: LANES neighbouring threads of one subgroup.
//
// If IS_WHOLE, every subgroup has exactly LANES threads, and is one cluster. Otherwise the driver chooses a size for
// each kernel, as AMD's and Intel's do, and LANES is the least that it may choose. The host guarantees that a workgroup
// is whole subgroups of any such size. All the threads of a cluster must call these together.

@if(IS_WHOLE) {
    fn enter(subgroup: u32, lane: u32, size: u32) -> vec2u { return vec2u(subgroup, lane); }
    fn largest(x: u32) -> u32 { return subgroupMax(x); }
    fn ballot(is_set: bool) -> vec4u { return subgroupBallot(is_set); }
    fn shuffle(x: u32, lane: u32) -> u32 { return subgroupShuffle(x, lane); }
} @else {
    // Where this thread's cluster starts in its subgroup.
    var<private> first_lane: u32;

    // Gives the number of this thread's cluster, and its lane in that. A kernel calls this before the others.
    fn enter(subgroup: u32, lane: u32, size: u32) -> vec2u {
        first_lane = lane / LANES * LANES;
        return vec2u((subgroup * size + lane) / LANES, lane % LANES);
    }

    fn largest(x: u32) -> u32 {
        var most = x;
        @unroll for (var gap = 1u; gap < LANES; gap *= 2u) {
            most = max(most, subgroupShuffleXor(most, gap));
        }
        return most;
    }

    fn ballot(is_set: bool) -> vec4u {
        let all = subgroupBallot(is_set);
        let pair = select(all.xy, all.zw, first_lane >= 64u);
        let word = select(pair.x, pair.y, first_lane % 64u >= 32u);
        return vec4u(extractBits(word, first_lane % 32u, LANES), 0u, 0u, 0u);
    }

    fn shuffle(x: u32, lane: u32) -> u32 { return subgroupShuffle(x, first_lane + lane); }
}

// These are faster than `subgroupAdd` and `subgroupMax` of floats, for which NVIDIA's driver calls a subroutine.
fn sum(x: f32) -> f32 {
    var total = x;
    @unroll for (var gap = 1u; gap < LANES; gap *= 2u) {
        total += subgroupShuffleXor(total, gap);
    }
    return total;
}

fn largest_float(x: f32) -> f32 {
    var most = x;
    @unroll for (var gap = 1u; gap < LANES; gap *= 2u) {
        most = max(most, subgroupShuffleXor(most, gap));
    }
    return most;
}
