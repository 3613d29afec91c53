// store(row, column, dot(left[row], w[column])) in integers, for a few rows and quantized weights, or twins of them.
//
// Matrix units would need every weight unpacked into workgroup memory, which takes longer than these few products.
// A workgroup takes a band of 8 rows, of which the last may be NONE, and a strip of columns. A routed product lists each
// band's rows and its expert in a table. The workgroup makes its rows ready in workgroup memory, a slab at a time. A team
// of threads has `share` columns of each matrix. At each step a thread unpacks one chunk of each column, and uses it for
// all the rows.
//
// The host guarantees that subgroups have exactly `lanes` threads, at least 8, and that a row is a whole number of chunks.

{% from "bytes.wgsl" import integer_functions %}
{% from "decode.wgsl" import operand %}
{% from "staging.wgsl" import outlier_test, staging %}
{% set teams = threads // team %}
{# NVIDIA reads workgroup memory faster if neighbouring lanes want the same words, so they are in different teams. #}
{% set gap = [2, lanes // team] | min %}
{% set own_rows = 8 // team %}
{% set chunks = team * slab %}
{% set pieces = chunks * 4 * weights[0].quads // piece %}
{% set rounds = (8 * pieces + threads - 1) // threads %}
{% set pitch = 8 * chunks + 2 %}
const NONE = 0xffffffffu;
var<workgroup> staged: array<vec4u, {{ pitch * weights[0].quads // 2 }}>;
var<workgroup> staged_terms: array<vec2f, {{ 8 * chunks }}>;
// A bit for each slot whose row has outliers.
var<workgroup> slots_with_outliers: atomic<u32>;

{{ operand("left", left) }}
fn vector_at(source: u32, eight: u32) -> array<vec4f, 2> { return left_values(left_fetch(source, eight), 1.0); }
{% for w in matrices %}
{{ operand(w, weights[loop.index0]) }}
{% endfor %}
{{ integer_functions() }}
{{ staging("x", {"weights": weights, "matrices": matrices, "piece": piece, "integers": true, "sums_apart": true, "chunks": 8 * chunks, "pitch": pitch}) }}
{# Each subgroup watches the units of some slots, and each lane those of some chunks of a slab. #}
{% set watched_slots = range(0, 8, threads // lanes) %}
{% set watched_chunks = range(0, chunks, lanes) %}
{{ outlier_test("x", watched_chunks | length, outlier_gap, lanes) }}

{% macro fetch(step) %}
{% for j in range(share) %}
{% for w in matrices %}
            {{ w }}_next{{ j }} = {{ w }}_fetch(base + min(first_column + {{ j * teams }}u, {{ n }} - 1u), min({{ step }} * {{ team }}u + member, {{ weights[0].chunks }} - 1u));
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
    let slot = lane % 8u;
    let unit = {{ first }} + group.x;
{% if tiles %}
    // The first bands of all tiles come first. The others are short or empty, and so fill the gaps at the end.
    let tile = unit / {{ strips }} % {{ tiles }};
    let base = table(tile, 0u) * {{ n }};
    let listed = table(tile, 1u + unit / {{ strips }} / {{ tiles }} * 8u + slot);
{% else %}
    let base = 0u;
    let place = unit / {{ strips }} * 8u + slot;
    let listed = select(NONE, place, place < {{ m }});
{% endif %}
    let count = countOneBits(subgroupBallot(listed != NONE).x & 0xffu);
    if count == 0u { return; }
    // The rows after the first go into blocks of 1, 2 and 4 slots, each full or unused, so that few branches part them.
    let block = 1u << firstLeadingBit(slot | 1u);
    let taken = subgroupShuffle(listed, ((count - 1u) & (block - 1u)) + slot + 1u - block);
    let slot_row = select(NONE, taken, (slot == 0u) | (((count - 1u) & block) != 0u));
    let source = {{ "source_of" if tiles else "" }}(select(slot_row, subgroupShuffle(listed, 0u), slot_row == NONE));

    let member = thread / {{ gap }}u % {{ team }}u;
    let first_column = unit % {{ strips }} * {{ share * teams }}u + thread / {{ gap * team }}u * {{ gap }}u + thread % {{ gap }}u;
{% for w in matrices %}
{% for j in range(share) %}
    var {{ w }}_next{{ j }}: {{ w }}_chunk;
{% for i in range(8) %}
    var {{ w }}_sum{{ i }}_{{ j }} = 0.0;
{% endfor %}
{% endfor %}
{% endfor %}
{% for round in range(rounds) %}
    let source{{ round }} = subgroupShuffle(source, min(({{ round * threads }}u + thread) / {{ pieces }}u, 7u));
{% endfor %}
{{ fetch("0u") }}
    if thread == 0u { atomicStore(&slots_with_outliers, 0u); }
{% for first in watched_slots %}
    var units{{ first }} = array<u32, {{ watched_chunks | length }}>();
{% endfor %}

    for (var start = 0u; start < {{ steps }}; start += {{ slab }}u) {
{% for round in range(rounds) %}
        let eight{{ round }} = start * {{ team * weights[0].quads // 2 }}u + ({{ round * threads }}u + thread) % {{ pieces }}u * {{ piece // 8 }}u;
{% for eight in range(piece // 8) %}
        let values{{ round }}_{{ eight }} = left_fetch(source{{ round }}, min(eight{{ round }} + {{ eight }}u, {{ left.chunks }} - 1u));
{% endfor %}
{% endfor %}
        // Unused slots are made ready too. A branch would make each load wait for the one before.
        workgroupBarrier();
{% for round in range(rounds) %}
        x_stage({{ round * threads }}u + thread, array(
{% for q in range(piece // 4) %}
            select(vec4f(), left_values(values{{ round }}_{{ q // 2 }}, 1.0)[{{ q % 2 }}], {{ "eight" ~ round ~ " < " ~ left.chunks if has_short_step else "true" }}),
{% endfor %}
        ));
{% endfor %}
        workgroupBarrier();
{% for first in watched_slots %}
{% for c in watched_chunks %}
        let unit{{ first }}_{{ c }} = staged_terms[min({{ first }}u + subgroup, 7u) * {{ chunks }}u + min({{ c }}u + lane, {{ chunks - 1 }}u)].x;
        units{{ first }}[{{ loop.index0 }}] = max(units{{ first }}[{{ loop.index0 }}], select(0u, bitcast<u32>(unit{{ first }}_{{ c }}), {{ c }}u + lane < {{ chunks }}u));
{% endfor %}
{% endfor %}

        // In a `for` loop, NVIDIA's compiler puts the loads off to the end of each step.
        let end = min(start + {{ slab }}u, {{ steps }});
        var step = start;
        loop {
{% for w in matrices %}
{% for j in range(share) %}
            let {{ w }}_now{{ j }} = {{ w }}_next{{ j }};
{% endfor %}
{% endfor %}
{{ fetch("(step + 1u)") }}
{% for block in [[0], [1], [2, 3], [4, 5, 6, 7]] %}
            {{ "" if loop.first else "if ((count - 1u) & " ~ block[0] ~ "u) != 0u " }}{
{% for i in block %}
                let x{{ i }} = x_load({{ i * chunks }}u + (step - start) * {{ team }}u + member);
{% for w in matrices %}
{% for j in range(share) %}
                {{ w }}_sum{{ i }}_{{ j }} = {{ w }}_staged_add({{ w }}_sum{{ i }}_{{ j }}, {{ w }}_now{{ j }}, x{{ i }});
{% endfor %}
{% endfor %}
{% endfor %}
            }
{% endfor %}
            continuing {
                step++;
                break if step == end;
            }
        }
    }
{% for first in watched_slots %}
    if x_has_outliers(units{{ first }}) { atomicOr(&slots_with_outliers, 1u << min({{ first }}u + subgroup, 7u)); }
{% endfor %}
    workgroupBarrier();

    for (var slots = atomicLoad(&slots_with_outliers); slots != 0u; slots &= slots - 1u) {
        let own_slot = firstTrailingBit(slots);
        let vector = subgroupShuffle(source, own_slot);
        if subgroupShuffle(slot_row, own_slot) == NONE { continue; }
{% for w in matrices %}
{% for j in range(share) %}
        var {{ w }}_in_floats{{ j }} = 0.0;
        for (var step = 0u; step < {{ steps }}; step++) {
            let c = step * {{ team }}u + member;
            let dot = {{ w }}_dot_in_floats(base + min(first_column + {{ j * teams }}u, {{ n }} - 1u), min(c, {{ weights[0].chunks }} - 1u), vector);
            {{ w }}_in_floats{{ j }} += select(0.0, dot, c < {{ weights[0].chunks }});
        }
{% for i in range(8) %}
        {{ w }}_sum{{ i }}_{{ j }} = select({{ w }}_sum{{ i }}_{{ j }}, {{ w }}_in_floats{{ j }}, own_slot == {{ i }}u);
{% endfor %}
{% endfor %}
{% endfor %}
    }

    // Each thread hands half of its sums to a partner, again and again, until it has the totals of its own rows.
{% for j in range(share) %}
{% for w in matrices %}
{% for half in [4, 2, 1] if half >= own_rows %}
{% for i in range(half) %}
{% set low, high, is_upper = w ~ "_sum" ~ i ~ "_" ~ j, w ~ "_sum" ~ (i + half) ~ "_" ~ j, "(member & " ~ half // own_rows ~ "u) != 0u" %}
    {{ low }} = select({{ low }}, {{ high }}, {{ is_upper }}) + subgroupShuffleXor(select({{ high }}, {{ low }}, {{ is_upper }}), {{ gap * half // own_rows }}u);
{% endfor %}
{% endfor %}
{% endfor %}
{% endfor %}
{% for i in range(own_rows) %}
    let row{{ i }} = subgroupShuffle(slot_row, member * {{ own_rows }}u + {{ i }}u);
{% endfor %}
{% for j in range(share) %}
    let column{{ j }} = first_column + {{ j * teams }}u;
{% for i in range(own_rows) %}
    if row{{ i }} != NONE && column{{ j }} < {{ n }} { store(row{{ i }}, column{{ j }}{% for w in matrices %}, {{ w }}_sum{{ i }}_{{ j }}{% endfor %}); }
{% endfor %}
{% endfor %}
}
