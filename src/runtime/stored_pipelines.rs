//! wgpu's pipeline cache, kept on disk so that a later run need not compile a kernel again. Only Vulkan has one.
//!
//! A cache can only grow, and a program may meet new kernels for as long as it lives. So each kernel has a cache of its
//! own, which is in memory only while that kernel compiles, and a file of its own. A file is a checksum, followed by
//! wgpu's data. If one cannot be read or written, the kernel is simply compiled.

use std::cmp::Reverse;
use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use tempfile::NamedTempFile;

/// Its number is the version of the files' format.
const FOLDER: &str = "pipelines-1";
/// The oldest files are deleted to keep within these.
const MAX_FILES: usize = 1024;
const MAX_BYTES: u64 = 128 << 20;

#[derive(Clone)]
pub struct StoredPipelines {
    folder: PathBuf,
}

/// The same in every run of a program.
fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

impl StoredPipelines {
    /// Those of `device` under `folder`, if it has pipeline caches.
    pub fn new(folder: &Path, device: &wgpu::Device) -> Option<Self> {
        let adapter = wgpu::util::pipeline_cache_key(&device.adapter_info())?;
        let folder = folder.join(FOLDER).join(adapter);
        device.features().contains(wgpu::Features::PIPELINE_CACHE).then_some(Self { folder })
    }

    /// Calls `compile` with the cache of `kernel`, and stores what the driver adds to that.
    pub fn compile<T>(
        &self,
        device: &wgpu::Device,
        kernel: impl Hash,
        compile: impl FnOnce(&wgpu::PipelineCache) -> T,
    ) -> T {
        let path = self.path(kernel);
        let stored = read(&path);
        // With `fallback`, the data of another driver gives an empty cache.
        let descriptor = wgpu::PipelineCacheDescriptor { label: None, data: stored.as_deref(), fallback: true };
        // SAFETY: the data came from `get_data`, and its checksum shows that it has not been damaged since.
        #[allow(unsafe_code)]
        let cache = unsafe { device.create_pipeline_cache(&descriptor) };
        let size_before = cache.get_data().map_or(0, |data| data.len());
        let pipeline = compile(&cache);
        if let Some(data) = cache.get_data().filter(|data| data.len() > size_before)
            && let Err(error) = self.write(&path, &data)
        {
            tracing::debug!(%error, ?path, "a compiled kernel was not stored");
        }
        pipeline
    }

    fn path(&self, kernel: impl Hash) -> PathBuf {
        self.folder.join(format!("{:016x}", hash(kernel)))
    }

    /// Another program that reads meanwhile finds the old file or the new one, whole.
    fn write(&self, path: &Path, data: &[u8]) -> io::Result<()> {
        fs::create_dir_all(&self.folder)?;
        let mut file = NamedTempFile::new_in(&self.folder)?;
        file.write_all(&[&hash(data).to_le_bytes(), data].concat())?;
        file.persist(path)?;
        self.delete_oldest(MAX_FILES, MAX_BYTES)
    }

    fn delete_oldest(&self, most_files: usize, most_bytes: u64) -> io::Result<()> {
        // Another thread or program may be deleting the same files, so one that has gone is no error.
        let listed = fs::read_dir(&self.folder)?.flatten();
        let mut files = Vec::from_iter(listed.filter_map(|file| Some((file.metadata().ok()?, file.path()))));
        files.sort_by_key(|(metadata, _)| Reverse(metadata.modified().ok()));
        let mut bytes = 0;
        for (number, (metadata, path)) in files.into_iter().enumerate() {
            bytes += metadata.len();
            if number >= most_files || bytes > most_bytes {
                drop(fs::remove_file(path));
            }
        }
        Ok(())
    }
}

/// The data in a file, unless that is missing or damaged. A driver may crash on damaged data.
fn read(path: &Path) -> Option<Vec<u8>> {
    let file = fs::read(path).ok()?;
    let (checksum, data) = file.split_first_chunk()?;
    (u64::from_le_bytes(*checksum) == hash(data)).then(|| data.to_vec())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::{Duration, SystemTime};

    #[test]
    fn a_file_gives_its_data_back_unless_it_is_damaged() {
        let folder = tempfile::tempdir().unwrap();
        let stored = StoredPipelines { folder: folder.path().join("new") };
        let path = stored.path("kernel");
        assert_eq!(read(&path), None);
        stored.write(&path, b"machine code").unwrap();
        assert_eq!(read(&path).unwrap(), b"machine code");
        assert_eq!(read(&stored.path("another kernel")), None);

        let whole = fs::read(&path).unwrap();
        for place in 0..whole.len() {
            let mut changed = whole.clone();
            changed[place] ^= 1;
            for damaged in [&changed, &whole[..place]] {
                fs::write(&path, damaged).unwrap();
                assert_eq!(read(&path), None);
            }
        }
    }

    #[test]
    fn the_oldest_files_go_first() {
        let folder = tempfile::tempdir().unwrap();
        let stored = StoredPipelines { folder: folder.path().into() };
        for kernel in 0..5 {
            stored.write(&stored.path(kernel), &[0; 92]).unwrap();
            let file = fs::File::options().append(true).open(stored.path(kernel)).unwrap();
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(kernel)).unwrap();
        }
        let kept = || Vec::from_iter((0..5u64).filter(|&kernel| stored.path(kernel).exists()));
        stored.delete_oldest(4, 1000).unwrap();
        assert_eq!(kept(), [1, 2, 3, 4]);
        stored.delete_oldest(4, 250).unwrap();
        assert_eq!(kept(), [3, 4]);
    }

    #[test]
    fn the_driver_takes_its_own_data_and_ignores_that_of_another() {
        let (folder, device) = (tempfile::tempdir().unwrap(), crate::runtime::open(None, false).unwrap().device);
        let Some(stored) = StoredPipelines::new(folder.path(), &device) else {
            return assert_ne!(device.adapter_info().backend, wgpu::Backend::Vulkan);
        };
        let contents = || stored.compile(&device, "kernel", |cache| cache.get_data().unwrap());
        let empty = contents();
        assert!(!stored.path("kernel").exists(), "nothing was added, so nothing is stored");
        for data in [&empty[..], b"from another driver"] {
            stored.write(&stored.path("kernel"), data).unwrap();
            assert_eq!(contents(), empty);
        }
    }
}
