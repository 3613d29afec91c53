// Elementwise work: calls `store(i)` for each i from `first` up to `end`.
//
// A thread takes `items` elements, `spacing` apart: a workgroup's width, so that neighbours touch neighbouring
// words, or 1 where it must own all the narrow elements of a word. The host guarantees that `first` starts a word.

@compute @workgroup_size({{ threads }})
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = {{ first }} + group.x * {{ threads * items }}u + thread * {{ items if spacing == 1 else 1 }}u;
{% if items > 1 %}
    if i + {{ (items - 1) * spacing }}u < {{ end }} {
{% for item in range(items) %}
        store(i + {{ item * spacing }}u);
{% endfor %}
        return;
    }
    for (var j = i; j < {{ end }}; j += {{ spacing }}u) { store(j); }
{% else %}
    if i < {{ end }} { store(i); }
{% endif %}
}
