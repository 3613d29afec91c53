// The tiled matrix product: store(row, column, dot(left[row], right[column])), summed in f32.
//
// A workgroup computes a tile of `rows` x `columns`. Both operands pass through workgroup memory, `depth` values of
// each row at a time, decoded on the way; those of the next `ahead` steps are loaded while earlier ones are multiplied.
// Rows and columns past the end repeat the last one, and are not stored.
//
// With matrix units, the operands are f16 and each of `across` x `down` subgroups takes a block of fragments. An
// operand that was not f16 may not fit, so each of its rows is watched for its largest value. If one turns out too
// large or too small, the tile is done again with that row scaled by a power of two. Without matrix units, the operands
// are f32 and each of 16 x 16 threads keeps its share of the tile in registers.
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

{% if watched %}
// The peak of each row, and then whether to go again. Fragments must be aligned to 16 bytes, which WGSL cannot ask
// for, so every workgroup variable here is a multiple of that size.
var<workgroup> peaks: array<atomic<u32>, {{ rows + columns + 4 }}>;
const AGAIN = {{ rows + columns }}u;

// What a row is multiplied by: 1 if f16 holds it well, and otherwise what brings its largest value to 2^14.
fn gain_of(row: u32) -> f32 {
    let exponent = atomicLoad(&peaks[row]) >> 23u;
    let fits = (exponent >= 119u && exponent <= 141u) || exponent == 0u || exponent == 255u;
    return select(from_bits(min(268u - exponent, 253u) << 23u), 1.0, fits);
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
    var {{ slot }}_gain = 1.0;
    var {{ slot }}_peak = 0.0;
{%- endcall %}
{% for i in range(block_rows) %}
{% for j in range(block_columns) %}
    var sum{{ i }}_{{ j }}: {{ "coop_mat" ~ fragment ~ "x" ~ fragment ~ "<f32, C>" if fragment else "f32" }};
{% endfor %}
{% endfor %}

{% if watched %}
    for (var i = thread; i <= AGAIN; i += {{ threads }}u) { atomicStore(&peaks[i], 0u); }
    for (var attempt = 0u; attempt < 2u; attempt++)
{% endif %}
    {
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
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
            if {{ exists }} {
                let {{ slot }}_chunk = {{ slot }}_now{{ later }};
                let at = ({{ offset }}u + {{ row }}) * {{ pitch }}u + {{ chunk }} * {{ o.quads }}u;
                let inside = {{ "step * " ~ per_row ~ "u + " ~ chunk ~ " < " ~ o.chunks if ragged else "true" }};
                let values = {{ name }}_values({{ slot }}_chunk, {{ slot }}_gain);
{% if fragment and o.dtype != "f16" %}
                {{ slot }}_peak = max({{ slot }}_peak, {{ name }}_peak({{ slot }}_chunk));
{% endif %}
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
            }
{%- endcall %}
            workgroupBarrier();
{% if later == 0 %}
            if step + {{ ahead }}u < {{ steps }} {
{{ fetch("step + " ~ ahead ~ "u") }}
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
{% if watched %}
        if attempt == 1u { break; }
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
        atomicMax(&peaks[{{ offset }}u + {{ row }}], magnitude({{ slot }}_peak));
{%- endcall %}
        workgroupBarrier();
{% call(name, o, slot, offset, per_row, exists, row, chunk) each_slot() %}
        {{ slot }}_gain = gain_of({{ offset }}u + {{ row }});
        if {{ slot }}_gain != 1.0 { atomicStore(&peaks[AGAIN], 1u); }
{%- endcall %}
        if workgroupUniformLoad(&peaks[AGAIN]) == 0u { break; }
{% endif %}
    }

    // One copy of the epilogue serves every block of the tile.
{% if fragment %}
    for (var block = 0u; block < {{ block_rows * block_columns }}u; block++) {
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
            if atomicLoad(&peaks[AGAIN]) != 0u { sum = ieee_divide(ieee_divide(sum, gain_of(i)), gain_of({{ rows }}u + j)); }
{% endif %}
            let row = output_row(band, i);
            if row != NONE && first_column + j < {{ n }} { store(row, first_column + j, sum); }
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
}
