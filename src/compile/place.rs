//! Decides whether each loop is one kernel or is replayed. It sees only what the body means: no algorithm is chosen
//! yet.

use crate::graph::Trips;
use crate::kernels::{self, Context, StepCost};
use crate::plan::{Caps, Target};
use crate::program::{Body, Division, Placement, Program, Value};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::ops::Range;

/// Instructions that one thread may run in a dispatch.
const MAX_SERIAL_WORK: u64 = 1 << 24;

pub fn place_loops(program: &mut Program, target: &Target) {
    // For each region that has dispatches of its own, the counters of the loops around it.
    let mut counters: FxHashMap<usize, Vec<(Value, Range<usize>)>> = [(0, Vec::new())].into_iter().collect();
    let mut outermost_first = Vec::from_iter(program.bodies.keys().copied());
    outermost_first.sort_by_key(|&node| Reverse(node));
    for node in outermost_first {
        let (body, Some(around)) = (&program.bodies[&node], counters.get(&program.region(node))) else { continue };
        let placement = place(Context { program, target, counters: around }, body);
        if matches!(placement, Placement::Replay(_)) {
            counters.insert(body.region, [&around[..], &[(body.step, 0..body.steps())]].concat());
        }
        program.bodies.get_mut(&node).expect("it is a loop").placement = placement;
    }
}

/// The ways to cut values of up to `len` elements into lanes. More lanes come first, and independent ones before
/// others.
fn divisions(len: usize, target: &Target) -> impl Iterator<Item = Division> {
    let divides = move |part: &usize| len.is_multiple_of(*part);
    let independent = (1..=Division::MAX_WIDTH).filter(divides);
    let coupled = (Division::MAX_WIDTH + 1..=Division::MAX_COUPLED).filter(divides).map(move |coupled| {
        let threads_per_lane = (target.caps.max_threads / coupled).min(target.profile.loop_threads_per_lane);
        Division { lanes: len, coupled, threads_per_lane }
    });
    independent.map(move |width| Division { lanes: len / width, coupled: 1, threads_per_lane: 1 }).chain(coupled)
}

fn place(context @ Context { program, target, .. }: Context, body: &Body) -> Placement {
    let Target { caps, profile, .. } = target;
    if !target.fuse {
        return Placement::Replay("fusion is off".into());
    } else if body.trips == Trips::While {
        return Placement::Replay("its condition is read at every step".into());
    }
    let largest = body.carries.iter().chain(&body.rows).map(|&value| program.ty(value).len).max().unwrap_or(1);
    let mut reason = None;
    for division in divisions(largest, target) {
        let StepCost { instructions, iterations, other_iterations, bindings, workgroup_bytes } =
            match kernels::step_cost(context, body, division) {
                Ok(cost) => cost,
                // The first division that was tried gives the plainest account, unless a later one got further.
                Err(obstacle) => {
                    reason.get_or_insert(obstacle);
                    continue;
                }
            };
        let lane_cost = instructions.saturating_mul(division.threads_per_lane as u64);
        let work = lane_cost.saturating_mul(division.lanes as u64);
        let is_slow = lane_cost > profile.loop_max_step_cost || work > profile.loop_max_step_work;
        let most_steps =
            (caps.max_iterations.saturating_sub(other_iterations) / iterations).min(MAX_SERIAL_WORK / instructions);
        let obstacle = if division.coupled > 1 && (is_slow || workgroup_bytes > caps.workgroup_bytes) {
            "one step is too much work for one workgroup"
        } else if bindings > caps.max_bindings {
            "it uses more arrays than a kernel can bind"
        } else if most_steps == 0 {
            "one step is too long for one thread"
        } else {
            let most_steps = most_steps.min(Caps::MAX_WORK / 2 / work).max(1) as usize;
            return Placement::Kernel { division, most_steps };
        };
        reason = Some(obstacle.into());
    }
    Placement::Replay(reason.expect("lanes of one element were tried"))
}
