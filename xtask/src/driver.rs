//! Makes sure that a Linux machine has a Vulkan driver.

use anyhow::{Result, bail};
use std::path::Path;
use xshell::{Shell, cmd};

/// A package manager, and its commands that install Mesa's lavapipe and the Vulkan loader.
const INSTALLERS: [(&str, &[&str]); 5] = [
    ("apt-get", &["update", "install -y --no-install-recommends mesa-vulkan-drivers libvulkan1"]),
    ("dnf", &["install -y mesa-vulkan-drivers vulkan-loader"]),
    ("pacman", &["-S --needed --noconfirm vulkan-swrast vulkan-icd-loader"]),
    ("zypper", &["--non-interactive install libvulkan_lvp libvulkan1"]),
    ("apk", &["add mesa-vulkan-swrast vulkan-loader"]),
];

/// Whether the loader, and some driver's manifest, are in the places where the loader looks.
fn has_driver(sh: &Shell) -> bool {
    let named =
        ["VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES"].iter().any(|name| sh.var_os(name).is_some());
    let data = sh.var("XDG_DATA_DIRS").unwrap_or_default()
        + ":/etc:/usr/local/etc:/usr/share:/usr/local/share:/run/opengl-driver/share";
    let manifest = data
        .split(':')
        .any(|root| sh.read_dir(Path::new(root).join("vulkan/icd.d")).is_ok_and(|files| !files.is_empty()));
    let loader = cmd!(sh, "/sbin/ldconfig -p")
        .ignore_stderr()
        .read()
        .map_or(true, |libraries| libraries.contains("libvulkan.so"));
    named || manifest && loader
}

pub fn ensure(sh: &Shell) -> Result<()> {
    if !cfg!(target_os = "linux") || has_driver(sh) {
        return Ok(());
    }
    eprintln!("This machine has no Vulkan driver. Installing Mesa's, whose lavapipe runs on any CPU.");
    let exists = |program: &str| cmd!(sh, "{program} --version").output().is_ok();
    let Some((manager, commands)) = INSTALLERS.iter().find(|installer| exists(installer.0)) else {
        bail!("no known package manager was found: install Mesa's Vulkan drivers and the Vulkan loader by hand");
    };
    let sudo = (cmd!(sh, "id -u").read()? != "0").then_some("sudo");
    for command in *commands {
        let mut words = sudo.into_iter().chain([*manager]).chain(command.split(' '));
        sh.cmd(words.next().expect("there is a manager")).args(words).run()?;
    }
    Ok(())
}
