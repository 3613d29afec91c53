//! `lazuli devices` and `lazuli tune`

use crate::check::CHECKS;
use crate::timings::TIMINGS;
use indicatif::HumanBytes;
use lazuli::{Adapter, Device};
use serde_json::json;
use std::env::consts;
use std::io::{Write, stdout};

pub fn run(json: bool) -> anyhow::Result<()> {
    let adapters = lazuli::adapters()?;
    if json {
        return Ok(writeln!(stdout(), "{}", serde_json::to_string(&adapters)?)?);
    }
    for Adapter { name, backend, driver, software, max_array_bytes, .. } in adapters {
        let kind = if software { ", on the CPU" } else { "" };
        writeln!(stdout(), "{name} ({backend}, {driver}{kind}): buffers of up to {}", HumanBytes(max_array_bytes))?;
    }
    Ok(())
}

/// Everything that a bug report needs. Each line is printed as it is known, in case the driver then crashes.
pub fn report(with_checks: bool, with_timings: bool, json: bool) -> anyhow::Result<()> {
    let print = |line: String| if json { Ok(()) } else { writeln!(stdout(), "{line}") };
    let device = Device::new()?;
    let system = format!("lazuli {} on {} {}", env!("CARGO_PKG_VERSION"), consts::OS, consts::ARCH);
    print(format!("{system}\ndriver: {}\n{device:#?}\n", device.adapter().driver))?;
    let (mut checks, mut timings) = (Vec::new(), Vec::new());
    for (name, check) in CHECKS.iter().filter(|_| with_checks) {
        let error = check(&device).err().map(|error| error.to_string());
        print(format!("{name:32} {}", error.as_ref().map_or("ok".into(), |error| format!("FAILED: {error}"))))?;
        checks.push(json!({ "name": name, "error": error }));
    }
    for (name, unit, measure) in TIMINGS.iter().filter(|_| with_timings) {
        let outcome = measure(&device).map_err(|error| error.to_string());
        let text =
            outcome.as_ref().map_or_else(|error| format!("FAILED: {error}"), |value| format!("{value:.1} {unit}"));
        print(format!("{name:32} {text}"))?;
        timings.push(json!({ "name": name, "value": outcome.as_ref().ok(), "unit": unit, "error": outcome.err() }));
    }
    let failed = checks.iter().chain(&timings).filter(|line| !line["error"].is_null()).count();
    if json {
        let (adapter, limits) = (device.adapter(), format!("{device:#?}"));
        let report =
            json!({ "system": system, "adapter": adapter, "limits": limits, "checks": checks, "timings": timings });
        writeln!(stdout(), "{report}")?;
    }
    anyhow::ensure!(failed == 0, "{failed} of {} failed: please report this output", checks.len() + timings.len());
    Ok(())
}

pub fn tune(json: bool) -> anyhow::Result<()> {
    let device = Device::new()?;
    crate::progress::tell(format!("timing kernels on {}, which takes about a minute\n", device.adapter().name));
    let tuned = device.tune()?;
    Ok(writeln!(stdout(), "{}", if json { serde_json::to_string(&tuned)? } else { tuned.to_string() })?)
}
