//! The files of `shaders/`, built into the library.

use super::tokens::File;
use std::sync::OnceLock;

macro_rules! files {
    ($($name:ident)*) => {
        /// The file `shaders/NAME.wgsl`.
        pub fn file(name: &str) -> &'static File {
            match name {
                $(stringify!($name) => {
                    static FILE: OnceLock<File> = OnceLock::new();
                    let source = include_str!(concat!("../../shaders/", stringify!($name), ".wgsl"));
                    FILE.get_or_init(|| File::new(stringify!($name), source))
                })*
                _ => panic!("there is no shaders/{name}.wgsl"),
            }
        }
    };
}

files! {
    attention_keys attention_merge attention_norm attention_own_rows attention_portable attention_share attention_subgroups online_softmax
    attention_fragments attention_operand attention_rows attention_tiled attention_tiles
    bytes dense dot fragments halves quantized staged_dot staging
    checks guards scratch
    complex
    gemm gemm_codes gemm_operand gemm_scaling gemm_slab_scaling gemm_slabs gemm_stationary gemm_zeros
    lanes lines siblings totals
    matvec matvec_batch matvec_few matvec_staged vecmat
    quantize
    histogram
    sort_merge sort_pairs sort_ranks sort_runs sort_tiles
}
