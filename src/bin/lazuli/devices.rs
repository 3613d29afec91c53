//! `lazuli devices` and `lazuli tune`

use indicatif::HumanBytes;
use lazuli::{Adapter, Device};
use std::env::consts;
use std::io::{Write, stdout};

pub fn run(json: bool) -> anyhow::Result<()> {
    let adapters = lazuli::adapters()?;
    if json {
        return Ok(writeln!(stdout(), "{}", serde_json::to_string(&adapters)?)?);
    }
    for Adapter { name, backend, driver, software, max_array_bytes, .. } in adapters {
        let kind = if software { ", on the CPU" } else { "" };
        writeln!(stdout(), "{name} ({backend}, {driver}{kind}): arrays of up to {}", HumanBytes(max_array_bytes))?;
    }
    Ok(())
}

/// Everything that a bug report needs. Each line is printed as it is known, in case the driver then crashes.
pub fn check(json: bool) -> anyhow::Result<()> {
    let device = Device::new()?;
    let system = format!("lazuli {} on {} {}", env!("CARGO_PKG_VERSION"), consts::OS, consts::ARCH);
    if !json {
        writeln!(stdout(), "{system}\ndriver: {}\n{device:#?}\n", device.adapter().driver)?;
    }
    let (mut results, mut failed) = (Vec::new(), 0);
    for (name, check) in crate::check::CHECKS {
        let problem = check(&device).err().map(|error| error.to_string());
        if !json {
            writeln!(
                stdout(),
                "{name:28} {}",
                problem.as_ref().map_or("ok".into(), |problem| format!("FAILED: {problem}"))
            )?;
        }
        failed += usize::from(problem.is_some());
        results.push(serde_json::json!({ "name": name, "error": problem }));
    }
    if json {
        let (adapter, limits) = (device.adapter(), format!("{device:#?}"));
        writeln!(
            stdout(),
            "{}",
            serde_json::json!({ "system": system, "adapter": adapter, "limits": limits, "checks": results })
        )?;
    }
    anyhow::ensure!(failed == 0, "{failed} of {} checks failed: please report this output", results.len());
    Ok(())
}

pub fn tune(json: bool) -> anyhow::Result<()> {
    let device = Device::new()?;
    crate::progress::tell(format!("timing kernels on {}, which takes about a minute\n", device.adapter().name));
    let tuned = device.tune()?;
    Ok(writeln!(stdout(), "{}", if json { serde_json::to_string(&tuned)? } else { tuned.to_string() })?)
}
