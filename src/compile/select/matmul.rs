//! Which kernel a matrix product gets.

use super::{Selector, gemm, matvec, vecmat};
use crate::compile::MAX_ELEMENTS;
use crate::graph::{DType, Grouping, Layout, Matmul, Op, Prim, Reduce, Reduction, Rows, Type};
use crate::program::{Algorithm, Choice, Node, Read, Value};
use smallvec::SmallVec;

/// Keeps one thread's share of a sum within every adapter's cap on loops.
const LONGEST_PRODUCT: usize = 1 << 16;
/// A reduction takes a division to find each term among patches, so it beats tiles only up to this many rows.
const THIN_PATCHES: usize = 2;
/// From this many routed rows, with at least two for each expert, rows are grouped by expert.
const GROUP_FROM_ROWS: usize = 32;

/// How a product reads its inputs, if it reads its vectors as `vectors` says and its mask or routing as `extras` does.
pub fn reads(matmul: Matmul, vectors: Read, extras: Read) -> SmallVec<[Read; 6]> {
    let count = usize::from(matmul.masked) + 2 * usize::from(matmul.routing.is_some());
    [vectors].into_iter().chain(matmul.weights().map(|_| Read::Memory)).chain((0..count).map(|_| extras)).collect()
}

fn grouping(Matmul { m, routing, .. }: Matmul) -> Option<Grouping> {
    let groups = routing?.experts;
    let tile_rows = (3 * m / (2 * groups)).next_power_of_two().clamp(16, 64);
    (m >= GROUP_FROM_ROWS.max(2 * groups)).then_some(Grouping { rows: m, groups, tile_rows })
}

impl Selector<'_> {
    pub(super) fn matmul(&mut self, mut matmul: Matmul, mut inputs: Vec<Value>, ty: Type) -> Value {
        let is_symmetric = matmul.format.is_none() && !matmul.masked && !matmul.skips_zeros && matmul.routing.is_none();
        if matmul.n == 1 && is_symmetric {
            (matmul.m, matmul.n) = (1, matmul.m);
            inputs.swap(0, 1);
        }
        if let Some(stored) = self.stored_by_terms(matmul, inputs[1]) {
            (matmul.transposed, inputs[1]) = (true, stored);
        }
        if matmul.format.is_some() {
            inputs[1] = self.out.contiguous(inputs[1]);
        }
        let grouping = grouping(matmul);
        if let (Some(grouping), Some(experts)) = (grouping, inputs.last_mut()) {
            *experts = self.group_rows(grouping, *experts);
        }

        let (target, vectors) = (self.target, self.out.ty(inputs[0]).dtype);
        let batch =
            matvec::batch_choice(target, matmul, vectors, grouping).filter(|_| self.has_whole_rows(matmul, inputs[1]));
        let choice = match batch {
            Some(batch) => batch,
            None if !self.has_whole_rows(matmul, inputs[1]) || !self.has_few_vectors(matmul, grouping) => {
                return self.many_vectors(matmul, inputs, ty, grouping);
            }
            None if matmul.transposed => return self.vecmat(matmul, &inputs, ty),
            None => matvec::choice(target, matmul, vectors),
        };
        inputs[0] = self.out.contiguous(inputs[0]);
        self.out.kernel(Op::Matmul(matmul), choice, &inputs, ty)
    }

    /// The kernels for a few vectors read whole stored rows, in chunks.
    fn has_whole_rows(&self, Matmul { batch, n, k, transposed, .. }: Matmul, weights: Value) -> bool {
        let len = if transposed { n } else { k };
        batch == 1 && len.is_multiple_of(8) && len <= LONGEST_PRODUCT && self.out.program.aligned(weights).is_some()
    }

    fn has_few_vectors(
        &self,
        Matmul { m, n, k, format, masked, routing, .. }: Matmul,
        grouping: Option<Grouping>,
    ) -> bool {
        let profile = &self.target.profile;
        let (is_few, is_small) = (m <= profile.matvec_max_vectors, (m * n).saturating_mul(k) <= profile.small_product);
        match format {
            _ if routing.is_some() => grouping.is_none(),
            _ if masked => true,
            Some(_) => is_few,
            None => (is_few || is_small) && k >= profile.matvec_min_width,
        }
    }

    fn vecmat(&mut self, matmul @ Matmul { m, n, .. }: Matmul, inputs: &[Value], ty: Type) -> Value {
        let choice @ Choice { algorithm: Algorithm::Vecmat { parts }, .. } =
            vecmat::choice(self.target, matmul, self.out.largest_bytes)
        else {
            unreachable!("that is what it chooses")
        };
        let partial = self.out.kernel(Op::Matmul(matmul), choice, inputs, Type::new(DType::F32, parts * m * n));
        let sums = if parts > 1 { self.sum(partial, Rows::new(1, parts, m * n)) } else { partial };
        self.out.cast(sums, ty.dtype)
    }

    /// The tiled product, or a reduction where tiles would be mostly empty.
    fn many_vectors(&mut self, matmul: Matmul, mut inputs: Vec<Value>, ty: Type, grouping: Option<Grouping>) -> Value {
        let (Matmul { batch, m, n, k, format, transposed, masked, routing, .. }, profile) =
            (matmul, &self.target.profile);
        let (keep, terms) = (masked.then(|| inputs.pop()).flatten(), (batch * m * n).saturating_mul(k));
        let has_patches = self.has_patches(&inputs);
        let thin = if has_patches { THIN_PATCHES } else { profile.thin_product };
        let is_small = m.min(n) <= thin || terms <= profile.small_product && format.is_none();
        // Half types stay whole if they can: it is the dtype of a product's result that lets it use matrix units.
        let may_cut = ty.dtype == DType::F32 || k > LONGEST_PRODUCT;
        let is_plain = batch == 1 && format.is_none() && routing.is_none() && !masked && may_cut;
        let parts = gemm::parts_to_fill_gpu(profile, matmul).max(k.div_ceil(LONGEST_PRODUCT));
        if has_patches
            && !is_small
            && let parts @ 2.. = self.parts_of_patches(matmul)
        {
            let sums = self.in_parts(matmul, parts, [inputs[0], inputs[1]], ty.dtype);
            return self.out.cast(sums, ty.dtype);
        }
        if is_plain && !is_small && parts > 1 {
            let sums = self.in_parts(matmul, parts, [inputs[0], inputs[1]], DType::F32);
            return self.out.cast(sums, ty.dtype);
        }
        let is_untiled =
            (is_small || k > LONGEST_PRODUCT) && terms <= MAX_ELEMENTS && routing.is_none() || masked && transposed;
        let mut plain = Matmul { transposed: false, masked: false, ..matmul };
        if let Some(format) = format.filter(|_| is_untiled || transposed) {
            // Not merged with its equals: a second user would have it stored, unpacked.
            let parts = Vec::from_iter(inputs.drain(matmul.weights()));
            inputs.insert(1, self.out.unique(Op::Dequantize(format), &parts, Type::new(DType::F32, batch * n * k)));
            plain.format = None;
        }
        if transposed {
            inputs[1] = self.out.view(inputs[1], Layout::strided(&[(batch, n * k), (n, 1), (k, n)]));
        }
        let result = match is_untiled {
            true => self.as_sum(plain, [inputs[0], inputs[1]], keep.filter(|_| transposed), ty.dtype),
            false => self.tiled(plain, &inputs, ty, ty.dtype, grouping),
        };
        keep.filter(|_| !transposed).map_or(result, |keep| self.out.or_zero(result, keep))
    }

    /// Whether one of a product's two `inputs` comes from an overlapping view, as the patches of a convolution do.
    fn has_patches(&self, inputs: &[Value]) -> bool {
        let program = &self.out.program;
        let views = |&value: &Value| std::iter::successors(program.view(value), |view| program.view(view.1));
        inputs.len() == 2 && inputs.iter().flat_map(views).any(|view| view.0.overlaps())
    }

    /// How many parts to cut the sums of a product of patches into.
    ///
    /// The gradient of a convolution's weights has few results and very long sums, in every dtype and for every group.
    /// Parts that are whole chunks of equal length keep the loads cheap, and leave no rest.
    fn parts_of_patches(&self, matmul @ Matmul { batch, k, .. }: Matmul) -> usize {
        let least = (gemm::parts_to_fill_gpu(&self.target.profile, matmul) / batch).max(k.div_ceil(LONGEST_PRODUCT));
        (least..2 * least).find(|parts| k.is_multiple_of(8 * parts)).unwrap_or(least)
    }

    /// The tiled product, which multiplies as suits a result of `precision`, whatever the dtype of `ty` is.
    fn tiled(
        &mut self,
        matmul: Matmul,
        inputs: &[Value],
        ty: Type,
        precision: DType,
        grouping: Option<Grouping>,
    ) -> Value {
        let program = &self.out.program;
        // A convolution often has so few channels that the widest tiles would be half empty.
        let most_columns = if self.has_patches(inputs) { matmul.n.next_power_of_two().max(64) } else { usize::MAX };
        let mut choice = gemm::choice(self.target, matmul, precision, grouping, most_columns);
        if matches!(program.nodes[program.base(inputs[1])].op, Op::Dequantize(_)) {
            choice.contract.reads[1] = Read::Elements { times: 1 };
        }
        self.out.kernel(Op::Matmul(matmul), choice, inputs, ty)
    }

    fn sum(&mut self, terms: Value, rows: Rows) -> Value {
        self.reduce(Reduce { kind: Reduction::Sum, rows }, terms)
    }

    /// Large dense `weights` as they are stored, if that is with a row for each term, as in `x @ w`, and vectors are
    /// few. Those that are computed, or take several bindings, are left to a reduction, which fuses and splits more
    /// freely.
    fn stored_by_terms(&mut self, matmul: Matmul, weights: Value) -> Option<Value> {
        let Matmul { batch: 1, m, n, k, format: None, transposed: false, masked: false, routing: None, .. } = matmul
        else {
            return None;
        };
        let (layout, base) = self.out.program.view(weights)?;
        let is_transposed = layout.axes == Layout::strided(&[(n, 1), (k, n)]).axes;
        let Node { op, ty, .. } = &self.out.program.nodes[base];
        let is_whole = *op == Op::Input && ty.bytes() <= self.target.caps.max_binding_bytes;
        let is_faster = m <= self.target.profile.thin_product && n.min(k) >= 256 && n * k >= 1 << 20;
        let stored = Layout { axes: vec![(k * n, 1)], ..*layout };
        (is_transposed && is_whole && is_faster).then(|| self.out.view(base, stored))
    }

    /// Long sums with few results, as in the gradient of a weight, are cut into `parts` to fill the GPU.
    fn in_parts(&mut self, matmul: Matmul, parts: usize, [x, w]: [Value; 2], precision: DType) -> Value {
        let Matmul { batch, m, n, k, .. } = matmul;
        let ty = Type::new(DType::F32, batch * m * n);
        let mut terms = |offset: usize, parts: usize, len: usize| {
            let layout =
                |rows| Layout { offset, ..Layout::strided(&[(parts, len), (batch, rows * k), (rows, k), (len, 1)]) };
            (
                Matmul { batch: parts * batch, k: len, ..matmul },
                vec![self.out.view(x, layout(m)), self.out.view(w, layout(n))],
            )
        };
        let ((most, operands), rest) = (terms(0, parts, k / parts), k % parts);
        let rest = (rest > 0).then(|| terms(k - rest, 1, rest));
        let partial = self.tiled(most, &operands, Type { len: parts * ty.len, ..ty }, precision, None);
        let sums = self.sum(partial, Rows::new(1, parts, ty.len));
        let Some((rest, operands)) = rest else { return sums };
        let rest = self.matmul(rest, operands, ty);
        self.out.elementwise(Prim::Add, &[sums, rest])
    }

    /// A product by its definition, which fuses like any other reduction. `keep` is like `x`, and picks terms.
    fn as_sum(&mut self, matmul: Matmul, [x, w]: [Value; 2], keep: Option<Value>, dtype: DType) -> Value {
        let (Matmul { batch, m, n, k, skips_zeros, .. }, out) = (matmul, &mut self.out);
        let mut left = vec![(batch, m * k), (m, k), (n, 0), (k, 1)];
        let mut right = vec![(batch, n * k), (m, 0), (n, k), (k, 1)];
        let mut rows = Rows::new(batch * m * n, k, 1);
        if !out.program.runs_along_last_axis(w) {
            left.swap(2, 3);
            right.swap(2, 3);
            rows = Rows::new(batch * m, k, n);
        }
        let keep = keep.map(|keep| out.view(keep, Layout::strided(&left)));
        let mut factors = [(x, left), (w, right)].map(|(value, axes)| {
            let spread = out.view(value, Layout::strided(&axes));
            let ty = Type { dtype: DType::F32, ..out.ty(spread) };
            // A cast is not merged with its equals: a second user would have it stored, at the size of all the terms.
            if ty == out.ty(spread) { spread } else { out.unique(Op::Cast, &[spread], ty) }
        });
        if skips_zeros {
            factors[1] =
                out.unique(Op::Elementwise(Prim::ZeroWhereZero), &[factors[1], factors[0]], out.ty(factors[0]));
        }
        let terms = out.elementwise(Prim::Multiply, &factors);
        let terms = keep.map_or(terms, |keep| out.or_zero(terms, keep));
        let sums = self.sum(terms, rows);
        self.out.cast(sums, dtype)
    }
}
