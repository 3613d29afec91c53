//! Which part of which buffer a kernel touches, and the windows that bind it.

use super::Builder;
use crate::ir::print::{self, Interface};
use crate::ir::{Expr, Function, Kind, Memory, Scalar, Statement, Type, passes};
use crate::plan::{Binding, Caps, Param, Slot};
use crate::program::Value;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Read,
    Write,
    /// Writing some bits of a word, and leaving the rest to other threads.
    Masked,
    /// Reading and writing, as of the state of a loop kernel. Such a buffer is small enough to be one binding.
    State,
}

/// One way in which a kernel uses a buffer.
pub struct Access {
    pub slot: Slot,
    /// The bytes of the whole buffer.
    pub size: u64,
    pub mode: Mode,
    pub element_bytes: usize,
    pub bytes: Range<u64>,
}

pub struct Bound {
    pub declarations: String,
    pub bindings: Vec<Binding>,
    pub writes: Vec<bool>,
    pub uniform: bool,
    pub extra_windows: usize,
}

/// The bindings of one access. A buffer past the binding limit is bound as consecutive windows.
struct Windows {
    bindings: Range<usize>,
    /// The element at which the first starts, unless it is the whole buffer.
    start: Option<Expr>,
}

/// What is loaded or stored at a time. A load of two bytes is widened to a word.
pub fn element_type(bytes: usize) -> Type {
    if bytes == 2 { Type::new(Scalar::U16) } else { Type::U32.vector(bytes / 4) }
}

impl Builder<'_> {
    /// The buffer of `value` as an array of elements of `element_bytes`, of which the kernel touches the given `bytes`.
    pub(super) fn access(&mut self, value: Value, mode: Mode, element_bytes: usize, bytes: Range<u64>) -> Memory {
        let (slot, size) = self
            .packs
            .get(&value)
            .map_or((value, self.program.ty(value).bytes()), |place| (place.pack, place.pack_bytes));
        let mode = if self.read_and_written == Some(value) { Mode::State } else { mode };
        let same = |access: &Access| (access.slot, access.mode, access.element_bytes) == (slot, mode, element_bytes);
        let number = self.accesses.iter().position(same).unwrap_or_else(|| {
            self.accesses.push(Access { slot, size, mode, element_bytes, bytes: bytes.clone() });
            self.accesses.len() - 1
        });
        let known = &mut self.accesses[number].bytes;
        *known = known.start.min(bytes.start)..known.end.max(bytes.end);
        Memory::Buffer(number)
    }

    /// Settles the bindings and the parameters, once all accesses are known.
    pub(super) fn bind(&mut self) -> Bound {
        let accesses = std::mem::take(&mut self.accesses);
        if self.caps.guarded {
            self.guard(&accesses);
        }
        let (mut bindings, mut declared) = (Vec::new(), Vec::new());
        let windows = Vec::from_iter(accesses.iter().map(|access| self.windows(access, &mut bindings)));
        for (access, windows) in accesses.iter().zip(&windows) {
            let (element, is_written, is_atomic) =
                (element_type(access.element_bytes), access.mode != Mode::Read, access.mode == Mode::Masked);
            declared.extend(windows.bindings.clone().map(|_| print::Binding {
                name: None,
                element,
                is_written,
                is_atomic,
            }));
        }
        self.reach_through(&accesses, &windows);
        let extra_windows = bindings.len() - accesses.len();
        for (is_needed, binding, name) in
            [(self.scratch_words > 0, Binding::Scratch, "scratch"), (self.reports_status, Binding::Status, "status")]
        {
            if is_needed {
                bindings.push(binding);
                declared.push(print::Binding {
                    name: Some(name),
                    element: Type::U32,
                    is_written: true,
                    is_atomic: true,
                });
            }
        }
        self.directives.extend(self.caps.int16.then_some("enable wgpu_int16;"));
        self.params.resize(self.params.len().next_multiple_of(4), Param::Word(0));
        let uniform = 4 * self.params.len() > self.caps.immediate_bytes as usize;
        let declarations =
            Interface { bindings: &declared, param_vectors: self.params.len() / 4, is_uniform: uniform }.to_string();
        Bound {
            declarations,
            bindings,
            writes: declared.iter().map(|it| it.is_written).collect(),
            uniform,
            extra_windows,
        }
    }

    /// Has each access checked against the part of its array that the host worked out.
    fn guard(&mut self, accesses: &[Access]) {
        let bounds = Vec::from_iter(accesses.iter().map(|Access { size, element_bytes, bytes, .. }| {
            let end = bytes.end.min(*size) as usize;
            [bytes.start as usize / element_bytes, end.div_ceil(*element_bytes)]
                .map(|element| self.runtime_u32(element))
        }));
        let words = self.code.shader.workgroup_words.max(self.code.shader.private_words);
        for function in &mut self.code.shader.functions {
            passes::add_guards(function, |memory| match memory {
                Memory::Buffer(access) => bounds[access].clone(),
                _ => [0.into(), words.into()],
            });
        }
    }

    /// Adds the `bindings` that cover what `access` touches.
    fn windows(
        &mut self,
        &Access { slot, size, mode, element_bytes, ref bytes }: &Access,
        bindings: &mut Vec<Binding>,
    ) -> Windows {
        let (limit, first) = (self.caps.max_binding_bytes, bindings.len());
        let size = size.next_multiple_of(16);
        if size <= limit || mode == Mode::State {
            bindings.push(if size <= limit { Binding::Whole(slot) } else { Binding::Window(slot, 0..size) });
            return Windows { bindings: first..first + 1, start: None };
        }
        let end = bytes.end.next_multiple_of(16).min(size);
        // No window may reach from one buffer into the next.
        let alignment = if size > self.caps.max_buffer_bytes { limit } else { Caps::WINDOW_ALIGNMENT };
        let start = bytes.start.min(end - 1) / alignment * alignment;
        bindings.extend(
            (start..end).step_by(limit as usize).map(|start| Binding::Window(slot, start..end.min(start + limit))),
        );
        Windows { bindings: first..bindings.len(), start: Some(self.runtime_u32(start as usize / element_bytes)) }
    }

    /// Turns each load and store of a buffer into one of its binding, or into a call that finds the right window.
    fn reach_through(&mut self, accesses: &[Access], windows: &[Windows]) {
        let inside =
            |access: usize, index: &Expr| windows[access].start.as_ref().map_or(index.clone(), |start| index - start);
        let only = |access: usize| {
            (windows[access].bindings.len() == 1).then_some(Memory::Binding(windows[access].bindings.start))
        };
        let finder = |access: usize| format!("in_windows{access}");
        for function in &mut self.code.shader.functions {
            function.rewrite(&mut |expression| {
                let (&Kind::Load(Memory::Buffer(access)), [index]) = (expression.kind(), expression.operands()) else {
                    return None;
                };
                let (index, ty) = (inside(access, index), element_type(accesses[access].element_bytes));
                let loaded = match only(access) {
                    Some(binding) => Expr::load(binding, index, ty),
                    None => Expr::call(finder(access), [index], ty),
                };
                // NVIDIA loads a half with its sign extended, and would wait for it at once to clear that.
                let is_half = ty.scalar == Scalar::U16;
                Some(if is_half {
                    loaded.convert(Type::new(Scalar::I16)).convert(Type::I32).convert(Type::U32)
                } else {
                    loaded
                })
            });
            function.expand(&mut |statement| {
                let Statement::Store { memory: Memory::Buffer(access), index, value, mask } = statement else {
                    return None;
                };
                let (index, value, mask) = (inside(*access, index), value.clone(), mask.clone());
                Some(vec![match only(*access) {
                    Some(memory) => Statement::Store { memory, index, value, mask },
                    None => {
                        Statement::Call(Expr::call(finder(*access), [index, value].into_iter().chain(mask), Type::U32))
                    }
                }])
            });
        }
        for (number, access) in accesses.iter().enumerate().filter(|&(number, _)| only(number).is_none()) {
            let function = self.window_finder(finder(number), access, windows[number].bindings.clone());
            self.code.shader.functions.push(function);
        }
    }

    /// A function that loads or stores an element in whichever of its `bindings` has it.
    fn window_finder(
        &mut self,
        name: String,
        &Access { mode, element_bytes, .. }: &Access,
        bindings: Range<usize>,
    ) -> Function {
        let (ty, len) = (element_type(element_bytes), self.caps.max_binding_bytes as usize / element_bytes);
        let [at, value, mask] =
            [("at", Type::U32), ("value", ty), ("mask", Type::U32)].map(|(hint, ty)| self.code.local(hint, ty));
        let mut body = Vec::new();
        for (number, binding) in bindings.clone().enumerate() {
            let (memory, index, mask) =
                (Memory::Binding(binding), &at - number * len, (mode == Mode::Masked).then(|| mask.clone()));
            let then = match mode {
                Mode::Read => vec![Statement::Return(Some(Expr::load(memory, index, ty)))],
                _ => vec![Statement::Store { memory, index, value: value.clone(), mask }, Statement::Return(None)],
            };
            match binding + 1 == bindings.end {
                true => body.extend(then),
                false => {
                    body.push(Statement::If { condition: at.less((number + 1) * len), then, otherwise: Vec::new() })
                }
            }
        }
        let count = 1 + usize::from(mode != Mode::Read) + usize::from(mode == Mode::Masked);
        Function { name, parameters: [at, value, mask][..count].to_vec(), body, threads: None }
    }
}
