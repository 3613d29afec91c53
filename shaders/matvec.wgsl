// A few vectors times the rows of a matrix: store(v, row, dot(x[v], w[row])), in f32.
//
// A workgroup takes `rows` rows and `vectors` vectors, and all its threads lie along the rows. A thread loads one
// chunk of each row at a time, and uses its activations for all of them. The host guarantees that a row is a whole
// number of chunks, and that a chunk lies inside one group. Rows and vectors past the end repeat the last one and
// are not stored. In a masked product, a row that no vector keeps is not read. In a routed one, a workgroup has one
// vector, which names its own source and its own matrix.

{% from "decode.wgsl" import operand %}
{% set outputs = rows * vectors %}
{{ operand("weights", weights) }}
{{ operand("activations", activations) }}

{% set parts = (threads + subgroup - 1) // subgroup if subgroup else threads %}
var<workgroup> partial: array<f32, {{ outputs * parts }}>;

{# Adds `count` chunks of each row, from chunk `c` on. If `choosy`, it passes over the rows that are not needed. #}
{% macro accumulate(count, choosy) %}
{% for u in range(count) %}
{% for r in range(rows) if not choosy %}
        let w{{ u }}_{{ r }} = weights_fetch(base + row{{ r }}, c + {{ u * threads }}u);
{% endfor %}
{% endfor %}
{% for u in range(count) %}
{% for v in range(vectors) %}
        let x{{ u }}_{{ v }} = weights_prepare(activations_values(activations_fetch(source{{ v }}, c + {{ u * threads }}u), 1.0));
{% endfor %}
{% endfor %}
{% for r in range(rows) %}
        {{ "if needed" ~ r ~ " " if choosy else "" }}{
{% for u in range(count) if choosy %}
            let w{{ u }}_{{ r }} = weights_fetch(base + row{{ r }}, c + {{ u * threads }}u);
{% endfor %}
{% for u in range(count) %}
{% for v in range(vectors) %}
            sum{{ r }}_{{ v }} += weights_dot(w{{ u }}_{{ r }}, x{{ u }}_{{ v }});
{% endfor %}
{% endfor %}
        }
{% endfor %}
{% endmacro %}

{% macro whole_rows(choosy) %}
{% set stride = threads * unroll %}
{% set whole = chunks // stride * stride %}
{% if whole == stride %}
    {
        let c = thread;
{{ accumulate(unroll, choosy) }}
    }
{% elif whole > 0 %}
    for (var c = thread; c < {{ whole }}u; c += {{ stride }}u) {
{{ accumulate(unroll, choosy) }}
    }
{% endif %}
{% if chunks - whole >= threads %}
    {
        let c = {{ whole }}u + thread;
{{ accumulate((chunks - whole) // threads, choosy) }}
    }
{% endif %}
{% if chunks % threads > 0 %}
    if thread < {{ chunks % threads }}u {
        let c = {{ chunks // threads * threads }}u + thread;
{{ accumulate(1, choosy) }}
    }
{% endif %}
{% endmacro %}

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
{% if subgroup %}
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) lane: u32,
{% endif %}
) {
    let tile = {{ first }} + group.x;
{% if vector_tiles %}
    let first_row = tile / {{ vector_tiles }} * {{ rows }}u;
    let first_vector = tile % {{ vector_tiles }} * {{ vectors }}u;
{% else %}
    let first_row = tile * {{ rows }}u;
    let first_vector = 0u;
{% endif %}
{% for v in range(vectors) %}
    let vector{{ v }} = min(first_vector + {{ v }}u, {{ m }} - 1u);
    let source{{ v }} = {{ "source_of(vector0)" if routed else "vector" ~ v }};
{% endfor %}
    let base = {{ "expert_of(vector0) * " ~ n if routed else "0u" }};
{% for r in range(rows) %}
    let row{{ r }} = min(first_row + {{ r }}u, {{ n }} - 1u);
{% if masked %}
    let needed{{ r }} = {% for v in range(vectors) %}{{ "" if loop.first else " | " }}keep(vector{{ v }}, row{{ r }}){% endfor %};
{% endif %}
{% for v in range(vectors) %}
    var sum{{ r }}_{{ v }} = 0.0;
{% endfor %}
{% endfor %}

{% if masked %}
    if {% for r in range(rows) %}{{ "" if loop.first else " & " }}needed{{ r }}{% endfor %} {
{{ whole_rows(false) }}
    } else if {% for r in range(rows) %}{{ "" if loop.first else " | " }}needed{{ r }}{% endfor %} {
{{ whole_rows(true) }}
    }
{% else %}
{{ whole_rows(false) }}
{% endif %}

{% for r in range(rows) %}
{% for v in range(vectors) %}
{% if subgroup %}
    sum{{ r }}_{{ v }} = subgroupAdd(sum{{ r }}_{{ v }});
    if lane == 0u { partial[subgroup * {{ outputs }}u + {{ v * rows + r }}u] = sum{{ r }}_{{ v }}; }
{% else %}
    partial[thread * {{ outputs }}u + {{ v * rows + r }}u] = sum{{ r }}_{{ v }};
{% endif %}
{% endfor %}
{% endfor %}
    workgroupBarrier();

    let row = first_row + thread % {{ rows }}u;
    let vector = first_vector + thread / {{ rows }}u;
    if thread < {{ outputs }}u && row < {{ n }} && vector < {{ m }} {
        var total = 0.0;
{% for part in range(parts) %}
        {{ "if " ~ part ~ "u < subgroups " if subgroup else "" }}{ total += partial[{{ part * outputs }}u + thread]; }
{% endfor %}
        store(vector, row, {{ "select(0.0, total, keep(vector, row))" if masked else "total" }});
    }
}
