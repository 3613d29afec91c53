//! GGML's byte layout, in which a block's scale sits beside its codes.

use half::f16;

/// Bytes in a Q4_0 block: an f16 scale, then byte `j` holds value `j` low and value `j + 16` high.
pub const Q4_0_BYTES: usize = 18;

/// Splits whole Q4_0 blocks into codes, in the order of their values, and scales.
pub fn split_q4_0(blocks: &[u8]) -> (Vec<u32>, Vec<f16>) {
    let blocks = blocks.chunks_exact(Q4_0_BYTES);
    let scales = blocks.clone().map(|block| f16::from_le_bytes([block[0], block[1]])).collect();
    let codes = blocks.flat_map(|block| {
        let code = move |i: usize| u32::from(block[2 + i % 16] >> (i / 16 * 4) & 15);
        (0..4).map(move |word| (0..8).fold(0, |packed, i| packed | code(word * 8 + i) << (4 * i)))
    });
    (codes.collect(), scales)
}
