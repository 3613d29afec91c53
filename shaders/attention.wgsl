// Softmax attention, without storing the scores.
//
// A workgroup takes one query of one head, and walks its keys a tile at a time. First each thread scores one key;
// then each thread adds the tile's weighted values to its own features. The running sums are rescaled whenever the
// largest score grows. The host guarantees that `valid_keys()` is within the keys that are stored.

{% set features = (value_dim + threads - 1) // threads %}
var<workgroup> own_query: array<f32, {{ dim }}>;
var<workgroup> scores: array<f32, {{ threads }}>;
var<workgroup> weights: array<f32, {{ threads }}>;

const LOWEST = -3.0e38;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = {{ first }} + group.x;
    let position = row % {{ queries }};
    let kv_head = row / {{ queries }} / {{ group_size }};
    let valid = valid_keys();
    let visible = {{ "max(valid + position + 1u, " ~ queries ~ ") - " ~ queries if causal else "valid" }};
    for (var d = thread; d < {{ dim }}u; d += {{ threads }}u) { own_query[d] = query(row, d) * from_bits({{ scale }}); }
    workgroupBarrier();

    var largest = LOWEST;
    var total = 0.0;
    var sums = array<f32, {{ features }}>();
    for (var start = 0u; start < visible; start += {{ threads }}u) {
        let count = min(visible - start, {{ threads }}u);
        var score = LOWEST;
        if thread < count {
            score = {{ "mask(row, start + thread)" if masked else "0.0" }};
            for (var d = 0u; d < {{ dim }}u; d += {{ step }}u) {
{% for i in range(step) %}
                score += own_query[d + {{ i }}u] * key(kv_head, start + thread, d + {{ i }}u);
{% endfor %}
            }
        }
        scores[thread] = score;
        workgroupBarrier();
        let before = largest;
{% for i in range(threads) %}
        largest = max(largest, scores[{{ i }}]);
{% endfor %}
        weights[thread] = select(0.0, ieee_exp(score - largest), thread < count);
        workgroupBarrier();
        let shrink = ieee_exp(before - largest);
        total *= shrink;
        for (var f = 0u; f < {{ features }}u; f++) {
            let d = min(f * {{ threads }}u + thread, {{ value_dim - 1 }}u);
            var sum = sums[f] * shrink;
            for (var j = 0u; j < count; j += 8u) {
{% for i in range(8) %}
                sum += weights[j + {{ i }}u] * value(kv_head, start + min(j + {{ i }}u, count - 1u), d);
                total += select(0.0, weights[j + {{ i }}u], f == 0u);
{% endfor %}
            }
            sums[f] = sum;
        }
    }
    for (var f = 0u; f < {{ features }}u; f++) {
        let d = f * {{ threads }}u + thread;
        if d < {{ value_dim }}u { store(row, d, ieee_divide(sums[f], total)); }
    }
}
