//! The compiler on graphs that are written out by hand, for imagined adapters. Nothing here opens a device.

use super::{plan, selected};
use crate::graph::DType::{BF16, Bool, F16, F32, U8, U32};
use crate::graph::{
    Attention, DType, Fourier, FourierKind, Function, Matmul, Node, Op, Prim, Reduce, Reduction, Routing, Rows, Sort,
    Type,
};
use crate::plan::{Plan, Step, Target, TuningProfile, imagined};
use crate::program::{Algorithm, Choice, Role};
use crate::quant::{Format, Stored};
use proptest::prelude::*;
use proptest::sample::select;
use std::rc::Rc;

/// Its inputs must come first, and its last node is its result.
#[derive(Debug, Default)]
struct Graph(Vec<Node>);

impl Graph {
    fn add(&mut self, op: Op, inputs: &[usize], dtype: DType, len: usize) -> usize {
        self.0.push(Node { op, inputs: inputs.into(), ty: Type::new(dtype, len) });
        self.0.len() - 1
    }

    fn input(&mut self, dtype: DType, len: usize) -> usize {
        self.add(Op::Input, &[], dtype, len)
    }

    /// One operation, on inputs of these types.
    fn of(op: Op, inputs: &[(DType, usize)], dtype: DType, len: usize) -> Self {
        let mut graph = Self::default();
        let inputs = Vec::from_iter(inputs.iter().map(|&(dtype, len)| graph.input(dtype, len)));
        graph.add(op, &inputs, dtype, len);
        graph
    }

    fn product(matmul @ Matmul { m, n, k, format, transposed, masked, routing, .. }: Matmul, dtype: DType) -> Self {
        let weights = routing.map_or(1, |routing| routing.experts) * n * k;
        let mut inputs =
            vec![(dtype, m * k), format.map_or((dtype, weights), |format| (U32, weights * format.bits() / 32))];
        for (stored, values) in format.into_iter().flat_map(|format| format.spec().parts) {
            let dtypes = [(Stored::U8, U8), (Stored::U32, U32), (Stored::F16, F16), (Stored::Float, dtype)];
            inputs.push((dtypes.into_iter().find(|pair| pair.0 == stored).unwrap().1, weights / values));
        }
        inputs.extend(masked.then_some((Bool, m * if transposed { k } else { n })));
        inputs.extend(routing.into_iter().flat_map(|_| [(U32, m); 2]));
        Self::of(Op::Matmul(matmul), &inputs, dtype, m * n)
    }

    fn closed(&self) -> (Function, Vec<Role>) {
        let params = self.0.iter().take_while(|node| node.op == Op::Input).count();
        (Function::new(params, self.0.clone(), vec![self.0.len() - 1]), (0..params).map(Role::Buffer).collect())
    }

    fn choices(&self, target: &Target) -> Vec<Rc<Choice>> {
        let (function, roles) = self.closed();
        selected(&function, &roles, target).unwrap().nodes.into_iter().filter_map(|node| node.choice).collect()
    }

    fn algorithms(&self, target: &Target) -> Vec<Algorithm> {
        self.choices(target).iter().map(|choice| choice.algorithm).collect()
    }

    fn plan(&self, target: &Target) -> Plan {
        let (function, roles) = self.closed();
        plan(&function, &roles, target).unwrap()
    }
}

fn matmul([m, n, k]: [usize; 3], format: Option<Format>) -> Matmul {
    Matmul { batch: 1, m, n, k, format, transposed: false, masked: false, routing: None, skips_zeros: false }
}

fn targets() -> [Target; 4] {
    imagined::adapters().map(|adapter| adapter.1)
}

#[test]
fn a_fourier_transform_takes_as_few_passes_as_workgroup_memory_allows() {
    for (target, tile) in targets().iter().zip([2048, 4096, 8192]) {
        let passes = |len: usize, inner: usize| {
            let rows = Rows::new(2, len, inner);
            let fourier = Fourier { kind: FourierKind::Forward, rows, scale: 1f32.to_bits() };
            let mut graph =
                Graph::of(Op::Fourier(fourier), &[(F32, 2 * len * inner); 2], Type::TUPLE.dtype, Type::TUPLE.len);
            graph.add(Op::Part(0), &[2], F32, 2 * len * inner);
            let plan = graph.plan(target);
            assert!(plan.shaders().all(|source| workgroup_bytes(&source) <= target.caps.workgroup_bytes), "{plan}");
            plan.dispatches()
        };
        let across = tile / 8;
        assert_eq!([passes(tile, 1), passes(across, 100)], [1, 1]);
        assert_eq!([passes(2 * tile, 1), passes(2 * across, 100), passes(across * across, 1)], [2, 2, 2]);
    }
}

#[test]
fn one_product_gets_another_algorithm_on_each_adapter() {
    let tiled = Graph::product(matmul([1000, 900, 800], None), F16);
    let fragments = targets().map(|target| match tiled.algorithms(&target)[..] {
        [Algorithm::Gemm(tile, None)] => tile.fragment,
        ref others => panic!("{others:?}"),
    });
    assert_eq!(fragments, [None, Some(8), Some(16), Some(16)]);

    let small_batch = |vectors: usize| {
        let product = Graph::product(matmul([vectors, 9000, 2048], Some(Format::Q4_0)), F16);
        targets().map(|target| product.algorithms(&target))
    };
    let in_floats = Algorithm::Matvec { integers: false };
    assert_eq!(small_batch(4)[..2], [[in_floats], [in_floats]]);
    let in_integers = small_batch(4).map(|algorithms| matches!(algorithms[..], [Algorithm::FewMatvec(_)]));
    assert_eq!(in_integers, [false, false, true, true]);
    let stationary = small_batch(12).map(|algorithms| match algorithms[..] {
        [Algorithm::Stationary(kernel)] => Some(kernel.fragment),
        _ => None,
    });
    assert_eq!(stationary, [None, None, Some(16), None]);
}

#[test]
fn one_sort_becomes_a_merge_for_each_doubling() {
    let rows = Rows::new(3, 5000, 1);
    let algorithms =
        Graph::of(Op::Sort(Sort { rows, keep: 5000 }), &[(U32, 15_000)], U32, 15_000).algorithms(&targets()[0]);
    let [Algorithm::SortRuns { runs, .. }, merges @ ..] = &algorithms[..] else { panic!("{algorithms:?}") };
    assert!(
        runs.run == 2048 && merges.len() == 2 && merges.iter().all(|it| matches!(it, Algorithm::MergeRuns { .. })),
        "{algorithms:?}"
    );
}

#[test]
fn elementwise_work_joins_a_reduction_from_both_sides_unless_fusion_is_off() {
    let mut graph = Graph::of(Op::Elementwise(Prim::Exp), &[(F32, 6000)], F32, 6000);
    let sums = graph.add(Op::Reduce(Reduce { kind: Reduction::Sum, rows: Rows::new(20, 300, 1) }), &[1], F32, 20);
    graph.add(Op::Elementwise(Prim::Log), &[sums], F32, 20);
    for target in targets() {
        assert_eq!(graph.plan(&target).dispatches(), 1);
        assert_eq!(graph.plan(&Target { fuse: false, ..target }).dispatches(), 3);
    }
}

#[test]
fn a_gpu_with_fewer_cores_gets_larger_tiles() {
    let ([.., many], graph) = (targets(), Graph::product(matmul([512, 1024, 1024], None), F16));
    let few = Target { profile: TuningProfile { cores: 16, ..many.profile.clone() }, ..many.clone() };
    let rows = [many, few].map(|target| match graph.algorithms(&target)[..] {
        [Algorithm::Gemm(tile, _)] => tile.shape.rows,
        ref others => panic!("{others:?}"),
    });
    assert_eq!(rows, [64, 128]);
}

fn products() -> impl Strategy<Value = Graph> {
    let formats = [2, 3, 4, 8].map(|bits| Some(Format::Affine { bits, group_size: 64 }));
    let formats =
        select([&formats[..], &[None, None, Some(Format::Mxfp4), Some(Format::Q6_K), Some(Format::Q3_K)]].concat());
    let sizes = (select(vec![1, 1, 2, 7, 40, 700]), 1..16usize, 1..70usize);
    (sizes, formats, select(vec![F32, F16, BF16]), 0..5).prop_map(|((m, n, k), format, dtype, kind)| {
        let routing = (kind == 4).then_some(Routing { sources: m, experts: 3 });
        let plain = matmul([m, 256 * n, 256 * k], format);
        Graph::product(
            Matmul { transposed: kind == 1 || kind == 3, masked: kind == 2 || kind == 3, routing, ..plain },
            dtype,
        )
    })
}

fn attentions() -> impl Strategy<Value = Graph> {
    (select(vec![1, 3, 50]), 50..9000usize, 1..257usize, any::<bool>()).prop_map(|(queries, keys, dim, masked)| {
        let (heads, scale) = (4, 1f32.to_bits());
        let attention = Attention {
            batch: 1,
            heads,
            kv_heads: 1,
            queries,
            keys,
            dim,
            value_dim: dim,
            scale,
            causal: true,
            masked,
            ..Attention::default()
        };
        let inputs = [
            (F16, heads * queries * dim),
            (F16, keys * dim),
            (F16, keys * dim),
            (U32, 1),
            (F32, heads * queries * keys),
        ];
        Graph::of(Op::Attention(attention), &inputs[..4 + usize::from(masked)], F16, heads * queries * dim)
    })
}

/// The workgroup memory that a shader uses, as WebGPU counts it. The shader must be valid.
fn workgroup_bytes(source: &str) -> usize {
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    let module =
        naga::front::wgsl::parse_str(source).unwrap_or_else(|error| panic!("{}", error.emit_to_string(source)));
    let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
    let used = module.global_variables.iter().filter(|&(handle, _)| !info.get_entry_point(0)[handle].is_empty());
    let shared = used.filter(|(_, variable)| variable.space == naga::AddressSpace::WorkGroup);
    shared
        .map(|(_, variable)| module.types[variable.ty].inner.size(module.to_ctx()).next_multiple_of(16) as usize)
        .sum()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn kernels_keep_their_contracts_and_the_limits(graph in prop_oneof![products(), products(), attentions()]) {
        for target in targets() {
            let promised = graph.choices(&target).iter().map(|choice| choice.contract.workgroup_bytes).max().unwrap();
            let (plan, caps) = (graph.plan(&target), &target.caps);
            let used = plan.shaders().map(|source| workgroup_bytes(&source)).max().unwrap();
            prop_assert!(used <= promised && promised <= caps.workgroup_bytes, "{used} of {promised} bytes on {caps:?}:\n{plan}");
            Step::visit(&plan.steps, &mut |step| {
                if let Step::Dispatch(dispatch) = step {
                    assert!(dispatch.bindings.len() <= caps.max_bindings && u64::from(dispatch.workgroups[0]) <= caps.max_workgroups);
                }
            });
        }
    }
}
