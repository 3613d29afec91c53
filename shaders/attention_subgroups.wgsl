// What `attention_portable.wgsl` does, for adapters with subgroups, with no barrier between keys.
//
// A set of KEY_THREADS lanes takes every so many keys, four at a time, and each lane eight features of them. A set
// keeps running sums of its own, and those of all sets are merged at the end. A subgroup here is a cluster of
// `lanes.wgsl`, which no shuffle leaves. The host guarantees that a set has at least four lanes. The keys of the
// next AHEAD steps are on their way while one is weighed.

const SUBGROUPS = THREADS / LANES;
const SETS = THREADS / KEY_THREADS;
const STEP = 4u * SETS;

// For each row and subgroup: the sums, the largest score and the total weight.
var<workgroup> partial: array<vec4f, ROWS * SUBGROUPS * KEY_THREADS * 2u>;
var<workgroup> peaks: array<f32, ROWS * SUBGROUPS>;
var<workgroup> total_weights: array<f32, ROWS * SUBGROUPS>;

struct InFlight { of_keys: array<keys::Chunk, 4>, of_values: array<values::Chunk, 4> }

// Keys past `last` repeat it.
fn fetch_four(share: Share, first_key: u32, last: u32, member: u32) -> InFlight {
    var chunks: InFlight;
    @unroll for (var u = 0u; u < 4u; u++) {
        let row = stored_key(share.head, min(first_key + u * SETS, last));
        chunks.of_keys[u] = keys::fetch(row, min(member, KEY_CHUNKS - 1u));
        chunks.of_values[u] = values::fetch(row, min(member, VALUE_CHUNKS - 1u));
    }
    return chunks;
}

// `weigh`, for scores that are each in one of four neighbouring lanes. A lane takes only its own exponential.
fn weigh_four(softmax: ptr<function, Softmax>, score: f32, lane: u32) -> Weighed {
    let of_two = max(score, subgroupShuffleXor(score, 1u));
    var weighed: Weighed;
    weighed.shrink = rescale(softmax, max((*softmax).largest, max(of_two, subgroupShuffleXor(of_two, 2u))));
    let weight = bitcast<u32>(ieee_exp(score - (*softmax).largest));
    @unroll for (var u = 0u; u < 4u; u++) {
        weighed.weights[u] = from_bits(lanes::shuffle(weight, lane / 4u * 4u + u));
        (*softmax).total += weighed.weights[u];
    }
    return weighed;
}

fn largest_of_row(r: u32) -> f32 {
    var largest = LOWEST;
    @unroll for (var i = 0u; i < SUBGROUPS; i++) {
        largest = max(largest, peaks[r * SUBGROUPS + i]);
    }
    return largest;
}

// All sets first agree on the largest score, so that their sums can simply be added.
fn merge_sets(softmaxes: array<Softmax, ROWS>, sums: array<Features, ROWS>, subgroup: u32, lane: u32) {
    @unroll for (var r = 0u; r < ROWS; r++) {
        let peak = lanes::largest_float(softmaxes[r].largest);
        if lane == 0u { peaks[r * SUBGROUPS + subgroup] = peak; }
    }
    workgroupBarrier();
    @unroll for (var r = 0u; r < ROWS; r++) {
        var softmax = softmaxes[r];
        let shrink = rescale(&softmax, largest_of_row(r));
        var low = sums[r][0] * shrink;
        var high = sums[r][1] * shrink;
        @unroll for (var gap = KEY_THREADS; gap < LANES; gap *= 2u) {
            softmax.total += subgroupShuffleXor(softmax.total, gap);
            low += subgroupShuffleXor(low, gap);
            high += subgroupShuffleXor(high, gap);
        }
        let at = r * SUBGROUPS + subgroup;
        if lane < KEY_THREADS {
            partial[2u * (at * KEY_THREADS + lane)] = low;
            partial[2u * (at * KEY_THREADS + lane) + 1u] = high;
        }
        if lane == 0u { total_weights[at] = softmax.total; }
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) real_subgroup: u32,
    @builtin(subgroup_invocation_id) real_lane: u32,
    @builtin(subgroup_size) real_size: u32,
) {
    let place = lanes::enter(real_subgroup, real_lane, real_size);
    let subgroup = place.x;
    let lane = place.y;
    let thread = subgroup * LANES + lane;
    let own_set = thread / KEY_THREADS;
    let member = thread % KEY_THREADS;
    let share = share_of(group.x, 1u);
    // Its own rows are asked for first, or they would wait behind the keys. The first of those may pass the valid ones,
    // so that they need not wait to learn how many those are.
    var loaded: array<OwnLoads, ROUNDS>;
    @unroll var next: array<InFlight, AHEAD>;
    if keeps_loads_here(group.x) {
        @unroll for (var i = 0u; i < ROUNDS; i++) { loaded[i] = load_feature(share, own_place(i, thread), lane); }
        @unroll for (var i = 0u; i < AHEAD; i++) {
            next[i] = fetch_four(share, share.start + i * STEP + own_set, size::keys - 1u, member);
        }
    }
    @if(HAS_NEW_KEY) let new_key = fused::new_key();
    share_own_rows(loaded, thread, lane);
    var queries: array<Features, ROWS>;
    @if(HAS_NEW_KEY) var new_products: array<f32, ROWS>;
    var visible: array<vec2u, ROWS>;
    var softmaxes: array<Softmax, ROWS>;
    var sums: array<Features, ROWS>;
    @unroll for (var r = 0u; r < ROWS; r++) {
        queries[r] = own_features(r, member);
        @if(HAS_NEW_KEY) new_products[r] = product_with_new_key(queries[r], member);
        visible[r] = visible_keys(share, r);
        softmaxes[r] = no_scores();
    }

    for (var first = share.start; first < hidden_bits(share.end); first += AHEAD * STEP) {
        @unroll for (var turn = 0u; turn < AHEAD; turn++) {
            let start = first + turn * STEP;
            if turn == 0u || start < share.end {
                var four_values: array<Features, 4>;
                var products: array<array<f32, 4>, ROWS>;
                @unroll for (var u = 0u; u < 4u; u++) {
                    let key = keys::decode(next[turn].of_keys[u], 1.0);
                    four_values[u] = values::decode(next[turn].of_values[u], 1.0);
                    @unroll for (var r = 0u; r < ROWS; r++) {
                        let product = part_of_product(key, queries[r]);
                        products[r][u] = select(0.0, product, KEY_CHUNKS == KEY_THREADS || member < KEY_CHUNKS);
                    }
                }
                let later = start + AHEAD * STEP;
                if later < share.end { next[turn] = fetch_four(share, later + own_set, share.end - 1u, member); }
                let lane_key = start + own_set + member % 4u * SETS;
                @if(HAS_NEW_KEY) let is_new = key_row(share, lane_key) == share.head.base + new_key;
                @unroll for (var r = 0u; r < ROWS; r++) {
                    var product = totals::add_up(products[r], member)[0];
                    @if(HAS_NEW_KEY) product = select(product, new_products[r], is_new);
                    let score = score_of(share, r, lane_key, product);
                    let is_visible = (lane_key >= visible[r].x) & (lane_key < visible[r].y);
                    var softmax = softmaxes[r];
                    let weighed = weigh_four(&softmax, select(minus_infinity(), score, is_visible), lane);
                    softmaxes[r] = softmax;
                    sums[r] = array(sums[r][0] * weighed.shrink, sums[r][1] * weighed.shrink);
                    @unroll for (var i = 0u; i < 8u; i++) {
                        const HALF = i / 4u;
                        sums[r][HALF] = add_weighted(sums[r][HALF], weighed.weights[i % 4u], four_values[i % 4u][HALF]);
                    }
                }
            }
        }
    }

    merge_sets(softmaxes, sums, subgroup, lane);
    @if(HAS_NEW_KEY) store_new_key(share, new_key, thread);
    for (var i = thread; i < ROWS * VALUE_DIM; i += THREADS) {
        let r = i / VALUE_DIM;
        let d = i % VALUE_DIM;
        var sum = vec2f();
        @unroll for (var other = 0u; other < SUBGROUPS; other++) {
            let at = r * SUBGROUPS + other;
            sum += vec2f(partial[at * 2u * KEY_THREADS + d / 4u][d % 4u], total_weights[at]);
        }
        store_feature(share, r, d, sum.x, Softmax(largest_of_row(r), sum.y));
    }
}
