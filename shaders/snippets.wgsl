{# Lines that two kernels have in common. They use the variables of the template that calls them. #}

{# Which rows and keys a workgroup of attention takes, if its part of the keys is a multiple of `tile` long. #}
{% macro attention_share(tile) %}
    let split = ({{ first }} + group.x) % {{ splits }};
    let tile = ({{ first }} + group.x) / {{ splits }};
    let kv_head = tile / {{ tiles }};
    let first_row = kv_head * {{ shared_rows }} + tile % {{ tiles }} * {{ rows }}u;
    let last_row = (kv_head + 1u) * {{ shared_rows }} - 1u;
    let valid = valid_keys();
    let part = (valid + {{ tile }}u * {{ splits }} - 1u) / ({{ tile }}u * {{ splits }}) * {{ tile }}u;
    let end = min((split + 1u) * part, valid);
    let base = kv_head * {{ stored_keys }};
    let last_key = max(end, 1u) - 1u;
{% endmacro %}

{% macro locate_in_runs() %}
// The row of a place among the dispatch's runs, and its position in that row.
fn locate(place: u32) -> vec2u {
    let number = {{ first }} + place / {{ run }}u;
    let position = number % {{ runs }} * {{ run }}u + place % {{ run }}u;
    return vec2u(number / {{ runs }}, select(0xffffffffu, position, number < {{ end }}));
}
{% endmacro %}

{# Calls the function of the product's segment that this workgroup belongs to, if each unit takes `workgroups`. #}
{% macro call_segment(arguments, workgroups=1) %}
    let unit = {{ first }} + group.x{{ " / " ~ workgroups ~ "u" if workgroups > 1 else "" }};
{% for s in segments | reverse %}
    {{ "" if loop.first else "else " }}{{ "" if loop.last else "if unit >= " ~ s.start ~ " " }}{ segment{{ s.id }}(unit - {{ s.start }}, {{ arguments }}); }
{% endfor %}
{% endmacro %}
