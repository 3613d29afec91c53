//! GGML's byte layouts, in which a block's scales sit beside its codes, and splitting them into a format's arrays.

use super::Format;

/// Fills one block's share of one of the format's arrays.
type Extract = fn(&[u8], &mut [u8]);

#[derive(Clone, Copy)]
pub struct Layout {
    pub block_bytes: usize,
    /// The codes first, then the other parts in the order of the format's row.
    parts: &'static [Extract],
}

/// Packs the codes of a block, eight at a time: `eight(g)` has those from `8 * g` on, one in each byte.
#[inline(always)]
fn codes<const BITS: usize>(into: &mut [u8], eight: impl Fn(usize) -> u64) {
    for (group, into) in into.chunks_exact_mut(BITS).enumerate() {
        let x = eight(group);
        let x = x & 0x00ff_00ff_00ff_00ff | (x & 0xff00_ff00_ff00_ff00) >> (8 - BITS);
        let x = x & 0x0000_ffff_0000_ffff | (x & 0xffff_0000_ffff_0000) >> (16 - 2 * BITS);
        into.copy_from_slice(&(x & 0xffff_ffff | x >> 32 << (4 * BITS)).to_le_bytes()[..BITS]);
    }
}

const ONES: u64 = 0x0101_0101_0101_0101;

/// A field of `bits` from bit `shift` of each of the eight bytes at `at`.
#[inline(always)]
fn fields(block: &[u8], at: usize, shift: usize, bits: u32) -> u64 {
    (u64::from_le_bytes(block[at..at + 8].try_into().expect("eight bytes")) >> shift) & (ONES * ((1 << bits) - 1))
}

/// In the 16 bytes at `at`, byte `j` has code `j` low and code `j + 16` high.
#[inline(always)]
fn nibbles(block: &[u8], at: usize, group: usize) -> u64 {
    fields(block, at + group % 2 * 8, group / 2 * 4, 4)
}

/// The four bytes before the nibbles have each code's fifth bit.
#[inline(always)]
fn five_bits(block: &[u8], at: usize, group: usize) -> u64 {
    let spread = (u64::from(block[at - 4 + group]) * ONES) & 0x8040_2010_0804_0201;
    nibbles(block, at, group) | ((spread + 0x7f * ONES) & (0x80 * ONES)) >> 3
}

/// Each 32 bytes from `at` have 32 codes low and the next 32 high.
#[inline(always)]
fn wide_nibbles(block: &[u8], at: usize, group: usize) -> u64 {
    fields(block, at + group / 8 * 32 + group % 4 * 8, group / 4 % 2 * 4, 4)
}

fn copy<const AT: usize>(block: &[u8], into: &mut [u8]) {
    into.copy_from_slice(&block[AT..AT + into.len()]);
}

/// The 6-bit scales (`WHICH` = 0) or biases (1) of Q4_K and Q5_K. The last four of each lend their top bits' places.
fn six_bit_factors<const WHICH: usize>(block: &[u8], into: &mut [u8]) {
    for j in 0..4 {
        let first = block[4 + 4 * WHICH + j];
        (into[j], into[j + 4]) = (first & 63, block[12 + j] >> (4 * WHICH) & 15 | first >> 6 << 4);
    }
}

fn q6_k(block: &[u8], group: usize) -> u64 {
    let (half, quarter, offset) = (group / 16, group / 4 % 4, group % 4 * 8);
    fields(block, 64 * half + 32 * (quarter % 2) + offset, quarter / 2 * 4, 4)
        | fields(block, 128 + 32 * half + offset, 2 * quarter, 2) << 4
}

/// Each 32 bytes from `at` have 128 codes of 2 bits: the first 32 in their lowest bits, and so on.
#[inline(always)]
fn two_bits(block: &[u8], at: usize, group: usize) -> u64 {
    fields(block, at + group / 16 * 32 + group % 4 * 8, group / 4 % 4 * 2, 2)
}

/// Eight bytes have the low four bits of each scale, and four more the high two.
fn q3_k_scales(block: &[u8], into: &mut [u8]) {
    for (j, scale) in into.iter_mut().enumerate() {
        *scale = block[96 + j % 8] >> (j / 8 * 4) & 15 | (block[104 + j % 4] >> (j / 4 * 2) & 3) << 4;
    }
}

/// Two bytes have the high two bits of each scale, and four more the low four.
fn iq4_xs_scales(block: &[u8], into: &mut [u8]) {
    for (j, scale) in into.iter_mut().enumerate() {
        *scale = block[4 + j / 2] >> (j % 2 * 4) & 15 | (block[2 + j / 4] >> (j % 4 * 2) & 3) << 4;
    }
}

pub fn layout(format: Format) -> Option<Layout> {
    let (block_bytes, parts): (usize, &[Extract]) = match format {
        Format::Affine { .. } => return None,
        Format::Mxfp4 => (17, &[|b, to| codes::<4>(to, |g| nibbles(b, 1, g)), copy::<0>]),
        Format::Fp8 { group_size } => (group_size.checked_add(4)?, &[copy::<4>, copy::<0>]),
        Format::Q4_0 | Format::IQ4_NL => (18, &[|b, to| codes::<4>(to, |g| nibbles(b, 2, g)), copy::<0>]),
        Format::Q4_1 => (20, &[|b, to| codes::<4>(to, |g| nibbles(b, 4, g)), copy::<0>, copy::<2>]),
        Format::Q5_0 => (22, &[|b, to| codes::<5>(to, |g| five_bits(b, 6, g)), copy::<0>]),
        Format::Q5_1 => (24, &[|b, to| codes::<5>(to, |g| five_bits(b, 8, g)), copy::<0>, copy::<2>]),
        Format::Q8_0 => (34, &[|b, to| to.iter_mut().zip(&b[2..]).for_each(|(to, code)| *to = code ^ 0x80), copy::<0>]),
        Format::Q4_K => (
            144,
            &[
                |b, to| codes::<4>(to, |g| wide_nibbles(b, 16, g)),
                six_bit_factors::<0>,
                six_bit_factors::<1>,
                copy::<0>,
            ],
        ),
        Format::Q5_K => (
            176,
            &[
                |b, to| codes::<5>(to, |g| wide_nibbles(b, 48, g) | fields(b, 16 + g % 4 * 8, g / 4, 1) << 4),
                six_bit_factors::<0>,
                six_bit_factors::<1>,
                copy::<0>,
            ],
        ),
        Format::Q6_K => (210, &[|b, to| codes::<6>(to, |g| q6_k(b, g)), copy::<192>, copy::<208>]),
        Format::Q2_K => (84, &[|b, to| codes::<2>(to, |g| two_bits(b, 16, g)), copy::<0>, copy::<80>]),
        Format::Q3_K => (
            110,
            &[
                |b, to| codes::<3>(to, |g| two_bits(b, 32, g) | fields(b, g % 4 * 8, g / 4, 1) << 2),
                q3_k_scales,
                copy::<108>,
            ],
        ),
        Format::IQ4_XS => {
            (136, &[|b, to| codes::<4>(to, |g| nibbles(b, 8 + g / 4 * 16, g % 4)), iq4_xs_scales, copy::<0>])
        }
    };
    Some(Layout { block_bytes, parts })
}

impl Layout {
    /// Fills `into` with array number `part` of whole `blocks`.
    pub fn extract(&self, part: usize, blocks: &[u8], into: &mut [u8]) {
        let (share, extract) = (into.len() / (blocks.len() / self.block_bytes), self.parts[part]);
        blocks
            .chunks_exact(self.block_bytes)
            .zip(into.chunks_exact_mut(share))
            .for_each(|(block, into)| extract(block, into));
    }
}
