//! How the elements of a large map are dealt to its threads, which depends on how it reads its inputs.

use super::workload::Workload;
use crate::graph::Layout;
use crate::plan::Target;
use crate::program::{Group, Program, Schedule, StencilShape};
use std::collections::BTreeSet;

/// A shorter axis fills too little of a tile, and its elements are near each other anyway.
const MIN_TILED_AXIS: usize = 16;
/// Work whose views read each element of an array this many times is a stencil.
const MIN_OVERLAP: usize = 2;
/// The elements of a stencil that one thread takes.
const STENCIL_BLOCK: usize = 16;

pub fn schedule(program: &Program, Target { caps, profile, .. }: &Target, group: &Group) -> Schedule {
    let plain = Schedule::Map { threads: profile.map_threads };
    if group.len < profile.map_many_elements {
        return plain;
    }
    let work = Workload::of(program, caps, group, group.len);
    let has_own_words =
        group.outputs.iter().all(|&output| program.ty(output).dtype.size() >= if caps.int16 { 2 } else { 4 });
    match work.views.iter().find_map(|layout| transposed_shape(layout)) {
        _ if work.updates || work.needs_windows || work.cost > profile.unroll_max_cost => plain,
        Some(shape) if has_own_words => Schedule::TiledMap(shape),
        Some(_) => plain,
        None => stencil_shape(&work, group.len).map_or(Schedule::WideMap(work.width()), Schedule::StencilMap),
    }
}

/// Whether `view` is one of several `views` that differ only in their offsets, and overlap as the taps of a window do.
fn is_tap(view: &Layout, views: &[&Layout]) -> bool {
    let offsets = BTreeSet::from_iter(views.iter().filter(|other| other.axes == view.axes).map(|other| other.offset));
    let ((below, above), spread) = (view.reach(), offsets.last().unwrap_or(&0) - offsets.first().unwrap_or(&0));
    let is_broadcast = view.axes.iter().any(|axis| axis.1 == 0);
    !is_broadcast && offsets.len() * view.len() >= MIN_OVERLAP * (below + above + spread)
}

/// The two innermost axes that the views of `work` have among them, if it is a stencil whose rows can be loaded wide.
fn stencil_shape(work: &Workload, len: usize) -> Option<StencilShape> {
    work.views.iter().find(|view| is_tap(view, &work.views))?;
    let mut spans = BTreeSet::from([len]);
    for view in &work.views {
        let axes = view.collapsed().axes;
        spans.extend((0..axes.len()).map(|first| axes[first..].iter().map(|axis| axis.0).product::<usize>()));
    }
    let (columns, both, width) = (spans.pop_first()?, spans.pop_first()?, work.width());
    let (rows, height) = (both / columns, STENCIL_BLOCK / width);
    let fits = both.is_multiple_of(columns) && columns.is_multiple_of(width) && rows >= height;
    fits.then_some(StencilShape { rows, columns, height, width })
}

/// The shape of a view as `[outer, rows, middle, columns]`, if its rows are contiguous in memory and its columns not.
fn transposed_shape(layout: &Layout) -> Option<[usize; 4]> {
    let axes = layout.collapsed().axes;
    let (&(columns, stride), before) = axes.split_last()?;
    let rows = before.iter().position(|axis| axis.1.abs() == 1)?;
    let count = |axes: &[(usize, isize)]| axes.iter().map(|axis| axis.0).product();
    let is_worth_it = stride.unsigned_abs() >= MIN_TILED_AXIS && columns.min(before[rows].0) >= MIN_TILED_AXIS;
    is_worth_it.then(|| [count(&before[..rows]), before[rows].0, count(&before[rows + 1..]), columns])
}
