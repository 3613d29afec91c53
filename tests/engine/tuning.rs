//! Timing the kernels' shapes, and the profile that later devices load.

use lazuli::{DType, Device, Error, Options};
use serde_json::{Value, json};
use std::path::Path;

fn open(folder: Option<&Path>) -> Device {
    Device::with_options(Options { tuning_folder: folder.map(Into::into), ..Options::default() }).unwrap()
}

/// The threads in a workgroup of elementwise work, which is a setting.
fn map_threads(gpu: &Device) -> String {
    let shader = gpu.plan([&gpu.arange(999).astype(DType::F32)]).unwrap().shaders().next().unwrap();
    shader.split_once("@workgroup_size(").unwrap().1.split_once(')').unwrap().0.into()
}

#[test]
fn every_candidate_is_right_and_only_a_current_profile_is_loaded() {
    let scratch = tempfile::tempdir().unwrap();
    let folder = scratch.path().join("not yet made");
    let gpu = open(Some(&folder));
    let is_check = |file: std::fs::DirEntry| file.file_name().to_string_lossy().ends_with(".checked.json");
    let has_no_profile = folder.read_dir().into_iter().flatten().flatten().all(is_check);
    assert!(map_threads(&gpu) == "256" && has_no_profile, "opening a device times nothing");
    let tuned = gpu.tune().unwrap();
    assert!(tuned.settings.iter().all(|setting| setting.rejected.is_empty()), "{tuned}");
    assert_eq!(gpu.memory().live_bytes, 0);

    let built_in: Value = serde_json::from_str(include_str!("../../src/plan/tuning.json")).unwrap();
    assert_eq!(tuned.settings.len(), built_in["candidates"].as_object().unwrap().len());
    let stored: Value = serde_json::from_slice(&std::fs::read(&tuned.file).unwrap()).unwrap();
    for setting in &tuned.settings {
        assert_eq!(stored["settings"].get(setting.name).map(Value::to_string), setting.chosen);
    }

    let with = |contents: String| {
        std::fs::write(&tuned.file, contents).unwrap();
        map_threads(&open(Some(&folder)))
    };
    let profile = |version, driver: &Value, threads| {
        json!({ "version": version, "driver": driver, "settings": { "map_threads": threads } }).to_string()
    };
    let driver = &stored["driver"];
    assert_eq!(with(profile(1, driver, 64)), "64");
    assert_eq!(map_threads(&open(None)), "256");
    for stale in [profile(2, driver, 64), profile(1, &json!("an older one"), 64), profile(1, driver, 7), "{".into()] {
        assert_eq!(with(stale), "256");
    }
}

#[test]
fn tuning_needs_a_folder_that_can_be_made() {
    assert!(matches!(open(None).tune(), Err(Error::Invalid(cause)) if cause.contains("tuning_folder")));
    let file = tempfile::NamedTempFile::new().unwrap();
    let gpu = open(Some(&file.path().join("inside")));
    let error = gpu.tune().unwrap_err().to_string();
    assert!(error.contains("inside") && gpu.counters().dispatches == 0, "{error}");
}
