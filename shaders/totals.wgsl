// Adds up each of SUMS numbers over MEMBERS lanes of a subgroup, which are SPACING apart. All three are powers of two.
//
// Each lane hands half of its sums to a partner, again and again. That takes far fewer shuffles than adding up each
// number by itself, and leaves each lane with only its OWN totals.

const OWN = max(SUMS / MEMBERS, 1u);

// Total `i` of a `member` is that of the number at `(i * MEMBERS + member) % SUMS`.
fn add_up(numbers: array<f32, SUMS>, member: u32) -> array<f32, OWN> {
    var sums = numbers;
    @unroll for (var gap = 1u; gap < MEMBERS; gap *= 2u) {
        const LEFT = SUMS / gap / 2u;
        let is_upper = (member & gap) != 0u;
        @unroll for (var i = 0u; i < LEFT; i++) {
            let given = select(sums[2u * i + 1u], sums[2u * i], is_upper);
            sums[i] = select(sums[2u * i], sums[2u * i + 1u], is_upper) + subgroupShuffleXor(given, SPACING * gap);
        }
        @if(LEFT == 0u) sums[0] += subgroupShuffleXor(sums[0], SPACING * gap);
    }
    var own: array<f32, OWN>;
    @unroll for (var i = 0u; i < OWN; i++) { own[i] = sums[i]; }
    return own;
}
