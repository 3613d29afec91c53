// Softmax attention for a few queries, as in decoding, without storing the scores.
//
// A workgroup takes `rows` queries that share a key head, and one of `splits` parts of the keys, 32 at a time. Four
// threads score each key; then teams of threads each add some of the keys' weighted values to their own features. The
// running sums are rescaled whenever a row's largest score grows. With several splits, a row's sums are stored with
// its largest score and its total weight, for `attention_merge.wgsl`. The host guarantees that `valid_keys()` is
// within the keys that are stored, and no key past it is used.

{% from "decode.wgsl" import operand %}
{% from "snippets.wgsl" import attention_share %}
{{ operand("keys", keys) }}
{{ operand("values", values) }}
{% set chunks = (dim + 7) // 8 %}
{% set value_chunks = (value_dim + 7) // 8 %}
{% set teams = 128 // band %}

var<workgroup> own_queries: array<vec4f, {{ rows * 2 * chunks }}>;
var<workgroup> quarters: array<f32, {{ rows * 128 }}>;
var<workgroup> scores: array<f32, {{ rows * 32 }}>;
var<workgroup> weights: array<f32, {{ rows * 32 }}>;
// For each row: the largest score so far, what the last tile shrank the sums by, and the total weight.
var<workgroup> largest: array<f32, {{ rows }}>;
var<workgroup> shrink: array<f32, {{ rows }}>;
var<workgroup> totals: array<f32, {{ rows * 32 }}>;
var<workgroup> partial: array<f32, {{ 128 * 9 }}>;

{# Loads the tile of keys from `start`, and its values. They are needed a while later, which hides the wait. #}
{% macro fetch_keys(start, declare) %}
{% for i in range((chunks + 3) // 4) %}
        {{ declare }}k{{ i }} = keys_fetch(base + min({{ start }} + thread / 4u, last_key), min({{ 4 * i }}u + thread % 4u, {{ chunks - 1 }}u));
{% endfor %}
{% endmacro %}

{% macro fetch_values(start, declare) %}
{% for i in range(32 // teams) %}
        {{ declare }}v{{ i }} = values_fetch(base + min({{ start }} + {{ i * teams }}u + thread / {{ band }}u, last_key), min(thread % {{ band }}u, {{ value_chunks - 1 }}u));
{% endfor %}
{% endmacro %}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
{{ attention_share(32) }}
{{ fetch_keys("split * part", "var ") }}
{{ fetch_values("split * part", "var ") }}

    for (var i = thread; i < {{ rows * 2 * chunks }}u && split * part < end; i += 128u) {
        let row = min(first_row + i / {{ 2 * chunks }}u, last_row);
        let d = vec4u(i % {{ 2 * chunks }}u * 4u) + vec4u(0u, 1u, 2u, 3u);
        let at = min(d, vec4u({{ dim - 1 }}u));
        own_queries[i] = select(vec4f(), vec4f(query(row, at.x), query(row, at.y), query(row, at.z), query(row, at.w)), d == at) * from_bits({{ scale }});
    }
    if thread < {{ rows }}u { largest[thread] = LOWEST; }
    for (var i = thread; i < {{ rows * 32 }}u; i += 128u) { totals[i] = 0.0; }
    workgroupBarrier();

    var sums = array<vec4f, {{ 2 * rows }}>();
    for (var start = split * part; start < end; start += 32u) {
        var dots = array<f32, {{ rows }}>();
{% for i in range((chunks + 3) // 4) %}
        if {{ 4 * i }}u + thread % 4u < {{ chunks }}u {
            let key = keys_values(k{{ i }}, 1.0);
{% for r in range(rows) %}
            dots[{{ r }}] += dot(key[0], own_queries[{{ 2 * (r * chunks + 4 * i) }}u + thread % 4u * 2u])
                + dot(key[1], own_queries[{{ 2 * (r * chunks + 4 * i) + 1 }}u + thread % 4u * 2u]);
{% endfor %}
        }
{% endfor %}
{% for r in range(rows) %}
        quarters[{{ r * 128 }}u + thread] = dots[{{ r }}];
{% endfor %}
        if start + 32u < end {
{{ fetch_keys("start + 32u", "") }}
        }
        workgroupBarrier();

        for (var i = thread; i < {{ rows * 32 }}u; i += 128u) {
            let row = min(first_row + i / 32u, last_row);
            let key = start + i % 32u;
            let score = quarters[4u * i] + quarters[4u * i + 1u] + quarters[4u * i + 2u] + quarters[4u * i + 3u];
            let is_visible = key < end{{ " && key + " ~ queries ~ " <= valid + row % " ~ queries if causal else "" }};
            scores[i] = select(minus_infinity(), {{ "masked_score(score, mask(row, min(key, end - 1u)))" if masked else "score" }}, is_visible);
        }
        workgroupBarrier();
{% for pass in range((rows + 3) // 4) %}
        let i{{ pass }} = min({{ pass * 128 }}u + thread, {{ rows * 32 - 1 }}u);
        let before{{ pass }} = largest[i{{ pass }} / 32u];
        var now{{ pass }} = before{{ pass }};
{% for j in range(32) %}
        now{{ pass }} = max(now{{ pass }}, scores[(i{{ pass }} & ~31u) + {{ j }}u]);
{% endfor %}
        if {{ pass * 128 }}u + thread < {{ rows * 32 }}u {
            let weight = ieee_exp(scores[i{{ pass }}] - now{{ pass }});
            let factor = ieee_exp(before{{ pass }} - now{{ pass }});
            weights[i{{ pass }}] = weight;
            totals[i{{ pass }}] = totals[i{{ pass }}] * factor + weight;
            if thread % 32u == 0u { shrink[i{{ pass }} / 32u] = factor; }
        }
{% endfor %}
        workgroupBarrier();

{% for pass in range((rows + 3) // 4) %}
        if thread % 32u == 0u && {{ pass * 128 }}u + thread < {{ rows * 32 }}u { largest[i{{ pass }} / 32u] = now{{ pass }}; }
{% endfor %}
{% for r in range(2 * rows) %}
        sums[{{ r }}] *= shrink[{{ r // 2 }}];
{% endfor %}
{% for i in range(32 // teams) %}
        {
            let value = values_values(v{{ i }}, 1.0);
{% for r in range(rows) %}
            // A key without weight adds nothing, even if its value is infinite or NaN.
            let weight{{ r }} = weights[{{ r * 32 + i * teams }}u + thread / {{ band }}u];
            sums[{{ 2 * r }}] = select(sums[{{ 2 * r }}] + weight{{ r }} * value[0], sums[{{ 2 * r }}], weight{{ r }} == 0.0);
            sums[{{ 2 * r + 1 }}] = select(sums[{{ 2 * r + 1 }}] + weight{{ r }} * value[1], sums[{{ 2 * r + 1 }}], weight{{ r }} == 0.0);
{% endfor %}
        }
{% endfor %}
        if start + 32u < end {
{{ fetch_values("start + 32u", "") }}
        }
    }

    for (var r = 0u; r < {{ rows }}u; r++) {
        var own = array(sums[0], sums[1]);
{% for r in range(1, rows) %}
        if r == {{ r }}u { own = array(sums[{{ 2 * r }}], sums[{{ 2 * r + 1 }}]); }
{% endfor %}
{% for i in range(8) %}
        partial[thread * 9u + {{ i }}u] = own[{{ i // 4 }}][{{ i % 4 }}];
{% endfor %}
        workgroupBarrier();
        let total = {% for j in range(32) %}{{ "" if loop.first else " + " }}totals[r * 32u + {{ j }}u]{% endfor %};
        for (var d = thread; d < {{ value_dim }}u && first_row + r <= last_row; d += 128u) {
            let sum = {% for team in range(teams) %}{{ "" if loop.first else " + " }}partial[d + d / 8u + {{ team * band * 9 }}u]{% endfor %};
            store(first_row + r, split, d, {{ "sum" if is_split else "weighted_mean(sum, total)" }});
        }
{% if is_split %}
        if thread < 2u && first_row + r <= last_row { store(first_row + r, split, {{ value_dim }}u + thread, select(largest[r], total, thread == 1u)); }
{% endif %}
        workgroupBarrier();
    }
}
