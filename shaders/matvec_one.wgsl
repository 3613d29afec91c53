// One vector times the rows of a matrix: store(v, row, dot(x[v], w[row])), in f32.
//
// A workgroup first makes the vector ready in workgroup memory, while its first weights are on their way. If the vector
// is the result of a norm, every workgroup works that out for itself, in `stages`, which saves a dispatch. Then each
// subgroup works through its `share` of whole rows, `rows` at a time, with `unroll` chunks of each in flight in a lane.
//
// The host guarantees that subgroups have exactly `lanes` threads, that a share is at most that or 32, and that a row is
// a whole number of chunks. Segments, twins, masks and routing are as in `matvec.wgsl`.

{% from "bytes.wgsl" import integer_functions %}
{% from "decode.wgsl" import operand %}
{% from "snippets.wgsl" import call_segment %}
{% from "staging.wgsl" import outlier_test, staging %}
{% set subgroups = threads // lanes %}
var<workgroup> staged: array<vec4u, {{ most_staged }}>;
var<workgroup> staged_terms: array<vec2f, {{ most_chunks }}>;
var<workgroup> stage_sums: array<f32, {{ subgroups }}>;
{% if masked %}
// The rows that each subgroup found to be kept, and the workgroup's rows with those first.
var<workgroup> kept_counts: array<u32, {{ subgroups }}>;
var<workgroup> order: array<u32, {{ subgroups * most_share }}>;
{% endif %}
{% for stage in range(stages) %}
var<private> total{{ stage }}: f32;
{% endfor %}

{{ integer_functions() if integers else "" }}

{# Takes the next rows from those that are left. A masked product takes one at a time. #}
{% macro take_rows(s) %}
{% for r in range(s.rows) %}
        row{{ r }} = firstTrailingBit(left);
        left &= left - 1u;
{% endfor %}
{% endmacro %}

{# The row that has this place in the subgroup's share. #}
{% macro row_of(place) %}
{{ "order[" ~ place ~ " * " ~ subgroups ~ "u + subgroup]" if masked else "own_rows + " ~ place }}
{%- endmacro %}

{% macro fetch(s) %}
{% for r in range(s.rows) %}
{% for u in range(s.unroll) %}
{% for w in s.matrices %}
        {{ w }}_{{ u }}_{{ r }} = {{ w }}_fetch(base + min({{ row_of("row" ~ r) }}, {{ s.n }} - 1u), min(c + {{ u * lanes }}u, {{ s.chunks - 1 }}u));
{% endfor %}
{% endfor %}
{% endfor %}
{% endmacro %}

{# After a norm this is faster before the main loop, and otherwise after it, by up to a tenth on an H200. #}
{% macro test_for_outliers(s) %}
    let has_outliers = x{{ s.id }}_has_outliers(array(
{% for first in range(0, s.chunks, lanes) %}
        select(0u, bitcast<u32>(staged_terms[min({{ first }}u + lane, {{ s.chunks - 1 }}u)].x), {{ first }}u + lane < {{ s.chunks }}u),
{% endfor %}
    ));
{% endmacro %}

{% for s in segments %}
{% set x = "x" ~ s.id %}
{% set blocks = (s.chunks + s.unroll * lanes - 1) // (s.unroll * lanes) %}
{% set pieces = k // s.piece %}
{% for w in s.matrices %}
{{ operand(w, s.weights[loop.index0]) }}
{% endfor %}
{{ staging(x, s) }}
{{ outlier_test(x, (s.chunks + lanes - 1) // lanes, s.outlier_gap, lanes) if s.sums_apart else "" }}

fn segment{{ s.id }}(tile: u32, subgroup: u32, lane: u32) {
    let thread = subgroup * {{ lanes }}u + lane;
    let vector = {{ "tile / " ~ s.tiles if routed else "0u" }};
    let own_rows = ((tile - vector * {{ s.tiles }}) * {{ subgroups }}u + subgroup) * {{ s.share }};
    let source = {{ "source_of(vector)" if routed else "0u" }};
    let base = {{ "expert_of(vector) * " ~ s.n if routed else "0u" }};
    // One bit for each row of the share that is still to do.
    var left = 0xffffffffu >> (32u - {{ s.share }});
{% if masked %}
    let is_kept = keep{{ s.id }}(vector, min(own_rows + min(lane, {{ s.share }} - 1u), {{ s.n }} - 1u));
    // Kept rows are dealt out evenly, since a workgroup takes as long as its busiest subgroup.
    let kept_bits = subgroupBallot(is_kept).x & left;
    if lane == 0u { kept_counts[subgroup] = countOneBits(kept_bits); }
    workgroupBarrier();
    var all_kept = 0u;
    var kept_before = countOneBits(kept_bits & ((1u << lane) - 1u));
{% for other in range(subgroups) %}
    all_kept += kept_counts[{{ other }}];
    kept_before += select(0u, kept_counts[{{ other }}], {{ other }}u < subgroup);
{% endfor %}
    let skipped_before = subgroup * {{ s.share }} + lane - kept_before;
    if lane < {{ s.share }} { order[select(all_kept + skipped_before, kept_before, is_kept)] = own_rows + lane; }
    workgroupBarrier();
    left = subgroupBallot(lane * {{ subgroups }}u + subgroup < all_kept).x;
{% endif %}
    var goes_on = left != 0u;
    var c = lane;
{% for w in s.matrices %}
    var {{ w }}_result = 0.0;
{% endfor %}
{% for r in range(s.rows) %}
    var row{{ r }}: u32;
{% for w in s.matrices %}
    var {{ w }}_sum{{ r }} = 0.0;
{% for u in range(s.unroll) %}
    var {{ w }}_{{ u }}_{{ r }}: {{ w }}_chunk;
{% endfor %}
{% endfor %}
{% endfor %}
{{ take_rows(s) }}
    if goes_on {
{{ fetch(s) }}
    }

{% for stage in range(stages) %}
    {
        var sum = vec4f();
{% for round in range(0, k // 8, threads) %}
        let terms{{ round }} = terms{{ stage }}_of(min({{ round }}u + thread, {{ k // 8 - 1 }}u));
        if {{ round }}u + thread < {{ k // 8 }}u { sum += terms{{ round }}[0] + terms{{ round }}[1]; }
{% endfor %}
        workgroupBarrier();
        let in_subgroup = subgroupAdd((sum.x + sum.y) + (sum.z + sum.w));
        if lane == 0u { stage_sums[subgroup] = in_subgroup; }
        workgroupBarrier();
        var own = 0.0;
{% for other in range(0, subgroups, lanes) %}
        own += select(0.0, stage_sums[min({{ other }}u + lane, {{ subgroups - 1 }}u)], {{ other }}u + lane < {{ subgroups }}u);
{% endfor %}
        total{{ stage }} = subgroupAdd(own);
    }
{% endfor %}
    {
{% for round in range(0, pieces, threads) %}
        let piece{{ round }} = min({{ round }}u + thread, {{ pieces - 1 }}u);
{% for eight in range(s.piece // 8) %}
        let values{{ round }}_{{ eight }} = vector_at(source, piece{{ round }} * {{ s.piece // 8 }}u + {{ eight }}u);
{% endfor %}
{% endfor %}
        workgroupBarrier();
{% for round in range(0, pieces, threads) %}
        {{ x }}_stage({{ round }}u + thread, array({% for q in range(s.piece // 4) %}values{{ round }}_{{ q // 2 }}[{{ q % 2 }}], {% endfor %}));
{% endfor %}
    }
    workgroupBarrier();
{{ test_for_outliers(s) if s.sums_apart and stages > 0 else "" }}

    // The lanes of a subgroup never part here. Each keeps the result of the row that has its number.
    for (var trip = 1u; goes_on; trip++) {
        let now = c;
{% for r in range(s.rows) %}
        let keeps{{ r }} = lane == row{{ r }};
{% for u in range(s.unroll) %}
{% for w in s.matrices %}
        let {{ w }}_now{{ u }}_{{ r }} = {{ w }}_{{ u }}_{{ r }};
{% endfor %}
{% endfor %}
{% endfor %}
        let ends_rows = trip % {{ blocks }}u == 0u;
        c += {{ s.unroll * lanes }}u;
        if ends_rows {
            goes_on = {{ "false" if s.is_one_pass else "left != 0u" }};
            c = lane;
{{ take_rows(s) }}
        }
        if goes_on {
{{ fetch(s) }}
        }
{% for u in range(s.unroll) %}
{% set is_ragged = ((blocks - 1) * s.unroll + u + 1) * lanes > s.chunks %}
        let x{{ u }} = {{ x }}_load(min(now + {{ u * lanes }}u, {{ s.chunks - 1 }}u));
{% for r in range(s.rows) %}
{% for w in s.matrices %}
        {{ w }}_sum{{ r }} = select({{ w }}_sum{{ r }}, {{ w }}_staged_add({{ w }}_sum{{ r }}, {{ w }}_now{{ u }}_{{ r }}, x{{ u }}), {{ "now + " ~ u * lanes ~ "u < " ~ s.chunks ~ "u" if is_ragged else "true" }});
{% endfor %}
{% endfor %}
{% endfor %}
        if ends_rows {
{% for w in s.matrices %}
{% for r in range(s.rows) %}
            {{ w }}_result = select({{ w }}_result, subgroupAdd({{ w }}_sum{{ r }}), keeps{{ r }});
            {{ w }}_sum{{ r }} = 0.0;
{% endfor %}
{% endfor %}
        }
    }

{% if s.sums_apart %}
{% set steps = (s.chunks + lanes - 1) // lanes %}
{{ test_for_outliers(s) if stages == 0 else "" }}
    if has_outliers {
{% for w in s.matrices %}
        {{ w }}_result = 0.0;
{% endfor %}
        let own_row_count = {{ "(all_kept + " ~ (subgroups - 1) ~ "u - subgroup) / " ~ subgroups ~ "u" if masked else s.share }};
        // The count is hidden so that the driver does not unroll this loop, which seldom runs.
        for (var trip = 0u; trip < hidden_bits(own_row_count * {{ steps }}u); trip++) {
            let place = trip / {{ steps }}u;
            let row = base + min({{ row_of("place") }}, {{ s.n }} - 1u);
            let own = trip % {{ steps }}u * {{ lanes }}u + lane;
{% for w in s.matrices %}
            let {{ w }}_term = select(0.0, {{ w }}_dot_in_floats(row, min(own, {{ s.chunks - 1 }}u), source), own < {{ s.chunks }}u);
            {{ w }}_result += select(0.0, subgroupAdd({{ w }}_term), lane == place);
{% endfor %}
        }
    }
{% endif %}
    if lane >= {{ s.share }} { return; }
    let row = {{ row_of("lane") }};
    if row < {{ s.n }} { store{{ s.id }}(vector, row{% for w in s.matrices %}, {{ w }}_result{% endfor %}); }
}
{% endfor %}

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
{{ call_segment("subgroup, lane") }}
{% if kept %}
    // What later kernels need of the norm's work.
    let thread = subgroup * {{ lanes }}u + lane;
    for (var i = group.x * {{ threads }}u + thread; i < {{ kept }}; i += {{ workgroups }} * {{ threads }}u) { store_kept(i); }
{% endif %}
}
