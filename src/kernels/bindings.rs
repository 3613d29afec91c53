//! Which part of which buffer a kernel touches, and the windows that bind it.

use super::{Builder, Value, templates};
use crate::plan::{Binding, Caps, Param};
use minijinja::context;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `buffer(at)`
    Read,
    /// `buffer(at, value)`
    Write,
    /// `buffer(at, mask, value)`, which leaves the rest of the word to other threads.
    Masked,
}

/// One way in which a kernel uses a buffer.
pub struct Access {
    value: Value,
    mode: Mode,
    element_bytes: usize,
    bytes: Range<u64>,
}

pub struct Bound {
    pub declarations: String,
    pub bindings: Vec<Binding>,
    pub writes: Vec<bool>,
    pub uniform: bool,
    pub extra_windows: usize,
}

impl Builder<'_> {
    /// The function that reaches the buffer of `value` in elements of `element_bytes`, within the given `bytes`.
    pub(super) fn access(&mut self, value: Value, mode: Mode, element_bytes: usize, bytes: Range<u64>) -> String {
        let same = |access: &Access| (access.value, access.mode, access.element_bytes) == (value, mode, element_bytes);
        let number = self.accesses.iter().position(same).unwrap_or_else(|| {
            self.accesses.push(Access { value, mode, element_bytes, bytes: bytes.clone() });
            self.accesses.len() - 1
        });
        let known = &mut self.accesses[number].bytes;
        *known = known.start.min(bytes.start)..known.end.max(bytes.end);
        format!("buffer{number}")
    }

    /// Settles the bindings and the parameters, once all accesses are known.
    pub(super) fn bind(&mut self) -> Bound {
        let limit = self.caps.max_binding_bytes;
        let (mut bindings, mut writes, mut accesses) = (Vec::new(), Vec::new(), Vec::new());
        for Access { value, mode, element_bytes, bytes } in std::mem::take(&mut self.accesses) {
            let (first, size) = (bindings.len(), self.program.ty(value).bytes().next_multiple_of(16));
            let start = if size <= limit {
                bindings.push(Binding::Whole(value));
                "0u".to_owned()
            } else {
                let end = bytes.end.next_multiple_of(16).min(size);
                let start = bytes.start.min(end - 1) / Caps::WINDOW_ALIGNMENT * Caps::WINDOW_ALIGNMENT;
                let starts = (start..end).step_by(limit as usize);
                bindings.extend(starts.map(|start| Binding::Window(value, start..end.min(start + limit))));
                self.size(start as usize / element_bytes)
            };
            writes.resize(bindings.len(), mode != Mode::Read);
            let element = match (mode, element_bytes) {
                (Mode::Masked, _) => "atomic<u32>",
                (_, 2) => "u16",
                (_, 4) => "u32",
                (_, 8) => "vec2u",
                _ => "vec4u",
            };
            let guard = self.caps.guarded.then(|| {
                let end = bytes.end.min(self.program.ty(value).bytes()) as usize;
                [self.size(bytes.start as usize / element_bytes), self.size(end.div_ceil(element_bytes))]
            });
            let (mode, bindings) = (format!("{mode:?}"), Vec::from_iter(first..bindings.len()));
            accesses.push(context!(mode, element, start, guard, bindings, window => limit / element_bytes as u64));
        }
        if self.caps.int16 {
            self.directives.insert_str(0, "enable wgpu_int16;\n");
        }
        let extra_windows = bindings.len() - accesses.len();
        let scratch = self.needs_scratch.then(|| {
            bindings.push(Binding::Scratch);
            writes.push(true);
            context!(binding => bindings.len() - 1, words => Caps::SCRATCH_BYTES / 4)
        });
        self.reports_status |= self.caps.guarded;
        if self.reports_status {
            bindings.push(Binding::Status);
            writes.push(true);
        }
        self.params.resize(self.params.len().next_multiple_of(4), Param::Word(0));
        let uniform = 4 * self.params.len() > self.caps.immediate_bytes as usize;
        let variables = context! {
            accesses, uniform, scratch,
            bindings => bindings.len(),
            param_vectors => self.params.len() / 4,
            status => self.reports_status,
            guarded => self.caps.guarded,
        };
        let declarations = templates::render("bindings.wgsl", variables);
        Bound { declarations, bindings, writes, uniform, extra_windows }
    }
}
