// Many steps of a loop in one dispatch.
//
// A thread is one lane: it loads its share of the carries into registers, runs the steps, storing its share of each
// row as it goes, and stores the carries. The host bounds the steps, and gives the carries separate buffers to come
// from and go to.

{% if team > 1 %}
var<workgroup> team_memory: array<u32, {{ team_words }}>;
{% endif %}

@compute @workgroup_size({{ threads }})
{% if team > 1 %}
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let helper = thread / {{ team }}u;
    let member = thread % {{ team }}u;
    let team = {{ first }} + group.x;
    let lane = team * {{ team }}u + member;
{% else %}
fn main(@builtin(global_invocation_id) id: vec3u) {
    let helper = 0u;
    let lane = {{ first }} + id.x;
    if lane >= {{ end }} { return; }
{% endif %}
    let first_step = {{ first_step }} + {{ chunk }} * {{ chunk_steps }};
    let steps = min({{ end_step }} - first_step, {{ chunk_steps }});
{{ body }}
}
