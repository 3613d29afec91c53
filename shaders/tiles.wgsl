// Sorts each run of a row, or replaces it by its running sums, in workgroup memory.
//
// Runs are `run` long, a power of two, and a workgroup takes as many as fill its tile. The last run of a row is padded.

{% from "snippets.wgsl" import locate_in_runs %}
{% set register = "vec2u" if sorts else register %}
var<workgroup> tile: array<{{ register }}, {{ size }}>;

{{ locate_in_runs() }}

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    for (var place = thread; place < {{ size }}u; place += {{ threads }}u) {
        let at = locate(group.x * {{ size }}u + place);
        tile[place] = {{ "vec2u(0xffffffffu)" if sorts else register ~ "()" }};
        if at.y < {{ len }} { tile[place] = {{ "vec2u(load(at.x, at.y), at.y)" if sorts else "load(at.x, at.y)" }}; }
    }
    workgroupBarrier();

    for (var half = 1u; half < {{ run }}u; half *= 2u) {
{% if sorts %}
        // A bitonic merge. Positions break ties, so the sort is stable.
        for (var gap = half; gap > 0u; gap /= 2u) {
            for (var pair = thread; pair < {{ size // 2 }}u; pair += {{ threads }}u) {
                let low = 2u * pair - (pair & (gap - 1u));
                let high = low ^ select(gap, 2u * gap - 1u, gap == half);
                let a = tile[low];
                let b = tile[high];
                if a.x > b.x || (a.x == b.x && a.y > b.y) {
                    tile[low] = b;
                    tile[high] = a;
                }
            }
            workgroupBarrier();
        }
{% else %}
        // Each upper half gains the total of its lower half. Adding one number to a whole half keeps its order, so
        // the sums of non-negative values never fall, and a zero leaves them exactly as they were.
        for (var pair = thread; pair < {{ size // 2 }}u; pair += {{ threads }}u) {
            let upper = 2u * (pair & ~(half - 1u)) + half;
            tile[upper + (pair & (half - 1u))] += tile[upper - 1u];
        }
        workgroupBarrier();
{% endif %}
    }

    for (var place = thread; place < {{ size }}u; place += {{ threads }}u) {
        let at = locate(group.x * {{ size }}u + place);
        if at.y < {{ len }} {
{% if sorts %}
            store(at.x, at.y, 0u, tile[place].x);
            store(at.x, at.y, 1u, tile[place].y);
{% else %}
            store(at.x, at.y, 0u, tile[place]);
{% endif %}
        }
    }
}
