//! Runs plans on the CPU, with each kernel's MSL compiled by clang with fast maths.

use super::translate::{as_cpp, translate};
use crate::plan::{Binding, Caps, Dispatch, Kernel, Param, Plan, Repeat, Step};
use crate::runtime::Input;
use std::cell::RefCell;
use std::fmt::Write as _;
use std::process::Command;
use std::rc::Rc;
use std::sync::Arc;
use tempfile::TempDir;

/// Where `translate` puts a kernel's parameters, and the sizes of its buffers.
const PARAMS: usize = 29;
const SIZES: usize = 30;

/// A program that runs one dispatch of any of its kernels.
pub struct Machine {
    folder: TempDir,
    kernels: Vec<Arc<Kernel>>,
}

/// The C++ for each parameter of the entry point, which its attribute identifies.
fn arguments(msl: &str) -> String {
    let (_, signature) = msl.split_once("kernel void").unwrap();
    let parameters = signature.lines().skip(1).take_while(|line| !line.starts_with(')'));
    let arguments = parameters.enumerate().map(|(number, parameter)| {
        match parameter.split_once("[[").map(|(_, rest)| rest.trim_end_matches(']')) {
            None => format!("shared[{number}]"),
            Some(place) if place.starts_with("threadgroup(") => format!("shared[{number}]"),
            Some("threadgroup_position_in_grid") => "metal::uint3(workgroup, 0u, 0u)".into(),
            Some("thread_index_in_threadgroup") => "current".into(),
            Some("simdgroup_index_in_threadgroup") => "current / LANES".into(),
            Some("thread_index_in_simdgroup") => "current % LANES".into(),
            Some("simdgroups_per_threadgroup") => "(fibers.size() + LANES - 1) / LANES".into(),
            Some("threads_per_simdgroup") => "LANES".into(),
            Some(other) => format!("buffers[{}]", &other.strip_prefix("buffer").expect(parameter)),
        }
    });
    Vec::from_iter(arguments).join(", ")
}

impl Machine {
    /// Compiles `kernels`, whose WGSL first goes through `edit`.
    pub fn new(kernels: Vec<Arc<Kernel>>, edit: impl Fn(String) -> String) -> Self {
        let mut cpp = String::from_iter(
            ["array", "cstdio", "cstdlib", "ucontext.h", "vector"].map(|it| format!("#include <{it}>\n")),
        );
        cpp += concat!(include_str!("../engine/metal.hpp"), include_str!("threads.hpp"));
        let mut main = String::from("int main(int, char** arguments) {\n");
        for (number, kernel) in kernels.iter().enumerate() {
            let wgsl = edit(kernel.wgsl());
            let threads = naga::front::wgsl::parse_str(&wgsl).unwrap().entry_points[0].workgroup_size[0];
            let msl = translate(&wgsl).1.unwrap();
            cpp += &as_cpp(&msl, number);
            let body = format!("[] {{ shader{number}::main_({}); wait(Waits::Done); }}", arguments(&msl));
            writeln!(main, "if (atoi(arguments[1]) == {number}) dispatch({body}, atoi(arguments[2]), {threads});")
                .unwrap();
        }
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("kernels.cpp"), cpp + &main + "}\n").unwrap();
        // A literal without a suffix is a float in MSL.
        let flags = ["-O2", "-ffast-math", "-march=native", "-fno-strict-aliasing", "-cl-single-precision-constant"];
        let mut clang = Command::new("clang++");
        let output =
            clang.args(["-std=c++17", "-w", "kernels.cpp", "-o", "kernels"]).args(flags).current_dir(&folder).output();
        let output = output.expect("clang++ is not on the PATH");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Self { folder, kernels }
    }

    /// The bytes of each output.
    pub fn run(&self, plan: &Plan, inputs: &[Input]) -> Vec<Vec<u8>> {
        let mut run = Run { machine: self, plan, inputs, slots: vec![Rc::default(); plan.slots], counters: Vec::new() };
        run.steps(&plan.steps);
        plan.outputs.iter().map(|&slot| run.slots[slot].borrow().clone()).collect()
    }
}

struct Run<'a> {
    machine: &'a Machine,
    plan: &'a Plan,
    inputs: &'a [Input],
    slots: Vec<Rc<RefCell<Vec<u8>>>>,
    counters: Vec<u32>,
}

impl Run<'_> {
    fn steps(&mut self, steps: &[Step]) {
        let buffer = |bytes: u64| Rc::new(RefCell::new(vec![0; bytes.next_multiple_of(256) as usize]));
        for step in steps {
            match *step {
                Step::Acquire { slot, bytes } => self.slots[slot] = buffer(bytes),
                Step::Upload { slot, bytes, input } => {
                    let Input::Host(source) = &self.inputs[input] else { panic!("input {input} is not on the host") };
                    self.slots[slot] = buffer(bytes);
                    source.read(0, &mut self.slots[slot].borrow_mut()[..bytes as usize]).unwrap();
                }
                Step::Share { from, to } => self.slots[to] = self.slots[from].clone(),
                Step::Own { slot, .. } => self.slots[slot] = Rc::new((*self.slots[slot]).clone()),
                Step::Dispatch(ref dispatch) => self.dispatch(dispatch),
                Step::Release { .. } => {}
                Step::Loop { repeat: Repeat::Count { ref range, reverse: false }, ref body, .. } => {
                    for counter in range.clone() {
                        self.counters.push(counter);
                        self.steps(body);
                        self.counters.pop();
                    }
                }
                _ => panic!("no case should need {step:?}"),
            }
        }
    }

    fn dispatch(&mut self, dispatch: &Dispatch) {
        let mut buffers = Vec::from_iter(dispatch.bindings.iter().map(|binding| match binding {
            Binding::Whole(slot) => self.slots[*slot].borrow().clone(),
            Binding::Scratch | Binding::Status => vec![0; Caps::SCRATCH_BYTES],
            Binding::Window(..) => panic!("no case is that large"),
        }));
        let word = |param: &Param| match *param {
            Param::Word(word) => word,
            Param::Counter(depth) => self.counters[depth],
            Param::Scalar(input) => match self.inputs[input] {
                Input::Scalar(bits) => bits,
                _ => panic!("input {input} is no scalar"),
            },
        };
        buffers.resize(SIZES + 1, Vec::new());
        buffers[PARAMS] = dispatch.params.iter().flat_map(|param| word(param).to_le_bytes()).collect();
        // Indices are left unclamped.
        buffers[SIZES] = vec![0x7f; 4 * SIZES];

        let (kernel, folder) = (&self.plan.kernels[dispatch.kernel], self.machine.folder.path());
        let number = self.machine.kernels.iter().position(|known| known == kernel).unwrap();
        let input = buffers.iter().flat_map(|buffer| [&(buffer.len() as u32).to_le_bytes(), &buffer[..]].concat());
        std::fs::write(folder.join("input"), Vec::from_iter(input)).unwrap();
        let mut command = Command::new(folder.join("kernels"));
        command.args([number, dispatch.workgroups[0] as usize].map(|number| number.to_string()));
        let output = command.stdin(std::fs::File::open(folder.join("input")).unwrap()).output().unwrap();
        assert!(output.status.success(), "{}: {}", dispatch.label, output.status);

        let mut rest = &output.stdout[..];
        for ((binding, buffer), &writes) in dispatch.bindings.iter().zip(&buffers).zip(&kernel.writes) {
            let contents = rest.split_off(..buffer.len()).unwrap();
            if let Some(slot) = binding.slot().filter(|_| writes) {
                self.slots[slot].replace(contents.into());
            }
        }
    }
}
