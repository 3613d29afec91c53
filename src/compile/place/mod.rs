//! Decides whether each loop is one kernel or is replayed. It sees only what the body means: no algorithm is chosen
//! yet.
//!
//! | Module | Does |
//! |---|---|
//! | [`motion`] | Moves work that needs no loop out of it |
//! | [`items`] | Finds the ways to cut a loop into independent items |
//! | [`stages`] | For one cut and one number of threads, decides which values are kept, and where |
//! | [`methods`] | Chooses how the threads of an item share one operation |
//! | [`memory`] | Lays out the memory of an item |
//! | [`estimate`] | Guesses the time of a step, so that the fastest way can be taken |

mod estimate;
mod items;
mod memory;
mod methods;
mod motion;
mod stages;

use super::packing;
use crate::graph::{Layout, Op, Prim, Trips};
use crate::plan::{Caps, Target};
use crate::program::{Body, LoopSchedule, Placement, Program, Value};
use estimate::{LOCKSTEP, Replay};
use items::{Cut, inner_loops};
use rustc_hash::FxHashSet;
use stages::Stages;
use std::cmp::Reverse;

/// Bounds on a kernel's code, for the shader compiler's time. A large workgroup has few registers for each thread.
const MAX_STATEMENTS: f64 = 10_000.0;
const MAX_STATEMENTS_IN_LARGE_WORKGROUP: f64 = 1500.0;
/// The threads that an item may have.
const THREADS: [usize; 9] = [1, 8, 16, 32, 64, 128, 256, 512, 1024];
/// The most words of memory for an item that has one thread.
const MAX_PRIVATE_WORDS: usize = 1024;

pub fn place_loops(program: Program, target: &Target) -> Program {
    let mut program = motion::move_out_of_loops(program, target);
    let mut outermost_first = Vec::from_iter(program.bodies.keys().copied());
    outermost_first.sort_by_key(|&node| Reverse(node));
    // The regions that have dispatches of their own.
    let mut replayed = FxHashSet::from_iter([0]);
    for node in outermost_first {
        if !replayed.contains(&program.region(node)) {
            continue;
        }
        let body = &program.bodies[&node];
        let (placement, unmasked) = match best_kernel(&program, target, node, body) {
            Ok(kernel) => (Placement::Kernel(kernel.schedule), kernel.unmasked),
            Err(obstacle) => {
                replayed.insert(body.region);
                replay(&program, target, node, body, obstacle)
            }
        };
        for mask in unmasked {
            let node = &mut program.nodes[mask];
            node.op = Op::View(Layout::contiguous(&[node.ty.len]));
            node.inputs.truncate(1);
        }
        program.bodies.get_mut(&node).expect("it is a loop").placement = placement;
    }
    program
}

fn replay(
    program: &Program,
    target: &Target,
    node: Value,
    body: &Body,
    obstacle: String,
) -> (Placement, FxHashSet<Value>) {
    let (step, profile) = (Replay::of(program, node, body), &target.profile);
    // A user's shader has not been masked.
    let tests_each_step = step.dispatches > profile.masked_max_dispatches as f64
        || step.instructions > profile.masked_max_work as f64
        || program.nodes[body.step..node].iter().any(|node| matches!(node.op, Op::Custom(_)));
    let known = body.condition().filter(|&condition| tests_each_step && program.ty(condition).len == 1);
    let what = if body.trips == Trips::IF { "branch" } else { "loop" };
    let reason = format!("the {what} at {}:{} {obstacle}", body.site.file(), body.site.line());
    (Placement::Replay { reason, tests_each_step }, masks(program, node, body, &Vec::from_iter(known)))
}

/// The nodes of a loop that select by one of `conditions`. They change nothing where those are known to be true.
fn masks(program: &Program, node: Value, body: &Body, conditions: &[Value]) -> FxHashSet<Value> {
    let is_mask = |&value: &Value| {
        let node = &program.nodes[value];
        node.op == Op::Elementwise(Prim::Select) && conditions.contains(&program.base(node.inputs[2]))
    };
    (body.step..node).filter(is_mask).collect()
}

/// One way to run a loop as a kernel.
struct Candidate {
    schedule: LoopSchedule,
    unmasked: FxHashSet<Value>,
    cycles: f64,
    diverges: bool,
}

/// The fastest kernel for the loop `node`. If there is none, or replay is faster, this says why, after "the loop".
fn best_kernel(program: &Program, target: &Target, node: Value, body: &Body) -> Result<Candidate, String> {
    check_operations(program, target, node, body)?;
    let (mut best, mut obstacle) = (None::<Candidate>, None);
    for cut in items::cuts(program, node, body) {
        // An item has no use for many more threads than it has elements or terms.
        let useful = match cut.widest() {
            ..=4 => 1,
            widest => (2 * widest).max(LOCKSTEP),
        };
        let (most, mut reason) = (useful.min(target.caps.max_threads).min(target.profile.loop_max_threads), None);
        for threads in THREADS.into_iter().filter(|&threads| threads <= most) {
            match candidate(program, target, (node, body), &cut, threads) {
                Ok(new) if best.as_ref().is_none_or(|best| new.cycles < best.cycles) => best = Some(new),
                Err(why) if threads <= Caps::MAX_SUBGROUP_THREADS => reason = Some(why),
                _ => {}
            }
        }
        obstacle = obstacle.or(reason);
        // Coarser cuts only help by repeating less. Splitting a few keys is not worth saving.
        if cut.repeated_work <= cut.own_work + 1024 {
            break;
        }
    }
    let best = best.ok_or_else(|| obstacle.expect("something was tried"))?;
    let slowdown = best.cycles / Replay::of(program, node, body).cycles(&target.profile, best.diverges);
    if slowdown > 1.0 {
        let is_computed = |&value: &Value| !program.is_free(value);
        let largest = (body.step..node).filter(is_computed).map(|value| program.ty(value)).max_by_key(|ty| ty.len);
        let (largest, items) = (largest.expect("a slow loop computes something"), division(best.schedule.items));
        return Err(format!(
            "computes an array of {largest} and {items} would take {slowdown:.1} times as long in one kernel"
        ));
    }
    Ok(best)
}

/// Fails if the loop holds something that no loop kernel can do.
fn check_operations(program: &Program, target: &Target, node: Value, body: &Body) -> Result<(), String> {
    if !target.fuse {
        return Err("is on a device whose fusion is off".into());
    }
    for node in &program.nodes[body.step..node] {
        let what = match &node.op {
            Op::Matmul(matmul) if matmul.masked || matmul.routing.is_some() => "has a sparse or routed product of",
            Op::Sort(_) | Op::GroupRows(_) => "sorts",
            Op::Attention(_) => "has attention over",
            Op::Quantize(_) => "quantizes",
            Op::Fourier(_) => "takes the Fourier transform of",
            Op::Custom(_) => "calls a `Kernel` on",
            _ => continue,
        };
        return Err(format!("{what} an array of {}, which needs a kernel of its own", program.ty(node.inputs[0])));
    }
    let inputs = (body.step..node).flat_map(|value| &program.nodes[value].inputs).chain(&body.next).chain(&body.rows);
    let inner = inner_loops(program, node, body)
        .flat_map(|inner| program.bodies[&inner].next.iter().chain(&program.bodies[&inner].rows));
    let read = inputs
        .chain(inner)
        .map(|&input| program.base(input))
        .filter(|&input| input < body.step && !program.is_free(input));
    let read = Vec::from_iter(FxHashSet::from_iter(read.chain(body.carries.iter().copied())));
    let stacks = body.rows.iter().map(|&row| program.ty(row).bytes() * body.steps() as u64);
    let written = Vec::from_iter(body.carries.iter().map(|&carry| program.ty(carry).bytes()).chain(stacks));
    let sizes = [Vec::from_iter(read.iter().map(|&value| program.ty(value).bytes())), written];
    packing::pack_up_to(&sizes, &target.caps).map(drop).ok_or_else(|| {
        let (arrays, largest) = (sizes[0].len() + sizes[1].len(), sizes.iter().flatten().max().unwrap_or(&0));
        format!(
            "uses {arrays} arrays of up to {largest} bytes, which do not fit in {} bindings",
            target.caps.max_bindings
        )
    })
}

fn candidate(
    program: &Program,
    target: &Target,
    (node, body): (Value, &Body),
    cut: &Cut,
    threads: usize,
) -> Result<Candidate, String> {
    // An item that has one condition runs a body only while that is true.
    let bodies = inner_loops(program, node, body).map(|inner| &program.bodies[&inner]).chain([body]);
    let known = Vec::from_iter(bodies.filter_map(Body::condition).filter(|&condition| cut.share(condition).len == 1));
    let unmasked = masks(program, node, body, &known);
    let room =
        if threads == 1 { MAX_PRIVATE_WORDS } else { target.caps.workgroup_bytes / 4 / LOCKSTEP.div_ceil(threads) };
    let Stages { mut stages, lifetimes, effort, .. } =
        Stages::new(program, target, (node, body), cut, &unmasked, threads, room);
    if effort.diverges && (2..LOCKSTEP).contains(&threads) {
        return Err("has items that would not reach the same barriers".into());
    }
    let exchanged_words = |&value: &Value| match program.nodes[value].op {
        Op::Prefix(prefix) => prefix.kind.inputs(),
        _ => 1,
    };
    let scratch_words = LoopSchedule::scratch_words(threads, stages.keys().map(exchanged_words).max().unwrap_or(1));
    let memory_words = lifetimes.lay_out(&mut stages, threads, scratch_words);
    if memory_words > room {
        let largest = lifetimes
            .in_memory
            .iter()
            .max_by_key(|&value| (stages[value].share.len, value))
            .expect("something fills it");
        let (largest, items) = (program.ty(*largest), division(cut.items));
        let (needed, limit) = (4 * memory_words, 4 * room);
        return Err(format!(
            "keeps an array of {largest} and {items} would need {needed} bytes of workgroup memory. The limit is {limit}"
        ));
    }
    let most = if threads > Caps::MAX_SUBGROUP_THREADS { MAX_STATEMENTS_IN_LARGE_WORKGROUP } else { MAX_STATEMENTS };
    if effort.statements > most {
        return Err(format!("would take {} statements as one kernel, and the limit is {most}", effort.statements));
    }
    let (items, profile) = (cut.items, &target.profile);
    let (cycles, workgroup) =
        (effort.cycles(profile, items, threads, memory_words), effort.workgroup(profile, items, threads));
    Ok(Candidate {
        schedule: LoopSchedule { items, threads, workgroup, stages, rows: cut.rows.clone(), memory_words },
        unmasked,
        cycles,
        diverges: effort.diverges,
    })
}

fn division(items: usize) -> String {
    if items == 1 { "is all one item, which".into() } else { format!("has {items} independent items, each of which") }
}
