//! Lowers a loop: prunes it, and prepares it to run as one kernel or to be replayed.

use super::lower::Lowering;
use crate::Result;
use crate::graph::{DType, Indexed, Layout, Loop, Op, Trips, Type};
use crate::kernels::{Body, Context, Role, Value, find_lanes};
use std::sync::Arc;

impl Lowering<'_> {
    /// Adds the part of a loop that its `wanted` outputs need, and gives those outputs.
    pub(super) fn repeat(
        &mut self,
        repeated: &Arc<Loop>,
        arguments: &[Option<Value>],
        wanted: &[bool],
    ) -> Result<Vec<Option<Value>>> {
        let types: Vec<Type> = repeated.body.result_types().collect();
        let wanted: Vec<bool> = wanted.iter().zip(&types).map(|(&wanted, ty)| wanted && ty.len > 0).collect();
        let kept: Vec<usize> = (0..wanted.len()).filter(|&output| wanted[output]).collect();
        let kept_carries = &kept[..kept.partition_point(|&output| output < repeated.carries)];
        let inits =
            kept_carries.iter().filter_map(|&carry| arguments[carry]).map(|init| self.in_memory(init)).collect();

        let outer = std::mem::replace(&mut self.region, self.regions);
        self.regions += 1;
        let step = self.input(Type::new(DType::U32, 1), Role::Step);
        let carries: Vec<Value> = kept_carries.iter().map(|&carry| self.input(types[carry], Role::Carry)).collect();
        let mut params = [&[Some(step)], arguments].concat();
        for (&position, &carry) in kept_carries.iter().zip(&carries) {
            params[1 + position] = Some(carry);
        }
        let steps = if let Trips::Counted { steps, .. } = repeated.trips { steps } else { 1 };
        self.counters.push((step, 0..steps));
        let mut next: Vec<Value> = self.inline(&repeated.body, &params, &wanted)?.into_iter().flatten().collect();
        self.counters.pop();
        let rows = next.split_off(carries.len());
        let (region, trips) = (self.region, repeated.trips);
        let mut body = Body {
            region,
            trips,
            step,
            inits,
            carries,
            next,
            rows,
            outputs: Vec::new(),
            lanes: Err("fusion is off".into()),
        };
        if self.caps.fuse {
            body.lanes =
                find_lanes(Context { program: &self.program, caps: self.caps, counters: &self.counters }, &body);
        }
        if body.lanes.is_err() {
            self.carry_stacks(&mut body, steps, outer);
            body.next = body.next.iter().map(|&next| self.in_memory(next)).collect();
        }
        self.region = outer;

        let node = self.unique(Op::Loop(repeated.clone()), body.inits.clone(), Type::TUPLE);
        self.causes[node] = self.cause(&[&[node][..], &body.next, &body.rows].concat());
        let mut outputs = vec![None; wanted.len()];
        for (part, &output) in kept.iter().enumerate() {
            let copies = if output < repeated.carries { 1 } else { steps };
            let value =
                self.unique(Op::Part(part), vec![node], Type { len: types[output].len * copies, ..types[output] });
            body.outputs.push(value);
            outputs[output] = Some(value);
        }
        self.program.bodies.insert(node, body);
        Ok(outputs)
    }

    /// Makes each stack a carry that a step updates in place, so that the kernel which makes a row also stores it.
    fn carry_stacks(&mut self, body: &mut Body, steps: usize, outer: usize) {
        for row in std::mem::take(&mut body.rows) {
            let Type { dtype, len } = self.program.ty(row);
            let ty = Type::new(dtype, len * steps);
            let (blank, stack) = (self.unique(Op::Empty, Vec::new(), ty), self.input(ty, Role::Carry));
            self.program.regions[blank] = outer;
            let step = self.view(body.step, Layout::strided(&[(len, 0)]));
            let place = Indexed { base: Layout::contiguous(&[len]), stride: len, limit: steps, varies: vec![false] };
            body.next.push(self.unique(Op::Scatter(place), vec![stack, row, step], ty));
            body.inits.push(blank);
            body.carries.push(stack);
        }
    }
}
