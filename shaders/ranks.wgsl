// Sorts each run of a row by counting, for each key, those that come before it. That is more work than merging, but it
// is spread over many workgroups and has two barriers.
//
// Runs are `run` long, a power of two, and the last of a row is padded. A workgroup ranks 32 keys, with 8 threads each.

{% from "snippets.wgsl" import locate_in_runs %}
{% set size = [run, 32] | max %}
var<workgroup> keys: array<u32, {{ size }}>;
var<workgroup> counts: array<u32, 256>;

{{ locate_in_runs() }}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let place = group.x * 32u + thread % 32u;
{% for round in range(0, size, 256) %}
    let at{{ round }} = locate((place & ~{{ size - 1 }}u) + {{ round }}u + thread);
    var key{{ round }} = 0xffffffffu;
    if {{ round }}u + thread < {{ size }}u && at{{ round }}.y < {{ len }} { key{{ round }} = load(at{{ round }}.x, at{{ round }}.y); }
{% endfor %}
{% for round in range(0, size, 256) %}
    if {{ round }}u + thread < {{ size }}u { keys[{{ round }}u + thread] = key{{ round }}; }
{% endfor %}
    workgroupBarrier();

    // Positions break ties, so the sort is stable.
    let own = place % {{ size }}u;
    let key = keys[own];
    let start = own & ~{{ run - 1 }}u;
    var count = 0u;
    for (var i = start + thread / 32u * {{ step }}u; i < start + {{ run }}u; i += {{ 8 * step }}u) {
{% for j in range(step) %}
        count += u32((keys[i + {{ j }}u] < key) | ((keys[i + {{ j }}u] == key) & (i + {{ j }}u < own)));
{% endfor %}
    }
    counts[thread] = count;
    workgroupBarrier();

    let at = locate(place);
    if thread < 32u && at.y < {{ len }} {
        let position = (at.y & ~{{ run - 1 }}u){% for helper in range(8) %} + counts[{{ 32 * helper }}u + thread]{% endfor %};
        store(at.x, position, 0u, key);
        store(at.x, position, 1u, at.y);
    }
}
