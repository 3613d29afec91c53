// Vectors times a matrix whose rows are the terms of the sum: out[v] is the sum over k of x[v, k] * w[k].
//
// A workgroup takes one vector, a narrow band of columns and a part of the rows, usually all of them. In each round, a
// thread tests a few rows, and those that are kept go into a list in a fixed order. So the sum is the same on every run,
// and the other rows are not read. A team has one thread for each chunk of the band, and takes a share of the list.

{% from "decode.wgsl" import operand %}
{% set teams = threads // band %}
{% set capacity = 4 * threads %}
{% set groups = threads // 32 %}
{% set eighth = threads // 8 %}
{{ operand("weights", weights) }}

// First the listed rows and then their factors. At the end, eight sums of each thread.
var<workgroup> room: array<u32, {{ 8 * threads }}>;
{% if masked %}
// The rows kept by each thread, in padded groups of 32, and then those kept before it in its group.
var<workgroup> counts: array<u32, {{ 33 * groups }}>;
var<workgroup> group_counts: array<u32, {{ groups }}>;
// The rows kept before each group, and by all.
var<workgroup> starts: array<u32, {{ groups + 1 }}>;
{% endif %}

fn sum_at(at: u32) -> f32 { return from_bits(room[at]); }

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let unit = {{ first }} + group.x;
    let first_chunk = unit % {{ bands }} * {{ band }}u;
    let vector = unit / {{ bands }} % {{ m }};
    let part = unit / {{ bands }} / {{ m }};
    let end = min((part + 1u) * {{ part_rows }}, {{ k }});
    let c = min(first_chunk + thread % {{ band }}u, {{ weights.chunks }} - 1u);

    var sum = weights_sum();
    for (var start = part * {{ part_rows }}; start < end; start += {{ tests * threads }}u) {
{% for t in range(tests) %}
        let row{{ t }} = start + {{ t * threads }}u + thread;
        let factor{{ t }} = factor(vector, min(row{{ t }}, end - 1u));
        let keeps{{ t }} = (row{{ t }} < end){{ " & keep(vector, min(row" ~ t ~ ", end - 1u))" if masked else "" }};
{% endfor %}
{% if masked %}
        counts[thread + thread / 32u] = {% for t in range(tests) %}{{ "" if loop.first else " + " }}u32(keeps{{ t }}){% endfor %};
        workgroupBarrier();
        if thread < {{ groups }}u {
            var before = 0u;
{% for i in range(32) %}
            let count{{ i }} = counts[33u * thread + {{ i }}u];
            counts[33u * thread + {{ i }}u] = before;
            before += count{{ i }};
{% endfor %}
            group_counts[thread] = before;
        }
        workgroupBarrier();
        if thread <= {{ groups }}u {
            starts[thread] = {% for g in range(groups) %}{{ "" if loop.first else " + " }}select(0u, group_counts[{{ g }}], {{ g }}u < thread){% endfor %};
        }
        let count = workgroupUniformLoad(&starts[{{ groups }}]);
        let first_place = starts[thread / 32u] + counts[thread + thread / 32u];
{% else %}
        let count = min(end - start, {{ tests * threads }}u);
{% endif %}

        for (var done = 0u; done < count; done += {{ capacity }}u) {
            var place = {{ "first_place" if masked else "thread" }} - done;
{% for t in range(tests) %}
            if keeps{{ t }} & (place < {{ capacity }}u) {
                room[place] = row{{ t }};
                room[{{ capacity }}u + place] = bitcast<u32>(factor{{ t }});
            }
            place += {{ "u32(keeps" ~ t ~ ")" if masked else threads ~ "u" }};
{% endfor %}
            workgroupBarrier();

            // Several rows are in flight at once. Past the end of the list, the first of them is loaded again.
            let listed = min(count - done, {{ capacity }}u);
            for (var i = thread / {{ band }}u; i < listed; i += {{ unroll * teams }}u) {
{% for u in range(unroll) %}
                let w{{ u }} = weights_fetch(room[select(i, i + {{ u * teams }}u, i + {{ u * teams }}u < listed)], c);
{% endfor %}
{% for u in range(unroll) %}
                if i + {{ u * teams }}u < listed { sum = weights_add(sum, w{{ u }}, sum_at({{ capacity + u * teams }}u + i)); }
{% endfor %}
            }
            workgroupBarrier();
        }
    }

    // The teams' sums are added up in two stages, eight columns of each chunk at a time.
    let sums = weights_total(sum);
{% for pass in range(weights.quads // 2) %}
    {
{% for i in range(8) %}
        room[{{ i * threads }}u + thread] = bitcast<u32>(sums[{{ 2 * pass + i // 4 }}][{{ i % 4 }}]);
{% endfor %}
        workgroupBarrier();
        let at = thread / {{ eighth }}u * {{ threads }}u + thread % {{ eighth }}u;
        room[at] = bitcast<u32>({% for j in range(8) %}{{ "" if loop.first else " + " }}sum_at(at + {{ j * eighth }}u){% endfor %});
        workgroupBarrier();
        let column = (first_chunk + thread % {{ band }}u) * {{ 4 * weights.quads }}u + {{ 8 * pass }}u + thread / {{ band }}u;
        if thread < {{ 8 * band }}u && column < {{ n }} {
            let first = thread / {{ band }}u * {{ threads }}u + thread % {{ band }}u;
            store(part, vector, column, {% for j in range(0, eighth, band) %}{{ "" if loop.first else " + " }}sum_at(first + {{ j }}u){% endfor %});
        }
        workgroupBarrier();
    }
{% endfor %}
}
