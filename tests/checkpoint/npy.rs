//! NumPy's files.

use crate::common::*;
use lazuli::DType;
use lazuli::checkpoint::{load_npy, save_npy};
use std::fs;

#[test]
fn every_dtype_and_shape_comes_back() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    for (dtype, shape) in DTYPES.into_iter().zip([&[2, 3][..], &[], &[5], &[0, 2], &[1, 2, 3], &[7], &[3, 1]]) {
        let x = (Rng(1).array(gpu(), shape).abs() * 9).floor().astype(dtype);
        save_npy(&path, &x).unwrap();
        let back = load_npy(gpu(), &path).unwrap();
        assert_eq!(
            (back.shape(), back.dtype(), values(&back)),
            (shape, if dtype == DType::BF16 { DType::F32 } else { dtype }, values(&x))
        );
    }
}

#[test]
fn column_order_is_read_and_bad_files_are_errors() {
    let folder = tempfile::tempdir().unwrap();
    let read = |dtype: &str, shape: &str| {
        let header = format!("{{'descr': '{dtype}', 'fortran_order': True, 'shape': {shape}, }}\n");
        fs::write(
            folder.path().join("x.npy"),
            [b"\x93NUMPY\x01\x00", &[header.len() as u8, 0][..], header.as_bytes(), &[1, 2, 3, 4, 5, 6, 7, 8]].concat(),
        )
        .unwrap();
        load_npy(gpu(), folder.path().join("x.npy")).map(|x| values(&x)).map_err(|error| error.to_string())
    };
    assert_eq!(read("|u1", "(2, 3)"), Ok(vec![1.0, 3.0, 5.0, 2.0, 4.0, 6.0]));
    assert!(read("<f8", "(1,)").unwrap_err().contains("astype('float32')"));
    assert!(read("<f4", "(99999999999,)").unwrap_err().contains("x.npy: it is cut short"));
}

#[test]
fn a_tiny_file_cannot_claim_a_huge_header() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("x.npy");
    for (bytes, cause) in
        [(&b"\x93NUMPY\x02\x00\xff\xff\xff\xff{"[..], "not 4294967295"), (b"\x93NUMPY\x01\x00\x50\x00{", "cut short")]
    {
        fs::write(&path, bytes).unwrap();
        assert!(load_npy(gpu(), &path).unwrap_err().to_string().contains(cause));
    }
}

#[test]
fn saving_writes_through_a_link_and_keeps_the_mode() {
    use std::os::unix::fs::{PermissionsExt, symlink};
    let folder = tempfile::tempdir().unwrap();
    let [link, file] = ["link.npy", "file.npy"].map(|name| folder.path().join(name));
    symlink("file.npy", &link).unwrap();
    save_npy(&link, &gpu().arange(2)).unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
    save_npy(&link, &gpu().arange(3)).unwrap();
    assert_eq!(values(&load_npy(gpu(), &file).unwrap()), [0.0, 1.0, 2.0]);
    assert!(link.is_symlink() && file.metadata().unwrap().permissions().mode() & 0o777 == 0o600);
    assert_eq!(crate::listing(&folder), ["file.npy", "link.npy"]);
}
