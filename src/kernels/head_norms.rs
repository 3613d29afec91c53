//! The norms that the attention of one token works out for itself, as `shaders/attention_norm.wgsl` describes.

use super::Builder;
use super::index::{Index, flatten};
use super::reduce::Stage;
use crate::graph::{Attention, Op};
use crate::ir::{Function, Type, passes};
use crate::program::{Group, Value};
use crate::wgsl::Module;
use std::rc::Rc;

impl Builder<'_> {
    /// Gives `module` the import `norms`: that of the queries if `group` has it, and then perhaps that of the new keys.
    /// `inputs` are those of its `attention`.
    pub(super) fn import_head_norms(
        &mut self,
        module: Module,
        group: &Group,
        attention: Attention,
        inputs: &[Value],
        lanes: &Rc<Module>,
    ) -> Module {
        let (program, inputs, mut made) = (self.program, attention.inputs(inputs), Vec::new());
        made.extend(group.prologues.first().map(|_| ("query_norm", *inputs.queries)));
        if let (Some(_), Op::Update(place)) = (group.prologues.get(1), &program.nodes[*inputs.keys].op) {
            let &[_, new_keys, places] = &program.nodes[*inputs.keys].inputs[..] else { unreachable!("it has three") };
            self.read_and_written = Some(*inputs.keys);
            made.push(("key_norm", new_keys));
            self.function(module.function("new_key"), &[], &[], |b, _, _| Some(b.element(places, &Index::default())));
            self.key_store(module.function("store_key"), attention, *inputs.keys, place.limit);
        }
        let norms = Vec::from_iter(
            made.into_iter()
                .zip(&group.prologues)
                .map(|((name, value), norm)| self.head_norm(name, norm, value, attention.dim, lanes)),
        );
        module.import("norms", &norms)
    }

    /// The module that gives the features of `value`, which the group `norm` makes in rows of `dim`.
    fn head_norm(&mut self, name: &str, norm: &Group, value: Value, dim: usize, lanes: &Rc<Module>) -> Rc<Module> {
        let (module, axes, stage) =
            (Module::new(name), [0..norm.len / dim, 0..dim], Stage::new(self, norm.stages()[0]));
        let [term_words, feature_words] = [("term", stage.input), ("feature", value)].map(|(name, value)| {
            let whole = self.detached_function(module.function(&format!("load_{name}")), &axes, &[], |b, at, _| {
                Some(b.element(value, &flatten(at, &[dim])))
            });
            let [load, rest] = passes::split_loads(&mut self.code, whole);
            let words = rest.parameters[0].ty().words();
            self.code.shader.functions.extend([load, Function { name: module.function(name), ..rest }]);
            words
        });
        self.function(module.function("set_total"), &[], &[Type::F32], |b, _, total| {
            stage.set_total(&mut b.code, total[0].clone());
            None
        });
        let module = module.numbers([("TERM_WORDS", term_words), ("FEATURE_WORDS", feature_words)]);
        let module = module.numbers([("DIM", dim), ("LANES", self.caps.lanes().expect("it has subgroups"))]);
        self.include(module.import("lanes", std::slice::from_ref(lanes)), &["attention_norm"])
    }

    /// Writes a function that stores eight features among the `keys`, given their head, their key and their chunk.
    fn key_store(&mut self, name: String, attention: Attention, keys: Value, limit: usize) {
        let axes = [0..attention.kv_heads, 0..limit, 0..attention.dim / 8];
        self.function(name, &axes, &[Type::F32.array(8)], |b, at, features| {
            let first = &flatten(at, &[attention.stored_keys(), attention.dim / 8]) * 8;
            for number in 0..8 {
                b.remember((keys, first.clone() + number as i64), features[0].part(number));
            }
            b.store_chunks(&[keys], &[first], 8);
            None
        });
    }
}
