//! A progress bar for the hub's client.

use crate::progress::byte_bar;
use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use indicatif::ProgressBar;
use std::collections::HashMap;
use std::sync::Mutex;

/// A bar, and the bytes of each file so far.
pub struct DownloadBar(ProgressBar, Mutex<HashMap<String, u64>>);

impl DownloadBar {
    pub fn new() -> Self {
        Self(byte_bar("downloading"), Mutex::default())
    }
}

impl ProgressHandler for DownloadBar {
    fn on_progress(&self, event: &ProgressEvent) {
        match (event, self.1.lock()) {
            (ProgressEvent::Download(DownloadEvent::Start { total_bytes, .. }), _) => self.0.set_length(*total_bytes),
            (ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }), _) => {
                self.0.set_position(*bytes_completed)
            }
            (ProgressEvent::Download(DownloadEvent::Progress { files }), Ok(mut done)) => {
                done.extend(files.iter().map(|file| (file.filename.clone(), file.bytes_completed)));
                self.0.set_position(done.values().sum());
            }
            _ => {}
        }
    }
}
