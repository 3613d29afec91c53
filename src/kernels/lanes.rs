//! Subgroup operations for any size of subgroup, as `shaders/lanes.wgsl` describes.

use super::Builder;
use crate::ir::{Builtin, Expr, Type};
use crate::wgsl::Module;
use std::rc::Rc;

impl Builder<'_> {
    /// The module for a kernel to import as `lanes`. A shader has it once.
    pub(super) fn lanes_module(&mut self) -> Rc<Module> {
        let lanes = self.caps.lanes().expect("the kernel was chosen for that");
        let module = Module::new("lanes").numbers([("LANES", lanes)]);
        self.include(module.flags([("IS_WHOLE", self.caps.subgroup_size().is_some())]), &["lanes"])
    }

    /// The module for a kernel's `module` to import as `totals`, which `shaders/totals.wgsl` describes.
    pub(super) fn totals_module(&mut self, module: &Module, sums: usize, members: usize, spacing: usize) -> Rc<Module> {
        let totals = Module::new(&module.function("totals"));
        self.include(totals.numbers([("SUMS", sums), ("MEMBERS", members), ("SPACING", spacing)]), &["totals"])
    }

    /// The number of this thread's cluster, and its lane in that.
    pub(super) fn enter_cluster(&mut self) -> [Expr; 2] {
        let [subgroup, lane, size] = [Builtin::Subgroup, Builtin::Lane, Builtin::SubgroupSize].map(Expr::builtin);
        if self.caps.subgroup_size().is_some() {
            return [subgroup, lane];
        }
        let place = self.code.snapshot("place", Expr::call("lanes_enter", [subgroup, lane, size], Type::U32.vector(2)));
        [place.part(0), place.part(1)]
    }
}
