// A few vectors times the rows of a matrix: store(v, row, dot(x[v], w[row])), in f32.
//
// A workgroup takes `rows` rows and `vectors` vectors, and all its threads lie along the rows. A thread loads one
// chunk of each row at a time, and uses its activations for all of them. The host guarantees that a row is a whole
// number of chunks. Rows and vectors past the end repeat the last one and are not stored. In a masked product, a row
// that no vector keeps is not read. In a routed one, a workgroup has one vector, which names its source and its matrix.
//
// Products of the same vectors share a dispatch. Those whose results meet, as in SwiGLU, are the `matrices` of one
// segment, and a workgroup takes the same rows of each. Others are segments with workgroups of their own.

{% from "decode.wgsl" import operand %}
{% from "snippets.wgsl" import call_segment %}
{% set parts = (threads + subgroup - 1) // subgroup if subgroup else threads %}
var<workgroup> partial: array<f32, {{ most_sums * parts }}>;

{# Adds `count` chunks of each row, from chunk `c` on. If `choosy`, it passes over the rows that are not needed. #}
{% macro accumulate(s, count, choosy) %}
{% for u in range(count) %}
{% for w in s.matrices if not choosy %}
{% for r in range(s.rows) %}
        let {{ w }}_{{ u }}_{{ r }} = {{ w }}_fetch(base + row{{ r }}, c + {{ u * threads }}u);
{% endfor %}
{% endfor %}
{% for v in range(vectors) %}
        let x{{ u }}_{{ v }} = x{{ s.id }}_values(x{{ s.id }}_fetch(source{{ v }}, c + {{ u * threads }}u), 1.0);
{% endfor %}
{% endfor %}
{% for r in range(s.rows) %}
        {{ "if needed" ~ r ~ " " if choosy else "" }}{
{% for u in range(count) if choosy %}
{% for w in s.matrices %}
            let {{ w }}_{{ u }}_{{ r }} = {{ w }}_fetch(base + row{{ r }}, c + {{ u * threads }}u);
{% endfor %}
{% endfor %}
{% for u in range(count) %}
{% for w in s.matrices %}
{% for v in range(vectors) %}
            {{ w }}_sum{{ r }}_{{ v }} += {{ w }}_dot({{ w }}_{{ u }}_{{ r }}, x{{ u }}_{{ v }});
{% endfor %}
{% endfor %}
{% endfor %}
        }
{% endfor %}
{% endmacro %}

{% macro whole_rows(s, choosy) %}
{% set stride = threads * s.unroll %}
{% set whole = s.chunks // stride * stride %}
{% if whole == stride %}
    {
        let c = thread;
{{ accumulate(s, s.unroll, choosy) }}
    }
{% elif whole > 0 %}
    for (var c = thread; c < {{ whole }}u; c += {{ stride }}u) {
{{ accumulate(s, s.unroll, choosy) }}
    }
{% endif %}
{% if s.chunks - whole >= threads %}
    {
        let c = {{ whole }}u + thread;
{{ accumulate(s, (s.chunks - whole) // threads, choosy) }}
    }
{% endif %}
{% if s.chunks % threads > 0 %}
    if thread < {{ s.chunks % threads }}u {
        let c = {{ s.chunks // threads * threads }}u + thread;
{{ accumulate(s, 1, choosy) }}
    }
{% endif %}
{% endmacro %}

{% for s in segments %}
{% set outputs = s.rows * vectors %}
{% set sums = outputs * s.matrices | length %}
{{ operand("x" ~ s.id, s.activations) }}
{% for w in s.matrices %}
{{ operand(w, s.weights[loop.index0]) }}
{% endfor %}

// `place` is the thread's subgroup, its lane in that, and the number of subgroups.
fn segment{{ s.id }}(tile: u32, thread: u32, place: vec3u) {
{% if vector_tiles %}
    let first_row = tile / {{ vector_tiles }} * {{ s.rows }}u;
    let first_vector = tile % {{ vector_tiles }} * {{ vectors }}u;
{% else %}
    let first_row = tile * {{ s.rows }}u;
    let first_vector = 0u;
{% endif %}
{% for v in range(vectors) %}
    let vector{{ v }} = min(first_vector + {{ v }}u, {{ m }} - 1u);
    let source{{ v }} = {{ "source_of(vector0)" if routed else "vector" ~ v }};
{% endfor %}
    let base = {{ "expert_of(vector0) * " ~ s.n if routed else "0u" }};
{% for r in range(s.rows) %}
    let row{{ r }} = min(first_row + {{ r }}u, {{ s.n }} - 1u);
{% if masked %}
    let needed{{ r }} = {% for v in range(vectors) %}{{ "" if loop.first else " | " }}keep{{ s.id }}(vector{{ v }}, row{{ r }}){% endfor %};
{% endif %}
{% for w in s.matrices %}
{% for v in range(vectors) %}
    var {{ w }}_sum{{ r }}_{{ v }} = 0.0;
{% endfor %}
{% endfor %}
{% endfor %}

{% if masked %}
    if {% for r in range(s.rows) %}{{ "" if loop.first else " & " }}needed{{ r }}{% endfor %} {
{{ whole_rows(s, false) }}
    } else if {% for r in range(s.rows) %}{{ "" if loop.first else " | " }}needed{{ r }}{% endfor %} {
{{ whole_rows(s, true) }}
    }
{% else %}
{{ whole_rows(s, false) }}
{% endif %}

{% for w in s.matrices %}
{% set first_sum = loop.index0 * outputs %}
{% for r in range(s.rows) %}
    {{ "if needed" ~ r ~ " " if masked else "" }}{
{% for v in range(vectors) %}
        let sum{{ v }} = {{ "subgroupAdd" if subgroup else "" }}({{ w }}_sum{{ r }}_{{ v }});
        if place.y == 0u { partial[place.x * {{ sums }}u + {{ first_sum + v * s.rows + r }}u] = sum{{ v }}; }
{% endfor %}
    }
{% endfor %}
{% endfor %}
    workgroupBarrier();

    let row = first_row + thread % {{ s.rows }}u;
    let vector = first_vector + thread / {{ s.rows }}u;
    if thread < {{ outputs }}u && row < {{ s.n }} && vector < {{ m }} {
        var totals = array<f32, {{ s.matrices | length }}>();
{% for part in range(parts) %}
        if {{ part }}u < place.z{{ " && keep" ~ s.id ~ "(vector, row)" if masked else "" }} {
{% for w in s.matrices %}
            totals[{{ loop.index0 }}] += partial[{{ part * sums + loop.index0 * outputs }}u + thread];
{% endfor %}
        }
{% endfor %}
        store{{ s.id }}(vector, row{% for w in s.matrices %}, totals[{{ loop.index0 }}]{% endfor %});
    }
}
{% endfor %}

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
    // Without subgroups, each thread is its own.
    let place = vec3u({{ "subgroup, lane, subgroups" if subgroup else "thread, 0u, " ~ threads ~ "u" }});
{{ call_segment("thread, place") }}
}
