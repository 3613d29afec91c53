// Reduces each row in one or more stages, then stores results for the row or for each of its elements. A stage can
// use the totals of those before it, so a softmax or a norm is one kernel.
//
// A team of threads shares a row, and a workgroup holds several teams. Neighbouring threads take neighbouring
// elements: of one row if rows are contiguous, and of neighbouring rows if not. Teams past the last row repeat it
// and store nothing, so that every thread reaches every barrier. If subgroups are known to have `lanes` threads, a
// contiguous row's totals are exchanged within them first.

{% set teams = threads // team %}
{% set spacing = 1 if contiguous else teams %}
{% set leaders = [team, 16 if team <= 256 else 32] | min %}
{% set room = threads // (lanes or 1) %}
{% if team > (lanes or 1) %}
// Stages take turns with the two halves, so one may begin while slower threads still read the totals of the last.
var<workgroup> partial: array<u32, {{ room * ([stages | length, 2] | min) }}>;
{% endif %}
{% for stage in stages %}
var<private> total{{ loop.index0 }}: {{ stage.register }};
{% if team > (lanes or 1) %}
fn put{{ loop.index0 }}(at: u32, x: {{ stage.register }}) { partial[{{ loop.index0 % 2 * room }}u + at] = bitcast<u32>(x); }
fn get{{ loop.index0 }}(at: u32) -> {{ stage.register }} { return bitcast<{{ stage.register }}>(partial[{{ loop.index0 % 2 * room }}u + at]); }
{% endif %}
fn combine{{ loop.index0 }}(a: {{ stage.register }}, b: {{ stage.register }}) -> {{ stage.register }} { return {{ stage.combine }}; }
{% endfor %}

{# Gives each of `count` neighbouring lanes the total of them all. #}
{% macro exchange(s, count) %}
{% for gap in [1, 2, 4, 8, 16, 32, 64] if gap < count %}
        total = combine{{ s }}(total, subgroupShuffleXor(total, {{ gap }}u));
{% endfor %}
{% endmacro %}

@compute @workgroup_size({{ threads }})
{% if lanes %}
fn main(@builtin(workgroup_id) group: vec3u, @builtin(subgroup_id) subgroup: u32, @builtin(subgroup_invocation_id) lane: u32) {
    let thread = subgroup * {{ lanes }}u + lane;
{% else %}
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
{% endif %}
    let member = thread / {{ spacing }}u % {{ team }}u;
    let own_row = {{ first }} + group.x * {{ teams }}u + {{ "thread / " ~ team if contiguous else "thread % " ~ teams }}u;
    let row = min(own_row, {{ end }} - 1u);
    let len = row_length(row);
{% for stage in stages %}
{% set s = loop.index0 %}
    {
        var total = {{ stage.identity }};
        var k = member;
{% if unroll > 1 %}
        for (; k + {{ (unroll - 1) * team }}u < len; k += {{ unroll * team }}u) {
{% for u in range(unroll) %}
            let x{{ u }} = load{{ s }}(row, k + {{ u * team }}u);
{% endfor %}
{% for u in range(0, unroll, 2) %}
            total = combine{{ s }}(total, combine{{ s }}(x{{ u }}, x{{ u + 1 }}));
{% endfor %}
        }
{% endif %}
        for (; k < len; k += {{ team }}u) { total = combine{{ s }}(total, load{{ s }}(row, k)); }
{% if lanes %}
        // Threads that took different ways through the loads may not have met again without this.
        workgroupBarrier();
{{ exchange(s, [team, lanes] | min) }}
{% if team > lanes %}
{% set parts = team // lanes %}
        if lane == 0u { put{{ s }}(subgroup, total); }
        workgroupBarrier();
        let own = subgroup / {{ parts }}u * {{ parts }}u + lane % {{ parts }}u;
        total = get{{ s }}(own);
{% for other in range(lanes, parts, lanes) %}
        total = combine{{ s }}(total, get{{ s }}(own + {{ other }}u));
{% endfor %}
{{ exchange(s, [parts, lanes] | min) }}
{% endif %}
{% elif team > 1 %}
        put{{ s }}(thread, total);
        workgroupBarrier();
{% if team > leaders %}
        if member < {{ leaders }}u {
{% for other in range(leaders, team, leaders) %}
            total = combine{{ s }}(total, get{{ s }}(thread + {{ other * spacing }}u));
{% endfor %}
            put{{ s }}(thread, total);
        }
        workgroupBarrier();
{% endif %}
{% if loop.last and not per_element %}
        if member != 0u { return; }
{% endif %}
        let leader = thread - member * {{ spacing }}u;
        total = get{{ s }}(leader);
{% for other in range(1, leaders) %}
        total = combine{{ s }}(total, get{{ s }}(leader + {{ other * spacing }}u));
{% endfor %}
{% endif %}
        total{{ s }} = {{ stage.finished }};
    }
{% endfor %}
    if own_row != row { return; }
{% if per_element %}
    var k = member;
{% if unroll > 1 %}
    for (; k + {{ (unroll - 1) * team }}u < len; k += {{ unroll * team }}u) {
{% for u in range(unroll) %}
        store(row, k + {{ u * team }}u);
{% endfor %}
    }
{% endif %}
    for (; k < len; k += {{ team }}u) { store(row, k); }
{% else %}
    if member == 0u { store(row); }
{% endif %}
}
