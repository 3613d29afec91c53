// Vectors times a matrix whose rows are the terms of the sum: out[v] is the sum over k of x[v, k] * w[k].
//
// A workgroup takes one vector, a band of columns and a part of the rows, and stores a partial sum for a later kernel
// to add up. It lists the rows that it keeps, in order, so the sum is the same on every run and the other rows are not
// read. Each thread then adds up one chunk of columns over its team's share of the list.

{% from "decode.wgsl" import operand %}
{% set teams = threads // band %}
{% set width = 4 * weights.quads %}
{{ operand("weights", weights) }}

var<workgroup> kept: array<atomic<u32>, {{ threads // 32 }}>;
var<workgroup> listed_rows: array<u32, {{ threads }}>;
var<workgroup> listed_factors: array<f32, {{ threads }}>;
var<workgroup> partial: array<f32, {{ threads * (width + 1) }}>;

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let unit = {{ first }} + group.x;
    let first_chunk = unit % {{ bands }} * {{ band }}u;
    let vector = unit / {{ bands }} % {{ m }};
    let part = unit / {{ bands }} / {{ m }};
    let end = min((part + 1u) * {{ part_rows }}, {{ k }});
    let c = min(first_chunk + thread % {{ band }}u, {{ weights.chunks }} - 1u);

    var sum = weights_sum();
    for (var start = part * {{ part_rows }}; start < end; start += {{ threads }}u) {
        let row = min(start + thread, end - 1u);
        let keeps = start + thread < end{{ " && keep(vector, row)" if masked else "" }};
        let own_factor = factor(vector, row);
        if thread < {{ threads // 32 }}u { atomicStore(&kept[thread], 0u); }
        workgroupBarrier();
        if keeps { atomicOr(&kept[thread / 32u], 1u << (thread % 32u)); }
        workgroupBarrier();
        var count = 0u;
        var place = countOneBits(atomicLoad(&kept[thread / 32u]) & ((1u << (thread % 32u)) - 1u));
{% for word in range(threads // 32) %}
        place += select(0u, count, thread / 32u == {{ word }}u);
        count += countOneBits(atomicLoad(&kept[{{ word }}]));
{% endfor %}
        if keeps {
            listed_rows[place] = row;
            listed_factors[place] = own_factor;
        }
        workgroupBarrier();

        // Several rows are in flight at once. Past the end of the list, the first of them is loaded again.
        for (var i = thread / {{ band }}u; i < count; i += {{ unroll * teams }}u) {
{% for u in range(unroll) %}
            let w{{ u }} = weights_fetch(listed_rows[select(i, i + {{ u * teams }}u, i + {{ u * teams }}u < count)], c);
{% endfor %}
{% for u in range(unroll) %}
            if i + {{ u * teams }}u < count { sum = weights_add(sum, w{{ u }}, listed_factors[i + {{ u * teams }}u]); }
{% endfor %}
        }
    }

    let sums = weights_total(sum);
{% for i in range(width) %}
    partial[thread * {{ width + 1 }}u + {{ i }}u] = sums[{{ i // 4 }}][{{ i % 4 }}];
{% endfor %}
    workgroupBarrier();
    for (var i = thread; i < {{ band * width }}u; i += {{ threads }}u) {
        let column = first_chunk * {{ width }}u + i;
        let at = i + i / {{ width }}u;
        let total = {% for team in range(teams) %}{{ "" if loop.first else " + " }}partial[at + {{ team * band * (width + 1) }}u]{% endfor %};
        if column < {{ n }} { store(part, vector, column, total); }
    }
}
