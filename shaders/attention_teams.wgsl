// What `attention_split.wgsl` does, for adapters whose subgroups have a known size, and without a barrier for each key.
//
// A team of `band` lanes takes every so many keys, four at a time, and each lane eight features of them. A team
// keeps running sums of its own, and those of all teams are merged at the end.

{% from "decode.wgsl" import operand %}
{% from "snippets.wgsl" import attention_share %}
{{ operand("keys", keys) }}
{{ operand("values", values) }}
{% set subgroups = threads // lanes %}
{% set teams = threads // band %}
{% set gaps = [1, 2, 4, 8, 16, 32, 64] %}

var<workgroup> own_queries: array<f32, {{ rows * band * 8 }}>;
// For each row and subgroup: the sums, the largest score and the total weight.
var<workgroup> partial: array<vec4f, {{ rows * subgroups * band * 2 }}>;
var<workgroup> largest: array<f32, {{ rows * subgroups }}>;
var<workgroup> totals: array<f32, {{ rows * subgroups }}>;

fn largest_of(r: u32) -> f32 {
    var overall = LOWEST;
{% for s in range(subgroups) %}
    overall = max(overall, largest[r * {{ subgroups }}u + {{ s }}u]);
{% endfor %}
    return overall;
}

{% macro fetch(name, start, declare, chunks) %}
{% for u in range(4) %}
        {{ declare }}{{ name }}{{ u }} = {{ name }}_fetch(base + min({{ start }} + {{ u * teams }}u + team, last_key), min(member, {{ chunks - 1 }}u));
{% endfor %}
{% endmacro %}

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    let thread = subgroup * {{ lanes }}u + lane;
    let team = thread / {{ band }}u;
    let member = thread % {{ band }}u;
{{ attention_share(1) }}
{{ fetch("keys", "split * part", "var ", (dim + 7) // 8) }}
{{ fetch("values", "split * part", "var ", (value_dim + 7) // 8) }}

    for (var i = thread; i < {{ rows * band * 8 }}u; i += {{ threads }}u) {
        let d = i % {{ band * 8 }}u;
        let feature = query(min(first_row + i / {{ band * 8 }}u, last_row), min(d, {{ dim - 1 }}u));
        own_queries[i] = select(0.0, feature * from_bits({{ scale }}), d < {{ dim }}u);
    }
    workgroupBarrier();
{% for r in range(rows) %}
    let query{{ r }} = array({% for half in [0, 4] %}vec4f({% for i in range(4) %}own_queries[member * 8u + {{ r * band * 8 + half + i }}u], {% endfor %}), {% endfor %});
{% if causal %}
    let seen{{ r }} = min(end, max(valid + min(first_row + {{ r }}u, last_row) % {{ queries }} + 1u, {{ queries }}) - {{ queries }});
{% endif %}
    var largest{{ r }} = LOWEST;
    var total{{ r }} = 0.0;
    var sums{{ r }} = array<vec4f, 2>();
{% endfor %}

    for (var start = split * part; start < end; start += {{ 4 * teams }}u) {
{% for u in range(4) %}
        let key{{ u }} = keys_values(keys{{ u }}, 1.0);
        let value{{ u }} = values_values(values{{ u }}, 1.0);
{% endfor %}
{% for r in range(rows) %}
        var scores{{ r }} = vec4f({% for u in range(4) %}dot(key{{ u }}[0], query{{ r }}[0]) + dot(key{{ u }}[1], query{{ r }}[1]), {% endfor %});
        scores{{ r }} = select(vec4f(), scores{{ r }}, {{ "member < " ~ (dim + 7) // 8 ~ "u" if (dim + 7) // 8 < band else "true" }});
{% endfor %}
        if start + {{ 4 * teams }}u < end {
{{ fetch("keys", "start + " ~ 4 * teams ~ "u", "", (dim + 7) // 8) }}
{{ fetch("values", "start + " ~ 4 * teams ~ "u", "", (value_dim + 7) // 8) }}
        }
{% for gap in gaps if gap < band %}
{% for r in range(rows) %}
        scores{{ r }} += subgroupShuffleXor(scores{{ r }}, {{ gap }}u);
{% endfor %}
{% endfor %}
        let own_keys = start + team + vec4u(0u, 1u, 2u, 3u) * {{ teams }}u;
{% for r in range(rows) %}
        {
            let scores = select(vec4f(minus_infinity()), scores{{ r }}, own_keys < vec4u({{ "seen" ~ r if causal else "end" }}));
            let before = largest{{ r }};
            largest{{ r }} = max(before, max(max(scores.x, scores.y), max(scores.z, scores.w)));
            let shrink = ieee_exp(before - largest{{ r }});
{% for u in range(4) %}
            let weight{{ u }} = ieee_exp(scores[{{ u }}] - largest{{ r }});
{% endfor %}
            total{{ r }} = total{{ r }} * shrink{% for u in range(4) %} + weight{{ u }}{% endfor %};
{% for half in range(2) %}
            sums{{ r }}[{{ half }}] *= shrink;
{% for u in range(4) %}
            // A key without weight adds nothing, even if its value is infinite or NaN.
            sums{{ r }}[{{ half }}] = select(sums{{ r }}[{{ half }}] + weight{{ u }} * value{{ u }}[{{ half }}], sums{{ r }}[{{ half }}], weight{{ u }} == 0.0);
{% endfor %}
{% endfor %}
        }
{% endfor %}
    }

    // All teams first agree on the largest score, so that their sums can simply be added.
{% for r in range(rows) %}
    let in_subgroup{{ r }} = subgroupMax(largest{{ r }});
    if lane == 0u { largest[{{ r * subgroups }}u + subgroup] = in_subgroup{{ r }}; }
{% endfor %}
    workgroupBarrier();
{% for r in range(rows) %}
    {
        let shrink = ieee_exp(largest{{ r }} - largest_of({{ r }}u));
        var total = total{{ r }} * shrink;
        var sums = array(sums{{ r }}[0] * shrink, sums{{ r }}[1] * shrink);
{% for gap in gaps if gap >= band and gap < lanes %}
        total += subgroupShuffleXor(total, {{ gap }}u);
        sums = array(sums[0] + subgroupShuffleXor(sums[0], {{ gap }}u), sums[1] + subgroupShuffleXor(sums[1], {{ gap }}u));
{% endfor %}
        if lane < {{ band }}u {
            partial[({{ r * subgroups }}u + subgroup) * {{ 2 * band }}u + 2u * lane] = sums[0];
            partial[({{ r * subgroups }}u + subgroup) * {{ 2 * band }}u + 2u * lane + 1u] = sums[1];
        }
        if lane == 0u { totals[{{ r * subgroups }}u + subgroup] = total; }
    }
{% endfor %}
    workgroupBarrier();

    for (var i = thread; i < {{ rows * value_dim }}u; i += {{ threads }}u) {
        let r = i / {{ value_dim }}u;
        let row = first_row + r;
        let d = i % {{ value_dim }}u;
        var sum = vec2f();
{% for s in range(subgroups) %}
        sum += vec2f(partial[(r * {{ subgroups }}u + {{ s }}u) * {{ 2 * band }}u + d / 4u][d % 4u], totals[r * {{ subgroups }}u + {{ s }}u]);
{% endfor %}
        if row > last_row { continue; }
        store(row, split, d, {{ "sum.x" if is_split else "weighted_mean(sum.x, sum.y)" }});
{% if is_split %}
        if d == 0u {
            store(row, split, {{ value_dim }}u, largest_of(r));
            store(row, split, {{ value_dim + 1 }}u, sum.y);
        }
{% endif %}
    }
}
