// The tiled matrix product: store(row, column, dot(left[row], right[column])), summed in f32.
//
// A workgroup computes a tile of `rows` x `columns`. Both operands pass through workgroup memory, `depth` values of
// each row at a time, decoded on the way; those of the next `ahead` steps are loaded while earlier ones are multiplied.
// Rows and columns past the end repeat the last one, and are not stored.
//
// With matrix units, the operands are f16 and each of `across` x `down` subgroups takes a block of fragments. Without
// them, the operands are f32 and each of 16 x 16 threads keeps its share of the tile in registers.
//
// A tile nearly always takes one pass over its operands. It takes more if that pass finds values that do not fit in
// f16, as `gemm_scaling.wgsl` describes, or if the left operand is a cotangent and the right one is not finite. Then
// the terms at which all of the tile's left rows are zero are left out.
//
// A routed product gives each tile its own expert and its own list of rows, in which NONE marks a gap.

{% from "decode.wgsl" import operand %}
{{ operand("left", left) }}
{{ operand("right", right) }}

const NONE = 0xffffffffu;
{% set sides = [("left", left, rows, 0), ("right", right, columns, rows)] %}
{% set watched = fragment and (left.dtype != "f16" or right.dtype != "f16") %}
{# Metal loads fragments only from arrays of scalars, and only it has the small ones. #}
{% set scalars = fragment == 8 %}
{# The padding puts neighbouring rows in different banks. #}
{% set pitch = depth // 4 + (2 if fragment else 1) %}
{% set unit = 4 if scalars else 1 %}
var<workgroup> staged: array<{{ "f16" if scalars else "vec4<f16>" if fragment else "vec4f" }}, {{ (rows + columns) * pitch * unit }}>;
{% if fragment %}
{% set block_rows = rows // down // fragment %}
{% set block_columns = columns // across // fragment %}
var<workgroup> finished: array<f32, {{ across * down * fragment * fragment }}>;
{% else %}
{% set block_rows = rows // 16 %}
{% set block_columns = columns // 16 %}
{% endif %}

{% set repeats = watched or right.skips_zeros %}
{% if repeats %}
// What the threads found in a pass. Fragments must be aligned to 16 bytes, which WGSL cannot ask for, so every
// workgroup variable here is a multiple of that size.
var<workgroup> findings: array<atomic<u32>, 4>;
const NEEDS_SCALING = 1u;
const NOT_FINITE = 2u;

fn sum_of_magnitudes(values: array<vec4f, 2>) -> f32 { return dot(abs(values[0]) + abs(values[1]), vec4f(1.0)); }
{% endif %}
{% if watched %}
{% include "gemm_scaling.wgsl" %}
{% endif %}
{% if right.skips_zeros %}
// A bit for each term of a step at which some left row is not zero.
var<workgroup> live_terms: array<atomic<u32>, 4>;
const BITS = vec4u(1u, 2u, 4u, 8u);

fn mark_live(values: array<vec4f, 2>, chunk: u32) {
    let is_live = array((bitcast<vec4u>(values[0]) << vec4u(1u)) != vec4u(), (bitcast<vec4u>(values[1]) << vec4u(1u)) != vec4u());
    let bits = dot(vec4u(is_live[0]) + 16u * vec4u(is_live[1]), BITS);
    atomicOr(&live_terms[chunk / 4u], bits << (chunk % 4u * 8u));
}

fn only_live(values: array<vec4f, 2>, chunk: u32) -> array<vec4f, 2> {
    let bits = vec4u(atomicLoad(&live_terms[chunk / 4u]) >> (chunk % 4u * 8u));
    return array(select(vec4f(), values[0], (bits & BITS) != vec4u()), select(vec4f(), values[1], (bits & (16u * BITS)) != vec4u()));
}
{% endif %}

// Where row `i` of a band of tiles goes in the output.
fn output_row(band: u32, i: u32) -> u32 {
{% if routing == "tiled" %}
    return table(band, 1u + i);
{% elif routing == "direct" %}
    return select(NONE, band, i == 0u);
{% else %}
    let row = band % {{ bands }} * {{ rows }}u + i;
    return select(NONE, band / {{ bands }} * {{ m }} + row, row < {{ m }});
{% endif %}
}

{# Each thread moves a few chunks of each operand, its slots, at every step. #}
{% macro each_slot() %}
{% for name, o, size, offset in sides %}
{% set per_row = depth // (4 * o.quads) %}
{% for slot in range((size * per_row + threads - 1) // threads) %}
{% set id = "(thread + " ~ slot * threads ~ "u)" %}
{{ caller(name, o, name ~ slot, offset, per_row, id ~ " < " ~ size * per_row ~ "u" if (slot + 1) * threads > size * per_row else "true",
    (id ~ " / " ~ per_row ~ "u % " ~ size ~ "u") if o.along_k else (id ~ " % " ~ size ~ "u"),
    (id ~ " % " ~ per_row ~ "u") if o.along_k else (id ~ " / " ~ size ~ "u % " ~ per_row ~ "u")) }}
{% endfor %}
{% endfor %}
{% endmacro %}

{% macro fetch(step) %}
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
{% for later in range(ahead) %}
{% set c = "(" ~ step ~ " + " ~ later ~ "u) * " ~ per_row ~ "u + " ~ chunk %}
            if {{ exists }} { {{ slot }}_next{{ later }} = {{ name }}_fetch({{ slot }}_source, {{ "min(" ~ c ~ ", " ~ o.chunks ~ " - 1u)" if ragged else c }}); }
{% endfor %}
{%- endcall %}
{% endmacro %}

{% macro is_inside(o, per_row, chunk) %}
{{ "step * " ~ per_row ~ "u + " ~ chunk ~ " < " ~ o.chunks if ragged else "true" }}
{%- endmacro %}

{# Puts the `values` of a slot's chunk in workgroup memory, or zeros if it is not `inside` its row. #}
{% macro stage(o, slot, offset, row, chunk) %}
                let at = ({{ offset }}u + {{ row }}) * {{ pitch }}u + {{ chunk }} * {{ o.quads }}u;
{% for q in range(o.quads) %}
{% if fragment and o.dtype == "f16" and o.words %}
                let quad{{ q }} = bitcast<vec4<f16>>(select(vec2u(), vec2u({{ slot }}_chunk[{{ 2 * q }}], {{ slot }}_chunk[{{ 2 * q + 1 }}]), inside));
{% else %}
                let quad{{ q }} = vec4<{{ "f16" if fragment else "f32" }}>(select(vec4f(), values[{{ q }}], inside));
{% endif %}
{% for i in range(unit) %}
                staged[(at + {{ q }}u) * {{ unit }}u + {{ i }}u] = quad{{ q }}{{ "[" ~ i ~ "]" if scalars else "" }};
{% endfor %}
{% endfor %}
{% endmacro %}

@compute @workgroup_size({{ threads }})
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
{% if fragment %}
    @builtin(subgroup_id) subgroup: u32,
{% endif %}
) {
    let band = ({{ first }} + group.x) / {{ strips }};
    let first_column = ({{ first }} + group.x) % {{ strips }} * {{ columns }}u;
    let first_row = output_row(band, 0u);
    if first_row == NONE { return; }
    let matrix = {{ "table(band, 0u)" if routing == "tiled" else "expert_of(band)" if routing else "band / " ~ bands }};

{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
{% if name == "left" %}
    let {{ slot }}_row = output_row(band, {{ row }});
    let {{ slot }}_source = {{ "source_of" if routing else "" }}(select({{ slot }}_row, first_row, {{ slot }}_row == NONE));
{% else %}
    let {{ slot }}_source = matrix * {{ n }} + min(first_column + {{ row }}, {{ n }} - 1u);
{% endif %}
{% for later in range(ahead) %}
    var {{ slot }}_next{{ later }}: {{ name }}_chunk;
{% endfor %}
{%- endcall %}
{% for i in range(block_rows) %}
{% for j in range(block_columns) %}
    var sum{{ i }}_{{ j }}: {{ "coop_mat" ~ fragment ~ "x" ~ fragment ~ "<f32, C>" if fragment else "f32" }};
{% endfor %}
{% endfor %}

    var is_scaled = false;
    var skips_dead_terms = false;
{% if watched %}
    // This thread's results from earlier bands of the left rows' values.
    var earlier: array<f32, {{ (rows * columns + threads - 1) // threads + block_rows * block_columns }}>;
    var has_earlier = false;
{% endif %}
{% if repeats %}
    loop {
        if thread < 4u { atomicStore(&findings[thread], 0u); }
{% else %}
    {
{% endif %}
{% if watched %}
        start_pass(thread);
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
{% if o.dtype != "f16" and name == "left" %}
        var {{ slot }}_seen = Seen();
{% elif o.dtype != "f16" %}
        var {{ slot }}_peak = 0.0;
        var {{ slot }}_gain = 1.0;
        if is_scaled { {{ slot }}_gain = gain_of({{ offset }}u + {{ row }}); }
{% endif %}
{%- endcall %}
{% endif %}
        var right_magnitudes = 0.0;
{% for i in range(block_rows) %}
{% for j in range(block_columns) %}
        sum{{ i }}_{{ j }} = {{ "coop_mat" ~ fragment ~ "x" ~ fragment ~ "<f32, C>()" if fragment else "0.0" }};
{% endfor %}
{% endfor %}
{{ fetch("0u") }}
        for (var first_step = 0u; first_step < {{ steps }}; first_step += {{ ahead }}u) {
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
{% for later in range(ahead) %}
        let {{ slot }}_now{{ later }} = {{ slot }}_next{{ later }};
{% endfor %}
{%- endcall %}
{% for later in range(ahead) %}
        {
            let step = first_step + {{ later }}u;
{% if right.skips_zeros %}
            if skips_dead_terms {
                if thread < 4u { atomicStore(&live_terms[thread], 0u); }
                workgroupBarrier();
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
{% if name == "left" %}
                if {{ exists }} { mark_live(left_values({{ slot }}_now{{ later }}, 1.0), {{ chunk }}); }
{% endif %}
{%- endcall %}
                workgroupBarrier();
            }
{% endif %}
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
{% set is_watched = fragment and o.dtype != "f16" %}
            if {{ exists }} {
                let {{ slot }}_chunk = {{ slot }}_now{{ later }};
                let inside = {{ is_inside(o, per_row, chunk) }};
                var values = {{ name }}_values({{ slot }}_chunk, {{ slot ~ "_gain" if is_watched and name == "right" else "1.0" }});
{% if o.skips_zeros %}
                if skips_dead_terms { values = only_live(values, {{ chunk }}); }
                right_magnitudes += sum_of_magnitudes(values);
{% endif %}
{% if is_watched and name == "left" %}
                {{ slot }}_seen = watch({{ slot }}_seen, values, inside);
{% elif is_watched %}
                {{ slot }}_peak = max({{ slot }}_peak, {{ "right_peak(" ~ slot ~ "_chunk)" if o.group_size else "largest_magnitude(values)" }});
{% endif %}
{{ stage(o, slot, offset, row, chunk) }}
            }
{%- endcall %}
            workgroupBarrier();
{% if later == 0 %}
            if step + {{ ahead }}u < {{ steps }} {
{{ fetch("step + " ~ ahead ~ "u") }}
            }
{% endif %}
{% if fragment and left.dtype != "f16" %}
            // The left chunks are loaded and staged again here, because a branch in the staging above costs every pass
            // 4%.
            if is_scaled {
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
{% if name == "left" %}
                if {{ exists }} && {{ is_inside(o, per_row, chunk) }} {
                    let inside = true;
                    let values = take_band(left_values(left_fetch({{ slot }}_source, step * {{ per_row }}u + {{ chunk }}), 1.0), {{ row }});
{{ stage(o, slot, offset, row, chunk) }}
                }
{% endif %}
{%- endcall %}
                workgroupBarrier();
            }
{% endif %}
{% if fragment %}
            if {{ "subgroup < " ~ across * down ~ "u" if spare_subgroups else "true" }} {
                let a = subgroup / {{ across }}u * {{ block_rows * fragment * pitch }}u;
                let b = {{ rows * pitch }}u + subgroup % {{ across }}u * {{ block_columns * fragment * pitch }}u;
{% for k in range(0, depth // 4, fragment // 4) %}
                {
{% for i in range(block_rows) %}
                    let a{{ i }} = coopLoadT<coop_mat{{ fragment }}x{{ fragment }}<f16, A>>(&staged[(a + {{ i * fragment * pitch + k }}u) * {{ unit }}u], {{ pitch * unit }}u);
{% endfor %}
{% for j in range(block_columns) %}
                    let b{{ j }} = coopLoad<coop_mat{{ fragment }}x{{ fragment }}<f16, B>>(&staged[(b + {{ j * fragment * pitch + k }}u) * {{ unit }}u], {{ pitch * unit }}u);
{% for i in range(block_rows) %}
                    sum{{ i }}_{{ j }} = coopMultiplyAdd(a{{ i }}, b{{ j }}, sum{{ i }}_{{ j }});
{% endfor %}
{% endfor %}
                }
{% endfor %}
            }
{% else %}
{% for k in range(depth // 4) %}
            {
{% for j in range(block_columns) %}
                let b{{ j }} = staged[{{ k }}u + ({{ rows + 16 * j }}u + thread % 16u) * {{ pitch }}u];
{% endfor %}
{% for i in range(block_rows) %}
                let a{{ i }} = staged[{{ k }}u + ({{ 16 * i }}u + thread / 16u) * {{ pitch }}u];
{% for j in range(block_columns) %}
                sum{{ i }}_{{ j }} = fma(a{{ i }}.w, b{{ j }}.w, fma(a{{ i }}.z, b{{ j }}.z, fma(a{{ i }}.y, b{{ j }}.y, fma(a{{ i }}.x, b{{ j }}.x, sum{{ i }}_{{ j }}))));
{% endfor %}
{% endfor %}
            }
{% endfor %}
{% endif %}
            workgroupBarrier();
        }
{% endfor %}
        }
{% if repeats %}
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
{% if fragment and o.dtype != "f16" and name == "left" %}
        if !is_scaled { report_left({{ row }}, {{ slot }}_seen); }
{% elif fragment and o.dtype != "f16" %}
        atomicMax(&peaks[{{ offset }}u + {{ row }}], magnitude({{ slot }}_peak));
{% endif %}
{%- endcall %}
{% if right.skips_zeros %}
        if !is_finite(right_magnitudes) && !skips_dead_terms && !is_scaled { atomicOr(&findings[0], NOT_FINITE); }
{% endif %}
{% if watched %}
        workgroupBarrier();
        if needs_another_pass(thread, is_scaled) { atomicOr(&findings[0], NEEDS_SCALING); }
{% endif %}
        let found = workgroupUniformLoad(&findings[0]);
{% if right.skips_zeros %}
        if (found & NOT_FINITE) != 0u {
            skips_dead_terms = true;
            continue;
        }
{% endif %}
{% endif %}

        // One copy of the epilogue serves every block of the tile.
{% if fragment %}
        let is_last = {{ "found == 0u" if watched else "true" }};
        var cell = 0u;
        for (var block = 0u; block < {{ block_rows * block_columns }}u && (is_last || is_scaled); block++) {
            if subgroup < {{ across * down }}u {
                let at = subgroup * {{ fragment * fragment }}u;
                switch block {
{% for i in range(block_rows) %}
{% for j in range(block_columns) %}
                    case {{ i * block_columns + j }}u { coopStoreT(sum{{ i }}_{{ j }}, &finished[at], {{ fragment }}u); }
{% endfor %}
{% endfor %}
                    default {}
                }
            }
            workgroupBarrier();
            for (var at = thread; at < {{ across * down * fragment * fragment }}u; at += {{ threads }}u) {
                let owner = at / {{ fragment * fragment }}u;
                let i = (owner / {{ across }}u * {{ block_rows }}u + block / {{ block_columns }}u) * {{ fragment }}u + at / {{ fragment }}u % {{ fragment }}u;
                let j = (owner % {{ across }}u * {{ block_columns }}u + block % {{ block_columns }}u) * {{ fragment }}u + at % {{ fragment }}u;
                var sum = finished[at];
{% if watched %}
                if is_scaled {
                    sum = unscaled(sum, i, {{ rows }}u + j);
                    if has_earlier { sum += earlier[cell]; }
                    if !is_last { earlier[cell] = sum; }
                    cell++;
                }
{% endif %}
                let row = output_row(band, i);
                if is_last && row != NONE && first_column + j < {{ n }} { store(row, first_column + j, sum); }
            }
            workgroupBarrier();
        }
{% else %}
        var sums = array({% for i in range(block_rows) %}{% for j in range(block_columns) %}sum{{ i }}_{{ j }}, {% endfor %}{% endfor %});
        for (var block = 0u; block < {{ block_rows * block_columns }}u; block++) {
            let row = output_row(band, block / {{ block_columns }}u * 16u + thread / 16u);
            let column = first_column + block % {{ block_columns }}u * 16u + thread % 16u;
            if row != NONE && column < {{ n }} { store(row, column, sums[block]); }
        }
{% endif %}
{% if watched %}
        if is_last { break; }
        choose_ceilings(thread, is_scaled);
        has_earlier = is_scaled;
        is_scaled = true;
{% elif repeats %}
        break;
{% endif %}
    }
}
