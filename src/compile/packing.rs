//! Where a loop kernel has more arrays than bindings, the smaller ones are copied into one buffer to be read, and out
//! of another that is written.

use crate::plan::Caps;

/// Each array of a pack starts at a multiple of this.
pub const ALIGNMENT: u64 = 16;
/// The status and the saved state, one pack to read, and one to write in three widths.
const OTHER_BINDINGS: usize = 2;
const PACK_BINDINGS: usize = 4;

/// Given the `sizes` in bytes of the arrays that a kernel reads and of those that it writes, the size up to which they
/// must be packed. It is 0 if none has to be, and there is none if packing is not enough.
pub fn pack_up_to(sizes: &[Vec<u64>; 2], caps: &Caps) -> Option<u64> {
    // An array that is larger than a binding may need two windows.
    let bindings = |bytes: &u64| 1 + usize::from(*bytes > caps.max_binding_bytes);
    let mut limits = Vec::from_iter(sizes.iter().flatten().copied().chain([0]));
    limits.sort_unstable();
    limits.dedup();
    limits.into_iter().find(|&limit| {
        let alone = sizes.iter().flatten().filter(|&&bytes| bytes > limit).map(bindings).sum::<usize>();
        let packed = |sizes: &Vec<u64>| {
            sizes.iter().filter(|&&bytes| bytes <= limit).map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum::<u64>()
        };
        alone + OTHER_BINDINGS + if limit > 0 { PACK_BINDINGS } else { 0 } <= caps.max_bindings
            && sizes.iter().all(|sizes| packed(sizes) <= caps.max_binding_bytes)
    })
}
