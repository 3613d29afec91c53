// Merges the parts that `attention_split.wgsl` made of each row, each weighted by how its largest score compares.
//
// A workgroup takes a row and a thread one feature. The host guarantees at most 128 splits.

var<workgroup> largest: array<f32, 128>;
var<workgroup> totals: array<f32, 128>;
var<workgroup> factors: array<f32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = {{ first }} + group.x;
    let own = load(row, min(thread, {{ splits - 1 }}u), {{ value_dim }}u);
    largest[thread] = own;
    totals[thread] = load(row, min(thread, {{ splits - 1 }}u), {{ value_dim + 1 }}u);
    workgroupBarrier();
    var overall = LOWEST;
{% for split in range(splits) %}
    overall = max(overall, largest[{{ split }}]);
{% endfor %}
    factors[thread] = ieee_exp(own - overall);
    workgroupBarrier();
    for (var d = thread; d < {{ value_dim }}u; d += 128u) {
        var sum = vec2f();
{% for split in range(splits) %}
        sum += factors[{{ split }}] * vec2f(load(row, {{ split }}u, d), totals[{{ split }}]);
{% endfor %}
        store(row, d, weighted_mean(sum.x, sum.y));
    }
}
