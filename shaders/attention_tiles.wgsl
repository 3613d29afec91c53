// How attention for many queries, and its gradient, are cut into tiles.
//
// A workgroup has ROWS rows of its own, and walks those other rows that they meet. It gives each pair a weight, and
// adds up other rows with those weights. No score is stored.
//
// | Result               | Own rows            | Other rows          | Weight    | Adds up    |
// |----------------------|---------------------|---------------------|-----------|------------|
// | Attention itself     | queries             | keys                | p         | values     |
// | Gradient of queries  | queries, cotangents | keys, values        | p (t - m) | keys       |
// | Gradient of keys     | keys, values        | queries, cotangents | p (t - m) | queries    |
// | Gradient of values   | keys                | queries             | p         | cotangents |
//
// The probability p comes from the product of a query and a key. If there are two PRODUCTS, t is that of a cotangent
// and a value, and m is the query's mean of t. A tile of queries works out its softmax on the way. A tile that goes
// BY_KEYS is given what that found.
//
// Rows are named by their position. The queries of the GROUP heads that share a key head take turns, so that a tile of
// them has few different ones. A workgroup makes WIDTH columns of the result, from one of several splits of its walk.

const SUMMED = select(1u, 0u, PRODUCTS == 2u);
const SLICES = (RESULT_DIM + WIDTH - 1u) / WIDTH;

struct Tile {
    // The key head.
    number: u32,
    head: KeyHead,
    split: u32,
    first_column: u32,
    // Its first own position, and the other positions that it walks.
    first: u32,
    start: u32,
    end: u32,
}

fn own_count() -> u32 { return select(size::shared_rows, size::keys, BY_KEYS); }

// The first and the end of the other positions that an `own` one meets. Both grow with it.
fn partners(head: KeyHead, own: u32) -> vec2u {
    @if(BY_KEYS) return GROUP * queries_that_see(head, own);
    @else return vec2u(first_visible(head, own / GROUP), visible_end(head, own / GROUP));
}

// The walk of a split is a multiple of `step`.
fn tile_of(group: u32, step: u32) -> Tile {
    let split = (size::first + group) % size::splits;
    let slice = (size::first + group) / size::splits;
    let number = slice / SLICES / size::tiles;
    // The tiles with the longest walks start first.
    let rank = slice / SLICES % size::tiles;
    let first = select(size::tiles - 1u - rank, rank, BY_KEYS) * ROWS;
    let head = key_head(number);
    let start = partners(head, first).x;
    let end = max(partners(head, min(first + ROWS, own_count()) - 1u).y, start);
    let len = (end - start + step * size::splits - 1u) / (step * size::splits) * step;
    return Tile(
        number, head, split, slice % SLICES * WIDTH, first, start + split * len, min(start + (split + 1u) * len, end),
    );
}

fn query_row(tile: Tile, position: u32) -> u32 {
    let inside = min(position, size::shared_rows - 1u);
    return (tile.number * GROUP + inside % GROUP) * size::queries + inside / GROUP;
}

// A position past the end of the walk repeats the last.
fn walked(tile: Tile, other: u32) -> u32 { return min(other, max(tile.end, 1u) - 1u); }

// A key that no query sees may hold anything, so the nearest other one stands for it.
fn nearest_used(head: KeyHead, key: u32) -> u32 {
    return min(max(key, first_visible(head, 0u)), max(head.valid, 1u) - 1u);
}

// Where the operands have a position.
fn own_row(tile: Tile, own: u32) -> u32 {
    @if(BY_KEYS) return stored_key(tile.head, nearest_used(tile.head, own));
    @else return query_row(tile, own);
}

fn other_row(tile: Tile, other: u32) -> u32 {
    @if(BY_KEYS) return query_row(tile, walked(tile, other));
    @else return stored_key(tile.head, walked(tile, other));
}

// What is added to the scores of an own position and four other ones, from `first` on.
fn masks_of(tile: Tile, own: u32, first: u32) -> vec4f {
    var masks: vec4f;
    @unroll for (var i = 0u; i < 4u && MASKED; i++) {
        @if(BY_KEYS) masks[i] = fused::mask(other_row(tile, first + i), nearest_used(tile.head, own));
        @else masks[i] = fused::mask(own_row(tile, own), walked(tile, first + i));
    }
    return masks;
}

fn scores_of(products: vec4f, masks: vec4f) -> vec4f {
    var scores = products * from_bits(size::scale);
    @unroll for (var i = 0u; i < 4u && (MASKED || IS_CAPPED); i++) {
        scores[i] = with_mask(capped(scores[i]), masks[i]);
    }
    return scores;
}

// Hides the scores of those of four positions, from `first` on, that are not `met`.
fn only_partners(scores: vec4f, first: u32, met: vec2u) -> vec4f {
    let others = vec4u(first) + vec4u(0u, 1u, 2u, 3u);
    return select(vec4f(minus_infinity()), scores, (others >= vec4u(met.x)) & (others < vec4u(met.y)));
}

// The positions that an own one meets in this tile's walk.
fn met_by(tile: Tile, own: u32) -> vec2u {
    let met = partners(tile.head, min(own, own_count() - 1u));
    return vec2u(met.x, min(met.y, tile.end));
}

// What a gradient is told of a query: m, and for BY_KEYS the shift and the factor that turn a score into p.
@if(IS_GRADIENT)
fn statistics_of(row: u32) -> vec3f {
    @if(BY_KEYS) return vec3f(fused::statistic(row, 0u), fused::statistic(row, 1u), fused::statistic(row, 2u));
    @else return vec3f(fused::statistic(row, 0u));
}

// A score can pass its shift only by rounding, which may be coarse if a large mask was added.
//
// If it `is_careful`, a hidden pair has no probability even where its query is not finite. The matrix units leave that
// case to `attention_rows.wgsl`.
@if(BY_KEYS)
fn probabilities(scores: vec4f, shifts: vec4f, factors: vec4f, is_careful: bool) -> vec4f {
    if !is_careful { return exp(min(scores - shifts, vec4f(1.0))) * factors; }
    let is_hidden = (bitcast<vec4u>(scores) == vec4u(hidden_bits(SIGN_BIT | INFINITY_BITS))) | (factors == vec4f());
    return select(exp(clamp(scores - shifts, vec4f(-104.0), vec4f(1.0))) * factors, vec4f(), is_hidden);
}

// p (t - m), times the slope of the soft cap. If it `is_careful`, a pair without probability has no weight, whatever
// its t is.
@if(PRODUCTS == 2u)
fn gradient_weights(p: vec4f, products: vec4f, t: vec4f, m: vec4f, is_careful: bool) -> vec4f {
    var weights = p * (t - m);
    @unroll for (var i = 0u; i < 4u && IS_CAPPED; i++) {
        let share = capped(products[i] * from_bits(size::scale)) / from_bits(size::cap);
        weights[i] *= 1.0 - share * share;
    }
    return select(weights, vec4f(), vec4(is_careful) & (p == vec4f()));
}

// Stores the columns of a `quad` of the tile's slice of the result, if they exist. They share the work on their row.
fn store_quad(tile: Tile, own: u32, quad: u32, sums: vec4f, softmax: Softmax) {
    let first = 4u * (tile.first_column / 4u + quad);
    if own >= own_count() || quad >= WIDTH / 4u || first >= RESULT_DIM { return; }
    @unroll for (var i = 0u; i < 4u; i++) {
        if RESULT_DIM % 4u == 0u || first + i < RESULT_DIM {
            @if(BY_KEYS) fused::store(tile.number * size::keys + own, tile.split, first + i, sums[i]);
            @else store_sum(query_row(tile, own), tile.split, first + i, sums[i], softmax);
        }
    }
}
