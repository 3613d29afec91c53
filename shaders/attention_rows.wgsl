// The rows of a tile of `attention_tiles.wgsl`, one pair at a time and in f32. It is slow, and needs few registers.
//
// A subgroup shares each product. A lane adds up one chunk of the tile's columns, so the host guarantees that WIDTH is
// at most 8 times LANES.

fn pair_products(own_source: u32, other_source: u32, lane: u32) -> vec2f {
    var products: vec2f;
    @unroll for (var p = 0u; p < PRODUCTS; p++) {
        var sums = vec4f();
        for (var c = lane; c < select(KEY_CHUNKS, VALUE_CHUNKS, p == 1u); c += LANES) {
            let own_values = owns[p]::decode(owns[p]::fetch(own_source, c), 1.0);
            let other_values = others[p]::decode(others[p]::fetch(other_source, c), 1.0);
            sums += own_values[0] * other_values[0] + own_values[1] * other_values[1];
        }
        products[p] = subgroupAdd(dot(sums, vec4f(1.0)));
    }
    return products;
}

// Computes and stores OWN rows from `first` on.
fn rows_in_floats(tile: Tile, first: u32, lane: u32) {
    for (var own = first; own < min(first + OWN, own_count()); own++) {
        var softmax = no_scores();
        var sums: array<vec4f, 2>;
        let met = met_by(tile, own);
        for (var other = max(met.x, tile.start); other < met.y; other++) {
            let products = pair_products(own_row(tile, own), other_row(tile, other), lane);
            // The functions for four pairs are given one, and the others are hidden.
            let scores = only_partners(scores_of(products.xxxx, masks_of(tile, own, other)), 0u, vec2u(0u, 1u));
            @if(IS_GRADIENT) let of_query = statistics_of(select(own_row(tile, own), other_row(tile, other), BY_KEYS));
            @if(BY_KEYS) {
                var weights = probabilities(scores, of_query.yyyy, of_query.zzzz, true);
            } @else {
                let weighed = weigh(&softmax, scores, scores.x);
                sums = array(sums[0] * weighed.shrink, sums[1] * weighed.shrink);
                var weights = weighed.weights;
            }
            @if(PRODUCTS == 2u) weights = gradient_weights(weights, products.xxxx, products.yyyy, of_query.xxxx, true);
            let c = min(tile.first_column / 8u + lane, (RESULT_DIM - 1u) / 8u);
            let values = others[SUMMED]::decode(others[SUMMED]::fetch(other_row(tile, other), c), 1.0);
            sums = array(add_weighted(sums[0], weights.x, values[0]), add_weighted(sums[1], weights.x, values[1]));
        }
        for (var i = 0u; i < hidden_bits(2u); i++) { store_quad(tile, own, 2u * lane + i, sums[i], softmax); }
    }
}
