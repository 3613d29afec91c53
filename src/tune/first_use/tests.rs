use super::*;
use crate::Options;
use crate::plan::imagined;

fn open() -> Device {
    Device::with_options(Options { tuning_folder: None, ..Options::default() }).unwrap()
}

/// The same adapter, whose driver claims `caps`.
fn claiming(device: &Device, caps: Caps) -> Device {
    device.sibling(Target::new(caps)).unwrap()
}

#[test]
fn the_cases_reach_the_kernels_that_need_each_feature() {
    let (device, [_, _, (_, nvidia), _]) = (open(), imagined::adapters());
    let uses = |feature: &Feature, call: &str| {
        let plans = (feature.cases)(&device).into_iter().map(|case| device.plan_for([&case], &nvidia).unwrap());
        plans.filter(|plan| plan.shaders().any(|shader| shader.contains(call))).count()
    };
    assert_eq!([uses(&FEATURES[0], "subgroup"), uses(&FEATURES[2], "dot4I8Packed")], [5, 3]);
    assert!(uses(&FEATURES[1], "coopMultiplyAdd") >= 2);
    assert_eq!(uses(&FEATURES[3], "converted_f16_bits"), 2);
}

#[test]
fn an_honest_driver_keeps_all_its_features() {
    assert_eq!(open().first_failure().unwrap(), Settings::new());
}

#[test]
fn a_driver_that_claims_too_much_loses_that_feature_and_is_remembered() {
    let (device, folder) = (open(), tempfile::tempdir().unwrap());
    let caps = device.target().caps.clone();
    // A GPU might hang on a kernel that was made for other hardware.
    let Some(lanes) = caps.subgroup_size().filter(|_| device.adapter().software) else { return };

    let narrower = claiming(&device, Caps { subgroups: Some(lanes / 2..=lanes / 2), ..caps.clone() });
    assert_eq!(narrower.trusted_caps(None).unwrap().subgroups, None);

    // A lavapipe that has matrix units gets right even the shapes that it does not list.
    if caps.matrix_side.is_some() {
        return;
    }
    let boastful = claiming(&device, Caps { matrix_side: Some(16), ..caps.clone() });
    let trusted = boastful.trusted_caps(Some(folder.path())).unwrap();
    assert_eq!((trusted.matrix_side, trusted.subgroup_size()), (None, Some(lanes)));

    let file = TuningFile::of_checks(folder.path(), device.adapter(), &boastful.target().caps);
    let stored = file.settings().unwrap();
    assert!(stored.contains_key("matrix units"));
    for (version, matrix_side) in [(VERSION.1, Some(16)), ("0.0.1", None)] {
        file.store(Settings::from_iter([(VERSION.0.into(), version.into())])).unwrap();
        assert_eq!(boastful.trusted_caps(Some(folder.path())).unwrap().matrix_side, matrix_side);
    }
    assert_eq!(file.settings(), Some(stored));
}
