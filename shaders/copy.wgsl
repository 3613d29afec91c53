// Copies one binding to another of the same size. Each workgroup takes 16 KiB.

@group(0) @binding(0) var<storage, read> original: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> copy: array<vec4u>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    // Threads past the end copy the last element again.
    let at = min(group.x * 1024u + thread + vec4u(0u, 256u, 512u, 768u), vec4u(arrayLength(&copy) - 1u));
    let loaded = array(original[at.x], original[at.y], original[at.z], original[at.w]);
    copy[at.x] = loaded[0];
    copy[at.y] = loaded[1];
    copy[at.z] = loaded[2];
    copy[at.w] = loaded[3];
}
