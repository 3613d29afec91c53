// Vectors times a matrix whose rows are the terms of the sum: out[v] is the sum over k of x[v, k] * w[k].
//
// A workgroup takes one vector, a narrow band of columns and a part of the rows, usually all of them. In each round, a
// thread tests a few rows, and those that are kept go into a list in a fixed order. So the sum is the same on every run,
// and the other rows are not read. A team has one thread for each chunk of the band, and takes a share of the list.

{% from "decode.wgsl" import operand %}
{% set teams = threads // band %}
{% set capacity = 8 * threads %}
{% set groups = threads // 32 %}
{% set eighth = threads // 8 %}
{{ operand("weights", weights) }}

// The listed rows. At the end, eight sums of each thread.
var<workgroup> room: array<u32, {{ capacity }}>;
{% if masked %}
// The rows kept by each thread, in padded groups of 32, and then those kept before it in its group.
var<workgroup> counts: array<u32, {{ 33 * groups }}>;
var<workgroup> group_counts: array<u32, {{ groups }}>;
// The rows kept before each group, and by all.
var<workgroup> starts: array<u32, {{ groups + 1 }}>;
{% endif %}

fn sum_at(at: u32) -> f32 { return from_bits(room[at]); }

{# Past the end, the first of the rows in flight is loaded again. A branch would make each load wait for the one before. #}
{% macro add_rows(count, row_at) %}
        for (var i = thread / {{ band }}u; i < {{ count }}; i += {{ unroll * teams }}u) {
{% for u in range(unroll) %}
            let exists{{ u }} = i + {{ u * teams }}u < {{ count }};
            let row{{ u }} = {{ row_at | replace("$", "select(i, i + " ~ u * teams ~ "u, exists" ~ u ~ ")") }};
            let w{{ u }} = weights_fetch(row{{ u }}, c);
            let x{{ u }} = factor(vector, row{{ u }});
{% endfor %}
{% for u in range(unroll) %}
            sum = weights_add(sum, w{{ u }}, x{{ u }}, exists{{ u }});
{% endfor %}
        }
{% endmacro %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let unit = {{ first }} + group.x;
    let first_chunk = unit % {{ bands }} * {{ band }}u;
    let vector = unit / {{ bands }} % {{ m }};
    let part = unit / {{ bands }} / {{ m }};
    let first_row = part * {{ part_rows }};
    let end = min(first_row + {{ part_rows }}, {{ k }});
    let c = min(first_chunk + thread % {{ band }}u, {{ weights.chunks }} - 1u);

    var sum = weights_sum();
{% if masked %}
    for (var start = first_row; start < end; start += {{ tests * threads }}u) {
        // One bit for each of this thread's rows that is kept and not yet listed.
        var kept = 0u;
{% for t in range(0, tests, run) %}
        let tested{{ t }} = start + {{ t * threads }}u + thread * {{ run }}u;
        kept |= (keeps(vector, min(tested{{ t }}, end - 1u) / {{ run }}u) & (u32(tested{{ t }} < end) * 255u)) << {{ t }}u;
{% endfor %}
        counts[thread + thread / 32u] = countOneBits(kept);
        workgroupBarrier();
        if thread < {{ groups }}u {
{% for i in range(32) %}
            let count{{ i }} = counts[33u * thread + {{ i }}u];
{% endfor %}
            var before = 0u;
{% for i in range(32) %}
            counts[33u * thread + {{ i }}u] = before;
            before += count{{ i }};
{% endfor %}
            group_counts[thread] = before;
        }
        workgroupBarrier();
        if thread <= {{ groups }}u {
            starts[thread] = {% for g in range(groups) %}{{ "" if loop.first else " + " }}group_counts[{{ g }}] * u32({{ g }}u < thread){% endfor %};
        }
        let count = workgroupUniformLoad(&starts[{{ groups }}]);
        var place = starts[thread / 32u] + counts[thread + thread / 32u];

        for (var done = 0u; done < count; done += {{ capacity }}u) {
            for (; kept != 0u && place < done + {{ capacity }}u; place++) {
                let bit = firstTrailingBit(kept);
                room[place - done] = start + (bit / {{ run }}u * {{ threads }}u + thread) * {{ run }}u + bit % {{ run }}u;
                kept &= kept - 1u;
            }
            workgroupBarrier();
            let listed = min(count - done, {{ capacity }}u);
{{ add_rows("listed", "room[$]") }}
            workgroupBarrier();
        }
    }
{% else %}
    let count = max(end, first_row) - first_row;
{{ add_rows("count", "first_row + $") }}
{% endif %}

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
