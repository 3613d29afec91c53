//! Rendering a chat template in a process of its own.
//!
//! A template is a program that came with a download. If it takes all the memory or overflows the stack, that process
//! aborts, and this one reports an error.

use lazuli::Error;
use lazuli::lm::{ChatTemplate, Message};
use std::io::{Write, stdin, stdout};
use std::process::{Command, Stdio};
use std::time::Duration;

/// The hidden subcommand. It takes a template and messages as JSON, and gives the text or the error as JSON.
pub const COMMAND: &str = "render-template";
const MAX_TIME: Duration = Duration::from_secs(10);

pub fn render(template: &ChatTemplate, messages: &[Message]) -> lazuli::Result<String> {
    let run = || {
        // This name still works after an upgrade has replaced the program's file.
        let program = if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { std::env::current_exe()? };
        let mut command = Command::new(program);
        let mut child =
            command.arg(COMMAND).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        // If this fails the child has ended, which its output shows.
        let _ = child.stdin.take().expect("it is piped").write_all(&serde_json::to_vec(&(template, messages))?);
        child.wait_with_output()
    };
    let output = run().map_err(|error| Error::Invalid(format!("the chat template could not be run: {error}")))?;
    let died = || Err("the chat template failed: it takes too much memory or time".to_owned());
    serde_json::from_slice(&output.stdout).unwrap_or_else(|_| died()).map_err(Error::Invalid)
}

/// The child's side of [`render`].
pub fn serve() -> anyhow::Result<()> {
    std::thread::spawn(|| {
        std::thread::sleep(MAX_TIME);
        std::process::exit(1)
    });
    #[cfg(unix)]
    {
        use rustix::process::{Resource, Rlimit, setrlimit};
        // This fails where the limit is lower already, and on systems that have none.
        for (resource, bytes) in [(Resource::Data, 1 << 30), (Resource::Core, 0)] {
            let _ = setrlimit(resource, Rlimit { current: Some(bytes), maximum: Some(bytes) });
        }
    }
    let (template, messages): (ChatTemplate, Vec<Message>) = serde_json::from_reader(stdin().lock())?;
    Ok(serde_json::to_writer(stdout().lock(), &template.render(&messages).map_err(|error| error.to_string()))?)
}
