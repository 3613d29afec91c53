//! `lazuli devices`

use indicatif::HumanBytes;
use lazuli::Adapter;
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
