// store(row, column, dot(left[row], right[column])) in integers, for quantized experts that have a few rows each.
//
// Matrix units would need every weight unpacked into workgroup memory, which takes longer than these few products.
// A workgroup takes a band of 8 places in the table, of which the last may be NONE, and a strip of that expert's columns.
// A team of 8 threads has `share` columns. At each step a thread unpacks one chunk of each, and uses it for all the rows.
//
// The host guarantees that subgroups have exactly `lanes` threads, at least 8, and that a row is a whole number of chunks.

{% from "bytes.wgsl" import integer_functions %}
{% from "decode.wgsl" import operand %}
{% from "staging.wgsl" import staging %}
{% set teams = threads // 8 %}
{% set pieces = 32 * right.quads // piece %}
{% set rounds = (8 * pieces + threads - 1) // threads %}
const NONE = 0xffffffffu;
// 8 chunks of each of 8 rows, twice. The halves take turns, so that a step needs only one barrier.
var<workgroup> staged: array<vec4u, {{ 130 * right.quads // 2 }}>;
var<workgroup> staged_terms: array<vec2f, 128>;

{{ operand("left", left) }}
{{ operand("right", right) }}
{{ integer_functions() }}
{{ staging("x", {"weights": [right], "matrices": ["right"], "piece": piece, "integers": true, "chunks": 128, "pitch": 130}) }}

{% macro fetch(step) %}
{% for round in range(rounds) %}
{% for eight in range(piece // 8) %}
        values{{ round }}_{{ eight }} = left_fetch(source{{ round }}, min(({{ step }} * {{ pieces }}u + thread % {{ pieces }}u) * {{ piece // 8 }}u + {{ eight }}u, {{ left.chunks }} - 1u));
{% endfor %}
{% endfor %}
{% for j in range(share) %}
        next{{ j }} = right_fetch(column{{ j }}, min({{ step }} * 8u + member, {{ right.chunks }} - 1u));
{% endfor %}
{% endmacro %}

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let thread = subgroup * {{ lanes }}u + lane;
    let member = thread % 8u;
    let band = ({{ first }} + group.x) / {{ strips }};
    let first_column = ({{ first }} + group.x) % {{ strips }} * {{ teams * share }}u + thread / 8u;
    let expert = table(band / {{ bands }}u, 0u);
    let row = table(band / {{ bands }}u, 1u + band % {{ bands }}u * 8u + member);
    let count = countOneBits(subgroupBallot(row != NONE).x & 0xffu);
    if count == 0u { return; }

{% for round in range(rounds) %}
    let vector{{ round }} = ({{ round * threads }}u + thread) / {{ pieces }}u;
    let source{{ round }} = source_of(subgroupShuffle(row, min(vector{{ round }}, count - 1u)));
{% for eight in range(piece // 8) %}
    var values{{ round }}_{{ eight }}: left_chunk;
{% endfor %}
{% endfor %}
{% for j in range(share) %}
    let column{{ j }} = expert * {{ n }} + min(first_column + {{ j * teams }}u, {{ n }} - 1u);
    var next{{ j }}: right_chunk;
{% for i in range(8) %}
    var sum{{ i }}_{{ j }} = 0.0;
{% endfor %}
{% endfor %}
{{ fetch("0u") }}

    for (var step = 0u; step < {{ steps }}; step++) {
        let turn = step % 2u * 64u;
{% for round in range(rounds) %}
        if vector{{ round }} < count {
            let inside = {{ "(step * " ~ pieces ~ "u + thread % " ~ pieces ~ "u) * " ~ piece // 8 ~ "u < " ~ left.chunks if ragged else "true" }};
            x_stage(turn * {{ pieces // 8 }}u + {{ round * threads }}u + thread, array(
{% for q in range(piece // 4) %}
                select(vec4f(), left_values(values{{ round }}_{{ q // 2 }}, 1.0)[{{ q % 2 }}], inside),
{% endfor %}
            ));
        }
{% endfor %}
{% for j in range(share) %}
        let now{{ j }} = next{{ j }};
{% endfor %}
        if step + 1u < {{ steps }} {
{{ fetch("(step + 1u)") }}
        }
        workgroupBarrier();
{% for i in range(8) %}
        {{ "" if loop.first else "if count > " ~ i ~ "u " }}{
            let x = x_load(turn + {{ 8 * i }}u + member);
{% for j in range(share) %}
            sum{{ i }}_{{ j }} += right_staged_dot(now{{ j }}, x);
{% endfor %}
{% endfor %}
        {{ "}" * 8 }}
    }

    // Three times, each thread hands half of its sums to a partner. That leaves it with the totals of one row.
{% for gap in [4, 2, 1] %}
    let is_upper{{ gap }} = (member & {{ gap }}u) != 0u;
{% for j in range(share) %}
{% for i in range(gap) %}
{% set low, high = "sum" ~ i ~ "_" ~ j, "sum" ~ (i + gap) ~ "_" ~ j %}
    {{ low }} = select({{ low }}, {{ high }}, is_upper{{ gap }}) + subgroupShuffleXor(select({{ high }}, {{ low }}, is_upper{{ gap }}), {{ gap }}u);
{% endfor %}
{% endfor %}
{% endfor %}
{% for j in range(share) %}
    if row != NONE && first_column + {{ j * teams }}u < {{ n }} { store(row, first_column + {{ j * teams }}u, sum0_{{ j }}); }
{% endfor %}
}
