// The general matrix product: store(b, i, j, sum over k of left(b, i, k) * right(b, j, k)), in f32.
//
// A workgroup computes a 64 x 64 tile, and each of its 256 threads 4 x 4 of that. The operands pass through
// workgroup memory 16 values of k at a time, loaded along whichever axis is contiguous and padded with zeros.

{% macro stage(tile, load, origin, size, along_k) %}
{% for part in range(4) %}
        {
            let row = {{ "thread / 16u + " ~ part * 16 ~ "u" if along_k else "thread % 64u" }};
            let column = {{ "thread % 16u" if along_k else "thread / 64u + " ~ part * 4 ~ "u" }};
            var value = 0.0;
            if {{ origin }} + row < {{ size }} && k + column < {{ k }} { value = {{ load }}(batch, {{ origin }} + row, k + column); }
            {{ tile }}[column * 65u + row] = value;
        }
{% endfor %}
{% endmacro %}
var<workgroup> lefts: array<f32, 1040>;
var<workgroup> rights: array<f32, 1040>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let tile = {{ first }} + group.x;
    let batch = tile / ({{ tiles_m }} * {{ tiles_n }});
    let top = tile / {{ tiles_n }} % {{ tiles_m }} * 64u;
    let side = tile % {{ tiles_n }} * 64u;
    let i = thread / 16u;
    let j = thread % 16u;
    var sums = mat4x4f();
    for (var k = 0u; k < {{ k }}; k += 16u) {
{{ stage("lefts", "left", "top", m, left_along_k) }}
{{ stage("rights", "right", "side", n, right_along_k) }}
        workgroupBarrier();
{% for column in range(0, 1040, 65) %}
        {
            let b = vec4f({% for c in range(4) %}rights[j + {{ column + c * 16 }}u], {% endfor %});
{% for r in range(4) %}
            sums[{{ r }}] += lefts[i + {{ column + r * 16 }}u] * b;
{% endfor %}
        }
{% endfor %}
        workgroupBarrier();
    }
    for (var cell = 0u; cell < 16u; cell++) {
        let row = top + i + cell / 4u * 16u;
        let column = side + j + cell % 4u * 16u;
        if row < {{ m }} && column < {{ n }} { store(batch, row, column, sums[cell / 4u][cell % 4u]); }
    }
}
