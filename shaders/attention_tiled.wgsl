// Softmax attention for many queries, as in reading a prompt, without storing the scores.
//
// A workgroup takes 64 queries of one head, and walks the keys that they can see, 64 at a time. Each of its 16 x 16
// threads scores four queries against four keys, with 32 features of each in workgroup memory at a time. The weights
// then take the queries' place there, and each thread adds the weighted values to its own features of its four rows.
// The host guarantees that `valid_keys()` is within the keys that are stored, and no key past it is read.

{% from "decode.wgsl" import operand %}
{{ operand("queries", query_rows) }}
{{ operand("keys", keys) }}
{{ operand("values", values) }}
{% set chunks = (dim + 7) // 8 %}
{% set value_chunks = (value_dim + 7) // 8 %}
{% set owned = (value_dim + 63) // 64 %}

// First 64 rows of 9 for the queries and as many for the keys. Then 64 rows of 17 for the weights, and 16 rows of 32
// for the values.
var<workgroup> staged: array<vec4f, 1600>;
var<workgroup> across: array<f32, 1088>;
// Whether a value so far was infinite or NaN. Keys without weight must then be passed over, not multiplied by 0.
var<workgroup> has_special_values: atomic<u32>;

fn add_if_weighted(sum: vec4f, weight: f32, value: vec4f) -> vec4f { return select(sum + weight * value, sum, weight == 0.0); }

{# Adds the weighted values of four keys to the sums. #}
{% macro add_values(quad, skips_weightless) %}
{% for f in range(owned) %}
            {
                let four = mat4x4f({% for j in range(4) %}staged[{{ 1088 + j * 32 + 16 * f }}u + {{ quad }} * 128u + x], {% endfor %});
{% for i in range(4) %}
{% set sum = "sums[" ~ (i * owned + f) ~ "]" %}
                let w{{ i }} = staged[({{ 16 * i }}u + y) * 17u + part * 4u + {{ quad }}];
{% if skips_weightless %}
{% for j in range(4) %}
                {{ sum }} = add_if_weighted({{ sum }}, w{{ i }}[{{ j }}], four[{{ j }}]);
{% endfor %}
{% else %}
                {{ sum }} = {{ sum }} + w{{ i }}.x * four[0] + w{{ i }}.y * four[1] + w{{ i }}.z * four[2] + w{{ i }}.w * four[3];
{% endif %}
{% endfor %}
            }
{% endfor %}
{% endmacro %}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = ({{ first }} + group.x) / {{ tiles }};
    // The last queries see the most keys, so they start first.
    let first_query = ({{ tiles }} - 1u - ({{ first }} + group.x) % {{ tiles }}) * 64u;
    let base = head / {{ group_size }} * {{ stored_keys }};
    let valid = valid_keys();
    let end = {{ "min(max(valid + first_query + 64u, " ~ queries ~ ") - " ~ queries ~ ", valid)" if causal else "valid" }};
    let x = thread % 16u;
    let y = thread / 16u;
    let own_queries = vec4u(first_query + y) + vec4u(0u, 16u, 32u, 48u);
    let rows = head * {{ queries }} + min(own_queries, vec4u({{ queries }} - 1u));

    if thread == 0u { atomicStore(&has_special_values, 0u); }
    var largest = vec4f(LOWEST);
    var totals = vec4f();
    var sums = array<vec4f, {{ 4 * owned }}>();
    for (var start = 0u; start < end; start += 64u) {
        // Place `p` holds key `p % 16 * 4 + p / 16`, so that a thread's keys are consecutive but not in one bank.
        let place = thread / 4u;
        let query_row = head * {{ queries }} + min(first_query + place, {{ queries }} - 1u);
        let key_row = base + min(start + place % 16u * 4u + place / 16u, end - 1u);
        var query = queries_fetch(query_row, min(thread % 4u, {{ chunks - 1 }}u));
        var key = keys_fetch(key_row, min(thread % 4u, {{ chunks - 1 }}u));
        var scores = mat4x4f();
        for (var c = thread % 4u; c < {{ (chunks + 3) // 4 * 4 }}u; c += 4u) {
            let is_inside = c < {{ chunks }}u;
            let q = queries_values(query, from_bits({{ scale }}));
            let k = keys_values(key, 1.0);
{% for i in range(2) %}
            staged[place * 9u + c % 4u * 2u + {{ i }}u] = select(vec4f(), q[{{ i }}], is_inside);
            staged[576u + place * 9u + c % 4u * 2u + {{ i }}u] = select(vec4f(), k[{{ i }}], is_inside);
{% endfor %}
            workgroupBarrier();
            query = queries_fetch(query_row, min(c + 4u, {{ chunks - 1 }}u));
            key = keys_fetch(key_row, min(c + 4u, {{ chunks - 1 }}u));
{% for d in range(8) %}
            {
                let four = transpose(mat4x4f({% for j in range(4) %}staged[{{ 576 + 144 * j + d }}u + x * 9u], {% endfor %}));
{% for i in range(4) %}
                let q{{ i }} = staged[{{ 144 * i + d }}u + y * 9u];
                scores[{{ i }}] = scores[{{ i }}] + q{{ i }}.x * four[0] + q{{ i }}.y * four[1] + q{{ i }}.z * four[2] + q{{ i }}.w * four[3];
{% endfor %}
            }
{% endfor %}
            workgroupBarrier();
        }

        let value_chunk = min(x, {{ value_chunks - 1 }}u);
        var value = values_fetch(base + min(start + y, end - 1u), value_chunk);
        let own_keys = vec4u(start + 4u * x) + vec4u(0u, 1u, 2u, 3u);
{% for i in range(4) %}
{% if masked %}
        scores[{{ i }}] = vec4f({% for j in range(4) %}masked_score(scores[{{ i }}][{{ j }}], mask(rows[{{ i }}], min(own_keys[{{ j }}], end - 1u))), {% endfor %});
{% endif %}
{% if causal %}
        scores[{{ i }}] = select(vec4f(minus_infinity()), scores[{{ i }}], own_keys + {{ queries }} <= vec4u(valid + own_queries[{{ i }}]));
{% endif %}
        scores[{{ i }}] = select(vec4f(minus_infinity()), scores[{{ i }}], own_keys < vec4u(end));
        across[({{ 16 * i }}u + y) * 17u + x] = max(max(scores[{{ i }}].x, scores[{{ i }}].y), max(scores[{{ i }}].z, scores[{{ i }}].w));
{% endfor %}
        workgroupBarrier();
{% for i in range(4) %}
        {
            var now = largest[{{ i }}];
{% for j in range(16) %}
            now = max(now, across[({{ 16 * i }}u + y) * 17u + {{ j }}u]);
{% endfor %}
            let shrink = ieee_exp(largest[{{ i }}] - now);
            let weights = vec4f({% for j in range(4) %}ieee_exp(scores[{{ i }}][{{ j }}] - now), {% endfor %});
            staged[({{ 16 * i }}u + y) * 17u + x] = weights;
            largest[{{ i }}] = now;
            totals[{{ i }}] = totals[{{ i }}] * shrink + dot(weights, vec4f(1.0));
{% for f in range(owned) %}
            sums[{{ i * owned + f }}] *= shrink;
{% endfor %}
        }
{% endfor %}

        for (var part = 0u; part < 4u; part++) {
            let v = values_values(value, 1.0);
            staged[1088u + y * 32u + 2u * x] = v[0];
            staged[1089u + y * 32u + 2u * x] = v[1];
            if !is_finite(dot(v[0] + v[1], vec4f(1.0))) { atomicStore(&has_special_values, 1u); }
            workgroupBarrier();
            value = values_fetch(base + min(start + min(part + 1u, 3u) * 16u + y, end - 1u), value_chunk);
            if atomicLoad(&has_special_values) == 0u {
{% for quad in range(4) %}
{{ add_values(quad ~ "u", false) }}
{% endfor %}
            } else {
                for (var quad = 0u; quad < 4u; quad++) {
{{ add_values("quad", true) }}
                }
            }
            workgroupBarrier();
        }
    }

{% for i in range(4) %}
    across[({{ 16 * i }}u + y) * 17u + x] = totals[{{ i }}];
{% endfor %}
    workgroupBarrier();
{% for i in range(4) %}
    totals[{{ i }}] = {% for j in range(16) %}{{ "" if loop.first else " + " }}across[({{ 16 * i }}u + y) * 17u + {{ j }}u]{% endfor %};
{% endfor %}
    // A copy, so that the running sums are never indexed by a variable, and stay in registers.
    var results = sums;
    for (var cell = 0u; cell < {{ 16 * owned }}u; cell++) {
        let i = cell / {{ 4 * owned }}u;
        let d = cell / 4u % {{ owned }}u * 64u + 4u * x + cell % 4u;
        if own_queries[i] < {{ queries }} && d < {{ value_dim }}u { store(rows[i], 0u, d, weighted_mean(results[cell / 4u][cell % 4u], totals[i])); }
    }
}
