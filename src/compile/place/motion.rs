//! Moves work out of a loop where it can be done for all the steps at once.
//!
//! A product of a scan's inputs with fixed weights goes before the loop. Such a product that feeds only the stacks goes
//! after it, and so does a summary across the items, which would otherwise tie them together.

use super::{best_kernel, items};
use crate::compile::builder::Builder;
use crate::graph::{Indexed, Layout, Matmul, Op, Type};
use crate::plan::Target;
use crate::program::{Body, Node, Program, Role, Value};
use indexmap::IndexSet;
use rustc_hash::{FxHashMap, FxHashSet};

/// The most bytes that one loop stacks in order to move work before it, and the same after it.
const MAX_STACKED_BYTES: u64 = 1 << 28;
/// Smaller weights stay in a core's cache, and a product with them is cheaper than stacking its operand.
const MIN_WEIGHTS: usize = 1 << 12;

/// The work that goes after one loop.
struct Later {
    nodes: FxHashSet<Value>,
    /// The loop's new rows: those of the old that stay, and what the moved work reads.
    rows: IndexSet<Value>,
}

pub fn move_out_of_loops(program: Program, target: &Target) -> Program {
    let (mut earlier, mut later) = (FxHashMap::default(), FxHashMap::default());
    let movable =
        |(node, body): &(&Value, &Body)| target.fuse && program.region(**node) == 0 && !body.trips.has_condition();
    for (&node, body) in program.bodies.iter().filter(movable) {
        let products = products_of_inputs(&program, target, node, body);
        earlier.extend((!products.is_empty()).then_some((body.step, products)));
        later.extend(work_for_later(&program, target, node, body).map(|work| (node, work)));
    }
    if earlier.is_empty() && later.is_empty() { program } else { rebuilt(&program, &earlier, &later) }
}

fn room(target: &Target) -> u64 {
    MAX_STACKED_BYTES.min(target.caps.max_binding_bytes)
}

/// Whether `node` multiplies by one large matrix from outside `body`.
fn has_fixed_weights(node: &Node, body: &Body) -> bool {
    matches!(node.op, Op::Matmul(Matmul { batch: 1, n, k, masked: false, routing: None, .. }) if n * k >= MIN_WEIGHTS)
        && node.inputs[1..].iter().all(|&weights| weights < body.step)
}

/// The products of a row of the loop's inputs, each with the number of steps.
fn products_of_inputs(program: &Program, target: &Target, node: Value, body: &Body) -> Vec<(Value, usize)> {
    let (mut room, steps) = (room(target), body.steps());
    let is_movable = |&value: &Value| {
        let node = &program.nodes[value];
        has_fixed_weights(node, body)
            && matches!(&program.nodes[node.inputs[0]], Node { op: Op::Gather(place), inputs, .. }
                if place.base.is_identity(place.stride)
                    && program.ty(inputs[0]).len == steps * place.stride
                    && inputs[0] < body.step
                    && program.base(inputs[1]) == body.step)
            && room.checked_sub(node.ty.bytes() * steps as u64).inspect(|&left| room = left).is_some()
    };
    (body.step..node).filter(is_movable).map(|value| (value, steps)).collect()
}

fn work_for_later(program: &Program, target: &Target, node: Value, body: &Body) -> Option<Later> {
    let mut feeds_carries = FxHashSet::from_iter(body.next.iter().copied());
    for value in (body.step..node).rev() {
        if feeds_carries.contains(&value) || program.region(value) != body.region {
            feeds_carries.extend(&program.nodes[value].inputs);
            feeds_carries
                .extend(program.bodies.get(&value).into_iter().flat_map(|inner| inner.next.iter().chain(&inner.rows)));
            feeds_carries.insert(value);
        }
    }
    let only_for_rows = Vec::from_iter((body.step..node).filter(|value| !feeds_carries.contains(value)));
    let is_product = |node: &Node| has_fixed_weights(node, body);
    let products = moved_with(program, target, body, &only_for_rows, is_product);
    if body.carries.is_empty() || !only_for_rows.iter().any(|&value| matches!(program.nodes[value].op, Op::Reduce(_))) {
        return products;
    }
    let items = items::cuts(program, node, &Body { rows: Vec::new(), ..body.clone() }).next()?.items;
    let is_summary = |node: &Node| matches!(node.op, Op::Reduce(_)) && !node.ty.len.is_multiple_of(items);
    let cycles = |work: &Option<Later>| {
        let rows = work.as_ref().map_or(body.rows.clone(), |work| work.rows.iter().copied().collect());
        best_kernel(program, target, node, &Body { rows, ..body.clone() }).map_or(f64::INFINITY, |kernel| kernel.cycles)
    };
    // Stacking what a summary reads takes much more memory than its own stack, so it has to save much time.
    let both = moved_with(program, target, body, &only_for_rows, |node| is_product(node) || is_summary(node));
    if both.is_some()
        && 2.0 * cycles(&both) + (target.profile.dispatch_cycles / 4) as f64 <= cycles(&products)
        && cycles(&both).is_finite()
    {
        both
    } else {
        products
    }
}

/// Those of `candidates` that are `chosen` or made from such, if there are any and they can all be moved.
fn moved_with(
    program: &Program,
    target: &Target,
    body: &Body,
    candidates: &[Value],
    chosen: impl Fn(&Node) -> bool,
) -> Option<Later> {
    let mut nodes = FxHashSet::default();
    for &value in candidates {
        let node = &program.nodes[value];
        if chosen(node) || node.inputs.iter().any(|input| nodes.contains(input)) {
            node.op.batched(1, 1)?;
            nodes.insert(value);
        }
    }
    let inputs =
        candidates.iter().filter(|value| nodes.contains(value)).flat_map(|&value| &program.nodes[value].inputs);
    let read =
        inputs.map(|&input| program.base(input)).filter(|&input| input >= body.step && !is_constant(program, input));
    let read = IndexSet::<Value>::from_iter(read.filter(|value| !nodes.contains(value)));
    let stacked = read.iter().chain(
        nodes.iter().filter(|&&value| !program.is_free(value) && program.nodes[value].op.pointwise_cost().is_none()),
    );
    let bytes = stacked.map(|&value| program.ty(value).bytes() * body.steps() as u64).sum::<u64>();
    let rows = body.rows.iter().copied().filter(|row| !nodes.contains(row)).chain(read.iter().copied()).collect();
    (!nodes.is_empty() && !read.is_empty() && bytes <= room(target)).then_some(Later { nodes, rows })
}

fn is_constant(program: &Program, value: Value) -> bool {
    matches!(program.nodes[value].op, Op::Const(_) | Op::Iota)
}

/// `program`, with the products that are `earlier` before the step of their loop, and the `later` work after its node.
/// What they replace stays behind, unused.
fn rebuilt(
    program: &Program,
    earlier: &FxHashMap<Value, Vec<(Value, usize)>>,
    later: &FxHashMap<Value, Later>,
) -> Program {
    let (mut out, mut new) = (Builder::default(), Vec::<Value>::with_capacity(program.nodes.len()));
    // Products for all the steps, and the outputs of loops.
    let (mut products, mut outputs) = (FxHashMap::default(), FxHashMap::default());
    for (value, node) in program.nodes.iter().enumerate() {
        (out.region, out.checkpoint) = (0, node.checkpoint);
        for &(product, steps) in earlier.get(&value).into_iter().flatten() {
            let Node { op, inputs, ty, .. } = &program.nodes[product];
            let inputs = Vec::from_iter(
                [&program.nodes[inputs[0]].inputs[0]].into_iter().chain(&inputs[1..]).map(|&input| new[input]),
            );
            products.insert(
                product,
                (out.push(taller(op, steps), &inputs, Type { len: steps * ty.len, ..*ty }), new.len(), steps),
            );
        }
        out.region = node.region;
        let copy = Node { inputs: node.inputs.iter().map(|&input| new[input]).collect(), ..node.clone() };
        new.push(if let Some(&(all, step, limit)) = products.get(&value) {
            let (len, base) = (node.ty.len, Layout::contiguous(&[node.ty.len]));
            let index = out.view(new[step], Layout::strided(&[(len, 0)]));
            out.push(Op::Gather(Indexed::shifted(base, len, limit)), &[all, index], node.ty)
        } else if let Some(old) = program.bodies.get(&value) {
            let whole = out.append(copy);
            let mut body = Body {
                rows: later.get(&value).map_or(old.rows.clone(), |work| work.rows.iter().copied().collect()),
                ..old.clone()
            };
            let types = old.carries.iter().map(|&carry| program.ty(carry));
            let types = types
                .chain(body.rows.iter().map(|&row| Type { len: old.steps() * program.ty(row).len, ..program.ty(row) }));
            let parts = Vec::from_iter(types.enumerate().map(|(part, ty)| out.unique(Op::Part(part), &[whole], ty)));
            let mut stacks =
                FxHashMap::from_iter(body.rows.iter().copied().zip(parts[old.carries.len()..].iter().copied()));
            if let Some(work) = later.get(&value) {
                stack_later_work(program, &mut out, old, value, work, &new, &mut stacks);
            }
            let results = parts[..old.carries.len()].iter().copied().chain(old.rows.iter().map(|row| stacks[row]));
            outputs.extend(old.outputs.iter().copied().zip(results));
            body.renumber(&new);
            out.program.bodies.insert(whole, Body { outputs: parts, ..body });
            whole
        } else {
            outputs.get(&value).copied().unwrap_or_else(|| out.append(copy))
        });
    }
    out.program.results = program.results.iter().map(|&result| new[result]).collect();
    out.program
}

/// The product `op` of the rows of all `steps`.
fn taller(op: &Op, steps: usize) -> Op {
    let Op::Matmul(matmul) = op else { unreachable!("only products have fixed weights") };
    Op::Matmul(Matmul { m: steps * matmul.m, ..*matmul })
}

/// Adds to `stacks` each node of `work` for all the steps of the loop `node`.
fn stack_later_work(
    program: &Program,
    out: &mut Builder,
    body: &Body,
    node: Value,
    work: &Later,
    new: &[Value],
    stacks: &mut FxHashMap<Value, Value>,
) {
    fn stack(
        program: &Program,
        out: &mut Builder,
        body: &Body,
        new: &[Value],
        stacks: &FxHashMap<Value, Value>,
        value: Value,
    ) -> Value {
        let Node { op, inputs, ty, role, .. } = &program.nodes[value];
        let repeated = Layout::strided(&[(body.steps(), 0), (ty.len, 1)]);
        match (stacks.get(&value), op) {
            (Some(&stack), _) => stack,
            _ if value < body.step => out.view(new[value], repeated),
            (_, Op::View(layout)) => {
                let viewed = stack(program, out, body, new, stacks, inputs[0]);
                out.view(viewed, layout.batched(body.steps(), program.ty(inputs[0]).len))
            }
            _ => {
                debug_assert!(is_constant(program, value) && *role == Role::Computed);
                let constant = out.push(op.clone(), &[], *ty);
                out.view(constant, repeated)
            }
        }
    }
    let steps = body.steps();
    for value in (body.step..node).filter(|value| work.nodes.contains(value)) {
        let moved @ Node { op, inputs, ty, .. } = &program.nodes[value];
        let mut stacked = Vec::from_iter(inputs.iter().map(|&input| stack(program, out, body, new, stacks, input)));
        let ty = Type { len: steps * ty.len, ..*ty };
        let all = match op.batched(steps, program.ty(inputs[0]).len).expect("it can be moved") {
            _ if has_fixed_weights(moved, body) => {
                stacked.splice(1.., inputs[1..].iter().map(|&weights| new[weights]));
                out.push(taller(op, steps), &stacked, ty)
            }
            Op::View(layout) => out.view(stacked[0], layout),
            batched => out.push(batched, &stacked, ty),
        };
        stacks.insert(value, all);
    }
}
