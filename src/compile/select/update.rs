//! Writing in place.

use super::Selector;
use crate::graph::{Indexed, Layout, Op};
use crate::program::{Role, Value};

/// Shorter rows take longer to scatter than to gather.
const MIN_ROW: usize = 8;

impl Selector<'_> {
    /// An update may take its elements in any order. If its values are computed and then have their outer axes swapped,
    /// as a cache's new keys do, it takes the order in which they are computed. Their own kernel can then write them.
    pub(super) fn update(&mut self, place: &Indexed, inputs: &[Value]) -> Value {
        let &[target, values, indices] = inputs else { unreachable!("it has three") };
        let (target, shape) = (self.out.in_memory(target), place.base.shape());
        let Some(order) = self.computed_order(values, &shape) else {
            return self.out.unique(Op::Update(place.clone()), &[target, values, indices], self.out.ty(target));
        };
        let [values, indices] =
            [values, indices].map(|value| self.out.view(value, Layout::contiguous(&shape).permuted(&order)));
        let varies = order.iter().map(|&axis| place.varies[axis]).collect();
        let place = Indexed { base: place.base.permuted(&order), varies, ..*place };
        self.out.unique(Op::Update(place), &[target, values, indices], self.out.ty(target))
    }

    /// The order of the axes of `shape` in which `value` is computed, if it is a view that only moves whole rows.
    fn computed_order(&self, value: Value, shape: &[usize]) -> Option<Vec<usize>> {
        let program = &self.out.program;
        let (layout, base) = program.view(value)?;
        layout.collapsed().axes.last().filter(|&&(len, stride)| stride == 1 && len >= MIN_ROW)?;
        let layout = Layout::contiguous(shape).through(layout)?;
        let mut order = Vec::from_iter(0..shape.len());
        order.sort_by_key(|&axis| -layout.axes[axis].1);
        let is_computed = program.nodes[base].role == Role::Computed && !program.is_free(base);
        (is_computed && layout.permuted(&order).is_identity(program.ty(base).len)).then_some(order)
    }
}
