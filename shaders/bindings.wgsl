// What a kernel binds, and a function to reach each buffer.
//
// A buffer past the binding limit is bound as consecutive windows, which start at element `start`. The host
// guarantees that every address given to these functions lies inside them. On a guarded device they check
// that it is in the part of the array which the host worked out, and report it as check 0 if not.

struct Params {
{% for i in range(param_vectors) %}
    w{{ i }}: vec4u,
{% endfor %}
}
{% if uniform %}
@group(0) @binding({{ bindings }}) var<uniform> p: Params;
{% else %}
var<immediate> p: Params;
{% endif %}

// The first parameter is always 0. `arithmetic.wgsl` says what it is for.
fn hidden_zero() -> u32 { return p.w0.x; }

{% for access in accesses %}
{% for binding in access.bindings %}
@group(0) @binding({{ binding }}) var<storage, {{ "read" if access.mode == "Read" else "read_write" }}> b{{ binding }}: array<{{ access.element }}>;
{% endfor %}
{% if access.mode == "Read" %}
fn buffer{{ loop.index0 }}(at: u32) -> {{ access.element }} {
{% elif access.mode == "Write" %}
fn buffer{{ loop.index0 }}(at: u32, value: {{ access.element }}) {
{% else %}
fn buffer{{ loop.index0 }}(at: u32, mask: u32, value: u32) {
{% endif %}
{% if access.guard %}
    guarded(at, {{ access.guard[0] }}, {{ access.guard[1] }});
{% endif %}
    let start = {{ access.start }};
{% for binding in access.bindings %}
    {{ "" if loop.last else "if at - start < " ~ loop.index * access.window ~ "u " }}{
        let i = at - start - {{ loop.index0 * access.window }}u;
{% if access.mode == "Read" %}
        return b{{ binding }}[i];
{% elif access.mode == "Write" %}
        b{{ binding }}[i] = value;
        return;
{% else %}
        atomicAnd(&b{{ binding }}[i], ~mask | value);
        atomicOr(&b{{ binding }}[i], value);
        return;
{% endif %}
    }
{% endfor %}
}
{% endfor %}

{% if scratch %}
@group(0) @binding({{ scratch.binding }}) var<storage, read_write> scratch: array<atomic<u32>>;

// Two threads of any workgroups each bring a word other than 0 to one place. The first to come gets 0, and the second
// gets the first's word. Neither waits, and all that passes between them is in one atomic word, so WGSL needs no fence.
fn meet(place: u32, own: u32) -> u32 {
{% if guarded %}
    guarded(place, 0u, {{ scratch.words }}u);
{% endif %}
    let other = atomicExchange(&scratch[place], own);
    if other != 0u { atomicStore(&scratch[place], 0u); }
    return other;
}
{% endif %}

{% if status %}
@group(0) @binding({{ bindings - 1 }}) var<storage, read_write> status: array<atomic<u32>>;

// `index` if it is below `limit`. Otherwise the check is reported as failed, with the index as it was given.
fn checked(index: u32, given: u32, limit: u32, check: u32) -> u32 {
    if index < limit { return index; }
    atomicStore(&status[2u * check], 1u);
    atomicStore(&status[2u * check + 1u], given);
    return 0u;
}
{% endif %}

{% if guarded %}
var<private> strayed: bool;
var<private> stray: u32;

fn guarded(index: u32, start: u32, end: u32) -> u32 {
    stray = select(index, stray, strayed);
    strayed |= index - start >= end - start;
    return index;
}

fn report() { checked(u32(strayed), stray, 1u, 0u); }
{% endif %}
