// A few vectors times the rows of a quantized matrix, on matrix units: store(part, v, row, dot(vectors[v], w[row])).
//
// The vectors are stationary. Each subgroup takes a slab of the terms, and keeps that slab of VECTORS vectors in its
// registers, as fragments. The workgroup's share of the rows then streams past, in tiles of FRAGMENT rows. A subgroup
// decodes its slab of a tile into workgroup memory of its own, so it waits for the others only to add up the slabs.
//
// A slab of a vector or of a tile that is too large or too small for f16 is scaled by a power of two, as
// `gemm_slab_scaling.wgsl` describes. One that spans more than f16 can is multiplied in f32 instead, slowly. Parts,
// bands, segments, pairs and siblings are as in `matvec_few.wgsl`.

fn multiply_in_floats(share: Share, place: u32, matrix: u32) {
    const EIGHTS = w::CHUNK / 8u;
    for (var output = share.lane; output < hidden_bits(OUTPUTS); output += LANES) {
        let row = weight_row(share, place + output % FRAGMENT);
        var sum = 0.0;
        for (var c = share.first_unit * OWN; c < min((share.first_unit + UNITS) * OWN, TERMS / w::CHUNK); c++) {
            var x: w::Values;
            @unroll for (var i = 0u; i < EIGHTS; i++) {
                let values = vectors::decode(vectors::fetch(source_of(share, output / FRAGMENT), c * EIGHTS + i), 1.0);
                x[2u * i] = values[0];
                x[2u * i + 1u] = values[1];
            }
            let chunk = fetch_chunk(share.sibling, matrix, row, c);
            @unroll for (var m = 0u; m < MATRICES; m++) {
                if m == matrix { sum += w[m]::dot_product(chunk, x); }
            }
        }
        partial[share.subgroup * CELLS + output] = sum;
    }
}

fn fetch_tile(share: Share, place: u32, matrix: u32) -> Tile {
    var tile: Tile;
    @unroll for (var m = 0u; m < SIBLINGS * MATRICES; m++) {
        if share.sibling.number == m / MATRICES && matrix == m % MATRICES {
            @unroll for (var slot = 0u; slot < SLOTS; slot++) {
                let run = w[m]::fetch(weight_row(share, place + row_of(share, slot)), own_unit(share));
                @unroll for (var j = 0u; j < OWN; j++) { tile[slot][j] = chunk_of(run, j); }
            }
        }
    }
    return tile;
}

fn run(number: u32, subgroup: u32, lane: u32) {
    const ROUNDS = (OUTPUTS + THREADS - 1u) / THREADS;
    let thread = subgroup * LANES + lane;
    let sibling = sibling_at(number);
    let part = sibling.unit / BANDS % PARTS;
    let first_row = sibling.unit / (BANDS * PARTS) * size::share;
    let first_unit = (part * SUBGROUPS + subgroup) * UNITS;
    let share = Share(sibling, first_row, sibling.unit % BANDS * VECTORS, first_unit, subgroup, lane);

    var stored: array<Eights, VECTOR_SLOTS>;
    var next: Tile;
    if keeps_loads_here(number) {
        @unroll for (var slot = 0u; slot < VECTOR_SLOTS; slot++) {
            stored[slot] = fetch_vector(share, slot);
        }
        next = fetch_tile(share, 0u, 0u);
    }
    wait_for_subgroup();

    var halves: array<VectorUnit, VECTOR_SLOTS>;
    var are_in_range = first_unit + 4u < TERMS / 32u;
    @unroll for (var slot = 0u; slot < VECTOR_SLOTS; slot++) {
        halves[slot] = in_halves(stored[slot], 1.0);
        @if(!vectors::IS_F16) are_in_range &= needs_no_scaling(halves[slot]);
    }
    var vectors_fit = true;
    var vector_factor = 1.0;
    @if(!vectors::IS_F16)
    if !subgroupAll(are_in_range) {
        vectors_fit = scale_vectors(share, &halves);
        wait_for_subgroup();
        vector_factor = factors[subgroup * FRAGMENT + lane % VECTORS];
    }
    // The rows of the fragments past the vectors are whatever the memory held, and their results are not used.
    @unroll var held: array<array<Left, STEP_FRAGMENTS>, 4u>;
    @unroll for (var step = 0u; step < 4u; step++) {
        @unroll for (var slot = 0u; slot < VECTOR_SLOTS; slot++) {
            let low = select(vec4<f16>(), halves[slot][step][0], has_unit(share));
            put(share, slot, array(low, select(vec4<f16>(), halves[slot][step][1], has_unit(share))));
        }
        wait_for_subgroup();
        @unroll for (var i = 0u; i < STEP_FRAGMENTS; i++) {
            held[step][i] = coopLoadT<Left>(&staged[fragment_at(share, i)], PITCH * QUAD_ELEMENTS);
        }
        wait_for_subgroup();
    }

    for (var place = 0u; place < hidden_bits(size::share); place += FRAGMENT) {
        var totals: array<array<f32, MATRICES>, ROUNDS>;
        @unroll for (var m = 0u; m < MATRICES; m++) {
            let tile = next;
            @if(m + 1u < MATRICES) next = fetch_tile(share, place, m + 1u);
            @else if place + FRAGMENT < size::share { next = fetch_tile(share, place + FRAGMENT, 0u); }

            var peaks: array<f32, SLOTS>;
            @unroll for (var slot = 0u; slot < SLOTS; slot++) {
                peaks[slot] = max(w[m]::peak_of(tile[slot][0]), w[m]::peak_of(tile[slot][OWN - 1u]));
            }
            let scaling = tile_scaling(share, peaks);
            var decoders: array<array<codes[m]::Decoder, OWN>, SLOTS>;
            @unroll for (var i = 0u; i < SLOTS * OWN; i++) {
                decoders[i / OWN][i % OWN] = codes[m]::decoder(tile[i / OWN][i % OWN], scaling.gain, true);
            }
            var sums = Sum();
            @unroll for (var step = 0u; step < 4u; step++) {
                const C = step * OWN / 4u;
                @unroll for (var slot = 0u; slot < SLOTS; slot++) {
                    put(share, slot, codes[m]::decode_eight(tile[slot][C], decoders[slot][C], step % (4u / OWN)));
                }
                wait_for_subgroup();
                @unroll for (var i = 0u; i < STEP_FRAGMENTS; i++) {
                    let right = coopLoad<Right>(&staged[fragment_at(share, i)], PITCH * QUAD_ELEMENTS);
                    sums = coopMultiplyAdd(held[step][i], right, sums);
                }
                wait_for_subgroup();
            }

            workgroupBarrier();
            let fits = vectors_fit & scaling.fits;
            coopStoreT(sums, &partial[subgroup * CELLS], FRAGMENT);
            let factor = select(1.0, vector_factor * scaling.factor, fits);
            if lane < VECTORS { factors[subgroup * FRAGMENT + lane] = factor; }
            wait_for_subgroup();
            if !fits { multiply_in_floats(share, place, m); }
            workgroupBarrier();
            @unroll for (var i = 0u; i < ROUNDS * SUBGROUPS; i++) {
                const SLAB = i % SUBGROUPS;
                let output = min(i / SUBGROUPS * THREADS + thread, OUTPUTS - 1u);
                let total = select(totals[i / SUBGROUPS][m], 0.0, SLAB == 0u);
                let slab_factor = factors[SLAB * FRAGMENT + output / FRAGMENT];
                totals[i / SUBGROUPS][m] = fma(partial[SLAB * CELLS + output], slab_factor, total);
            }
        }
        @unroll for (var i = 0u; i < ROUNDS; i++) {
            let output = i * THREADS + thread;
            let vector = share.first_vector + output / FRAGMENT;
            let row = share.first_row + place + output % FRAGMENT;
            if output < OUTPUTS && vector < size::vectors && row < sibling.rows {
                store_results(sibling, part, vector, row, totals[i]);
            }
        }
    }
}
