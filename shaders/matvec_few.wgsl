// store(row, column, dot(left[row], w[column])) in integers, for a few rows and quantized weights, or twins of them.
//
// Matrix units would need every weight unpacked into workgroup memory, which takes longer than these few products.
// A workgroup takes a band of 8 rows, of which the last may be NONE, and a strip of columns. A routed product lists each
// band's rows and its expert in a table. The workgroup makes a slab of its rows ready in workgroup memory, and then goes
// over the strip in a few passes, with no barrier. In a pass, a team of 8 threads has `share` columns of each matrix. At
// each step a thread unpacks one chunk of each column, and uses it for all the rows.
//
// The host guarantees that subgroups have exactly `lanes` threads, at least 8, and that a row is a whole number of chunks.

{% from "bytes.wgsl" import integer_functions %}
{% from "decode.wgsl" import operand %}
{% from "staging.wgsl" import staging %}
{% set teams = threads // 8 %}
{% set chunks = 8 * slab %}
{% set pieces = chunks * 4 * weights[0].quads // piece %}
{% set rounds = (8 * pieces + threads - 1) // threads %}
{% set pitch = 8 * chunks + 2 %}
const NONE = 0xffffffffu;
var<workgroup> staged: array<vec4u, {{ pitch * weights[0].quads // 2 }}>;
var<workgroup> staged_terms: array<vec2f, {{ 8 * chunks }}>;

{{ operand("left", left) }}
{% for w in matrices %}
{{ operand(w, weights[loop.index0]) }}
{% endfor %}
{{ integer_functions() }}
{{ staging("x", {"weights": weights, "matrices": matrices, "piece": piece, "integers": true, "chunks": 8 * chunks, "pitch": pitch}) }}

{% macro fetch(pass_number, step) %}
{% set c = step ~ " * 8u + member" %}
{% for j in range(share) %}
{% set column = "first_column + (" ~ pass_number ~ " * " ~ share ~ "u + " ~ j ~ "u) * " ~ teams ~ "u" %}
{% for w in matrices %}
        {{ w }}_next{{ j }} = {{ w }}_fetch(base + {{ "min(" ~ column ~ ", " ~ n ~ " - 1u)" if has_short_pass else column }}, {{ "min(" ~ c ~ ", " ~ weights[0].chunks ~ " - 1u)" if has_short_step else c }});
{% endfor %}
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
    let unit = {{ first }} + group.x;
    let strip = unit % {{ strips }} * {{ passes * share * teams }}u;
{% if tiles %}
    // The first bands of all tiles come first. The others are short or empty, and so fill the gaps at the end.
    let tile = unit / {{ strips }} % {{ tiles }};
    let base = table(tile, 0u) * {{ n }};
    let row = table(tile, 1u + unit / {{ strips }} / {{ tiles }} * 8u + member);
{% else %}
    let base = 0u;
    let place = unit / {{ strips }} * 8u + member;
    let row = select(NONE, place, place < {{ m }});
{% endif %}
    let count = countOneBits(subgroupBallot(row != NONE).x & 0xffu);
    if count == 0u { return; }

    let first_column = strip + thread / 8u;
    let own_passes = min({{ passes }}u, ({{ n }} - strip + {{ share * teams - 1 }}u) / {{ share * teams }}u);
    // Lane `i` has the source of row `i`.
    let source = {{ "source_of" if tiles else "" }}(subgroupShuffle(row, min(lane, count - 1u)));
{% for w in matrices %}
{% for j in range(share) %}
    var {{ w }}_next{{ j }}: {{ w }}_chunk;
{% if slabs > 1 %}
    var {{ w }}_totals{{ j }}: array<f32, {{ passes }}>;
{% endif %}
{% endfor %}
{% endfor %}
{{ fetch("0u", "0u") }}

    for (var start = 0u; start < {{ steps }}; start += {{ slab }}u) {
{% for round in range(rounds) %}
        let vector{{ round }} = ({{ round * threads }}u + thread) / {{ pieces }}u;
        let eight{{ round }} = start * {{ 4 * weights[0].quads }}u + ({{ round * threads }}u + thread) % {{ pieces }}u * {{ piece // 8 }}u;
        let source{{ round }} = subgroupShuffle(source, min(vector{{ round }}, 7u));
{% for eight in range(piece // 8) %}
        let values{{ round }}_{{ eight }} = left_fetch(source{{ round }}, min(eight{{ round }} + {{ eight }}u, {{ left.chunks }} - 1u));
{% endfor %}
{% endfor %}
        workgroupBarrier();
{% for round in range(rounds) %}
        if vector{{ round }} < count {
            x_stage({{ round * threads }}u + thread, array(
{% for q in range(piece // 4) %}
                select(vec4f(), left_values(values{{ round }}_{{ q // 2 }}, 1.0)[{{ q % 2 }}], {{ "eight" ~ round ~ " < " ~ left.chunks if has_short_step else "true" }}),
{% endfor %}
            ));
        }
{% endfor %}
        workgroupBarrier();

        let end = min(start + {{ slab }}u, {{ steps }});
        for (var pass_number = 0u; pass_number < own_passes; pass_number++) {
{% for w in matrices %}
{% for j in range(share) %}
{% for i in range(8) %}
            var {{ w }}_sum{{ i }}_{{ j }} = 0.0;
{% endfor %}
{% endfor %}
{% endfor %}
            for (var step = start; step < end; step++) {
{% for w in matrices %}
{% for j in range(share) %}
                let {{ w }}_now{{ j }} = {{ w }}_next{{ j }};
{% endfor %}
{% endfor %}
                let starts_over = step + 1u == end && pass_number + 1u < own_passes;
                let next_step = select(step + 1u, start, starts_over);
                let next_pass = select(select(pass_number, 0u, step + 1u == end), pass_number + 1u, starts_over);
                if next_step < {{ steps }} {
{{ fetch("next_pass", "next_step") }}
                }
{% for i in range(8) %}
                {{ "" if loop.first else "if count > " ~ i ~ "u " }}{
                    let x = x_load({{ i * chunks }}u + (step - start) * 8u + member);
{% for w in matrices %}
{% for j in range(share) %}
                    {{ w }}_sum{{ i }}_{{ j }} = {{ w }}_staged_add({{ w }}_sum{{ i }}_{{ j }}, {{ w }}_now{{ j }}, x);
{% endfor %}
{% endfor %}
{% endfor %}
                {{ "}" * 8 }}
            }

            // Three times, each thread hands half of its sums to a partner. That leaves it with the totals of one row.
{% for j in range(share) %}
{% for w in matrices %}
{% for gap in [4, 2, 1] %}
{% for i in range(gap) %}
{% set low, high, is_upper = w ~ "_sum" ~ i ~ "_" ~ j, w ~ "_sum" ~ (i + gap) ~ "_" ~ j, "(member & " ~ gap ~ "u) != 0u" %}
            {{ low }} = select({{ low }}, {{ high }}, {{ is_upper }}) + subgroupShuffleXor(select({{ high }}, {{ low }}, {{ is_upper }}), {{ gap }}u);
{% endfor %}
{% endfor %}
{% if slabs > 1 %}
            {{ w }}_sum0_{{ j }} += {{ w }}_totals{{ j }}[pass_number];
            {{ w }}_totals{{ j }}[pass_number] = {{ w }}_sum0_{{ j }};
{% endif %}
{% endfor %}
{% endfor %}
{% for j in range(share) %}
            let column{{ j }} = first_column + (pass_number * {{ share }}u + {{ j }}u) * {{ teams }}u;
            if end == {{ steps }} && row != NONE && column{{ j }} < {{ n }} { store(row, column{{ j }}{% for w in matrices %}, {{ w }}_sum0_{{ j }}{% endfor %}); }
{% endfor %}
        }
    }
}
