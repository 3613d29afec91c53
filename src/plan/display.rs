//! Plans as text.

use super::{Binding, LoopPath, Plan, Repeat, Step};
use std::fmt::{self, Display, Formatter};

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (number, path) in self.loops.iter().enumerate() {
            writeln!(f, "loop {number}: {path}")?;
        }
        self.write(f, &self.steps, 0)?;
        write!(f, "return")?;
        self.outputs.iter().try_for_each(|slot| write!(f, " %{slot}"))
    }
}

impl Plan {
    fn write(&self, f: &mut Formatter<'_>, steps: &[Step], indent: usize) -> fmt::Result {
        for step in steps {
            write!(f, "{:indent$}", "")?;
            match step {
                Step::Acquire { slot, bytes } => writeln!(f, "acquire %{slot}, {bytes} bytes")?,
                Step::Upload { slot, bytes, .. } => writeln!(f, "upload %{slot}, {bytes} bytes")?,
                Step::Share { from, to } => writeln!(f, "share %{from} as %{to}")?,
                Step::Own { slot, .. } => writeln!(f, "own %{slot}")?,
                Step::Copy { from, to, bytes } => writeln!(f, "copy {bytes} bytes of %{} to %{}", from.0, to.0)?,
                Step::Release { slot } => writeln!(f, "release %{slot}")?,
                Step::Dispatch(dispatch) => {
                    let workgroups: u64 = dispatch.workgroups.iter().map(|&count| u64::from(count)).product();
                    write!(f, "dispatch {}, {workgroups} workgroups:", dispatch.label)?;
                    for (binding, &writes) in dispatch.bindings.iter().zip(&self.kernels[dispatch.kernel].writes) {
                        write!(f, " {}{binding}", if writes { "->" } else { "" })?;
                    }
                    writeln!(f)?;
                }
                Step::Loop { repeat, body, .. } => {
                    match repeat {
                        Repeat::Count { range, reverse: false } => writeln!(f, "for {range:?}")?,
                        Repeat::Count { range, reverse: true } => writeln!(f, "for {range:?}, reversed")?,
                        Repeat::While { condition, most: Some(1), .. } => writeln!(f, "if %{condition}")?,
                        Repeat::While { condition, .. } => writeln!(f, "while %{condition}")?,
                        Repeat::Unfinished(slot) => writeln!(f, "until %{slot} says that all have finished")?,
                    }
                    self.write(f, body, indent + 2)?;
                }
            }
        }
        Ok(())
    }
}

impl Display for Binding {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Whole(slot) => write!(f, "%{slot}"),
            Self::Window(slot, bytes) => write!(f, "%{slot}[{bytes:?}]"),
            Self::Scratch => write!(f, "scratch"),
            Self::Status => write!(f, "status"),
        }
    }
}

impl Display for LoopPath {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Kernel { lanes } => write!(f, "one kernel of {lanes} lanes"),
            Self::Replay { reason } => write!(f, "replayed step by step, because {reason}"),
        }
    }
}
