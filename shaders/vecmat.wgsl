// Vectors times a matrix whose rows are the terms of the sum: out[v] is the sum over k of x[v, k] * w[k].
//
// A workgroup takes one vector, a band of columns and a slice of the rows. In each round, a thread tests a few rows, and
// those that are kept go into a list in a fixed order. So the sum is the same on every run, and the other rows are not
// read. A team has one thread for each chunk of the band, and takes a share of the list. The sums of `slices` workgroups
// are then added up in a fixed tree, and stored as one part. Products of the same vectors share a dispatch, as
// segments with workgroups of their own.
//
// Quantized weights are first summed with their biases apart, which is faster. If a thread finds that its sums are not
// finite, or far smaller than the terms that cancelled in them, the workgroup starts again and decodes each weight.
//
// The host guarantees that a band has no more columns than a workgroup has threads.

{% from "decode.wgsl" import operand %}
{% from "snippets.wgsl" import call_segment %}
{% set round = tests * threads %}
{% set eighth = threads // 8 %}

// The number and the factor of each listed row. At the end, eight sums of each thread.
var<workgroup> room: array<u32, {{ 2 * round }}>;
{% if masked %}
// The rows kept by each thread, and by each group of 16 threads.
var<workgroup> counts: array<u32, {{ threads }}>;
var<workgroup> group_counts: array<u32, {{ threads // 16 }}>;
{% endif %}
{% if segments | selectattr("weights.0.group_size") | list %}
var<workgroup> is_inaccurate: atomic<u32>;
{% endif %}

fn sum_at(at: u32) -> f32 { return from_bits(room[at]); }

{# Past the end, the first of the rows in flight is loaded again. A branch would make each load wait for the one before. #}
{% macro fetch(w, teams, first) %}
{% for u in range(unroll) %}
            next{{ u }} = {{ w }}_fetch(room[2u * select({{ first }}, {{ first }} + {{ u * teams }}u, {{ first }} + {{ u * teams }}u < count)], c);
{% endfor %}
{% endmacro %}

{% for s in segments %}
{% set w, weights, band, bands = s.matrices[0], s.weights[0], s.band, s.bands %}
{% set teams = threads // band %}
{{ operand(w, weights) }}

fn segment{{ s.id }}(unit: u32, number: u32, thread: u32) {
    let first_chunk = unit % {{ bands }} * {{ band }}u;
    let vector = unit / {{ bands }} % {{ m }};
    let part = unit / {{ bands }} / {{ m }};
    let slice = number % {{ slices }}u;
    let first_row = (part * {{ slices }}u + slice) * {{ slice_rows }};
    let end = min(first_row + {{ slice_rows }}, {{ k }});
    let c = min(first_chunk + thread % {{ band }}u, {{ weights.chunks }} - 1u);

    var sums = {{ w }}_floats();
{% if weights.group_size %}
    var biases = {{ w }}_biases();
    var is_careful = false;
    if thread == 0u { atomicStore(&is_inaccurate, 0u); }
{% endif %}
    var start = first_row;
    while start < end {
        let tested = start + {{ tests }}u * thread;
{% for i in range(0, tests, run) %}
        let terms{{ i }} = terms{{ s.id }}_of(vector, min(tested + {{ i }}u, end - 1u) / {{ run }}u);
{% endfor %}
{% for i in range(tests) %}
        let term{{ i }} = terms{{ i // run * run }}[{{ i % run }}];
        let is_kept{{ i }} = (tested + {{ i }}u < end) & (term{{ i }}.y != 0u);
{% endfor %}
{% if masked %}
        let kept = {% for i in range(tests) %}{{ "" if loop.first else " + " }}u32(is_kept{{ i }}){% endfor %};
        counts[thread] = kept;
        workgroupBarrier();
        var place = {% for i in range(15) %}{{ "" if loop.first else " + " }}select(0u, counts[thread / 16u * 16u + {{ i }}u], {{ i }}u < thread % 16u){% endfor %};
        if thread % 16u == 15u { group_counts[thread / 16u] = place + kept; }
        workgroupBarrier();
        var count = 0u;
{% for g in range(threads // 16) %}
        place += select(0u, group_counts[{{ g }}], {{ g }}u < thread / 16u);
        count += group_counts[{{ g }}];
{% endfor %}
{% else %}
        var place = {{ tests }}u * thread;
        let count = min(end - start, {{ round }}u);
{% endif %}
{% for i in range(tests) %}
        if is_kept{{ i }} {
            room[2u * place] = tested + {{ i }}u;
            room[2u * place + 1u] = term{{ i }}.x;
            place++;
        }
{% endfor %}
        workgroupBarrier();

{% for u in range(unroll) %}
        var next{{ u }}: {{ w }}_chunk;
{% endfor %}
        var i = thread / {{ band }}u;
{% if weights.group_size %}
        for (; is_careful && i < count; i += {{ teams }}u) {
            sums = {{ w }}_add(sums, {{ w }}_fetch(room[2u * i], c), sum_at(2u * i + 1u));
        }
{% endif %}
        if i < count {
{{ fetch(w, teams, "i") }}
        }
        for (; i < count; i += {{ unroll * teams }}u) {
{% for u in range(unroll) %}
            let now{{ u }} = next{{ u }};
{% endfor %}
            let later = i + {{ unroll * teams }}u;
            if later < count {
{{ fetch(w, teams, "later") }}
            }
{% for u in range(unroll) %}
            if i + {{ u * teams }}u < count { sums = {{ w }}_add{{ "_apart(sums, &biases" if weights.group_size else "(sums" }}, now{{ u }}, sum_at(2u * (i + {{ u * teams }}u) + 1u)); }
{% endfor %}
        }
        start += {{ round }}u;
{% if weights.group_size %}
        if start >= end && !is_careful {
            sums = {{ w }}_join(sums, biases);
            let size = dot({% for q in range(weights.quads) %}{{ "" if loop.first else " + " }}abs(sums[{{ q }}]){% endfor %}, vec4f(1.0));
            if !is_finite(size) || biases.peak > magnitude(size * 0x1p6f) { atomicStore(&is_inaccurate, 1u); }
            if workgroupUniformLoad(&is_inaccurate) == 0u { break; }
            is_careful = true;
            sums = {{ w }}_floats();
            start = first_row;
        }
{% endif %}
        workgroupBarrier();
    }

    // The teams' sums are added up in two stages, eight columns of each chunk at a time. Each thread keeps one column.
    let own = thread / {{ band }}u;
    var total = 0u;
{% for pass in range(weights.quads // 2) %}
    {
{% if not loop.first %}
        workgroupBarrier();
{% endif %}
{% for i in range(8) %}
        room[{{ i * threads }}u + thread] = bitcast<u32>(sums[{{ 2 * pass + i // 4 }}][{{ i % 4 }}]);
{% endfor %}
        workgroupBarrier();
        let at = thread / {{ eighth }}u * {{ threads }}u + thread % {{ eighth }}u;
        room[at] = bitcast<u32>({% for j in range(8) %}{{ "" if loop.first else " + " }}sum_at(at + {{ j * eighth }}u){% endfor %});
        workgroupBarrier();
        if own / 8u == {{ pass }}u {
            let first = own % 8u * {{ threads }}u + thread % {{ band }}u;
            total = bitcast<u32>({% for j in range(0, eighth, band) %}{{ "" if loop.first else " + " }}sum_at(first + {{ j }}u){% endfor %});
        }
    }
{% endfor %}
    let column = (first_chunk + thread % {{ band }}u) * {{ 4 * weights.quads }}u + own;
    if own >= {{ 4 * weights.quads }}u || column >= {{ s.n }} { return; }
{% if slices > 1 %}
    // At each fork of the tree, the second to arrive goes on. Both would get the same sum. Only a NaN is all ones.
    for (var fork = ({{ slices }}u + slice) / 2u; fork > 0u; fork /= 2u) {
        let other = meet((number - slice + fork) * {{ threads }}u + thread, max(~total, 1u));
        if other == 0u { return; }
        total = bitcast<u32>(from_bits(total) + from_bits(~other));
    }
{% endif %}
    store{{ s.id }}(part, vector, column, from_bits(total));
}
{% endfor %}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
{{ call_segment("group.x, thread", slices) }}
}
