//! Which kernel a matrix product gets.

use super::{Selector, few, gemm, matvec, stationary, vecmat};
use crate::compile::MAX_ELEMENTS;
use crate::graph::{DType, Grouping, Layout, Matmul, Op, Prim, Reduce, Reduction, Rows, Type};
use crate::program::{Algorithm, Choice, FewVectors, Node, Read, Stationary, Value};
use smallvec::SmallVec;

/// Keeps one thread's share of a sum within every adapter's cap on loops.
pub const LONGEST_PRODUCT: usize = 1 << 16;
/// A reduction takes a division to find each term among patches, so it beats tiles only up to this many rows.
const THIN_PATCHES: usize = 2;
/// An operand is worth a copy that loads faster if the other one has this many rows, each of which it meets.
const COPY_FROM_ROWS: usize = 192;
/// A product of fewer multiplications takes little longer than the dispatch of such a copy.
const COPY_FROM_TERMS: usize = 1 << 29;
/// Up to this many partial sums are added by elementwise work, which fuses with whatever comes next.
const MAX_FUSED_PARTS: usize = 16;
/// From this many routed rows, with at least two for each expert, rows are grouped by expert.
const GROUP_FROM_ROWS: usize = 32;

/// How a product reads its inputs, if it reads its vectors as `vectors` says and its mask or routing as `extras` does.
pub fn reads(matmul: Matmul, vectors: Read, extras: Read) -> SmallVec<[Read; 6]> {
    let count = usize::from(matmul.masked) + 2 * usize::from(matmul.routing.is_some());
    [vectors].into_iter().chain(matmul.weights().map(|_| Read::Memory)).chain((0..count).map(|_| extras)).collect()
}

impl Selector<'_> {
    pub(super) fn matmul(&mut self, mut matmul: Matmul, mut inputs: Vec<Value>, ty: Type) -> Value {
        let is_symmetric = matmul.format.is_none() && !matmul.masked && !matmul.skips_zeros && matmul.routing.is_none();
        if matmul.n == 1 && is_symmetric {
            (matmul.m, matmul.n) = (1, matmul.m);
            inputs.swap(0, 1);
        }
        if is_symmetric && self.has_few_columns(matmul, &inputs) {
            let Matmul { batch, m, n, .. } = matmul;
            let transposed = self.matmul(Matmul { m: n, n: m, ..matmul }, vec![inputs[1], inputs[0]], ty);
            return self.out.view(transposed, Layout::strided(&[(batch, m * n), (m, 1), (n, m)]));
        }
        if let Some(stored) = self.stored_by_terms(matmul, inputs[1]) {
            (matmul.transposed, inputs[1]) = (true, stored);
        }
        if matmul.format.is_some() {
            inputs[1] = self.out.contiguous(inputs[1]);
        }
        let grouping = self.grouping(matmul, &inputs, ty);
        if let (Some(grouping), Some(experts)) = (grouping, inputs.last_mut()) {
            *experts = self.group_rows(grouping, *experts);
        }

        let (target, vectors) = (self.target, self.out.ty(inputs[0]).dtype);
        let batch = stationary::choice(target, matmul, vectors)
            .or_else(|| few::choice(target, matmul, vectors))
            .or_else(|| matvec::batch_choice(target, matmul, vectors, grouping?));
        let choice = match batch.filter(|_| self.has_whole_rows(matmul, inputs[1])) {
            Some(batch) => batch,
            None if !self.has_whole_rows(matmul, inputs[1]) || !self.has_few_vectors(matmul, vectors, grouping) => {
                return self.many_vectors(matmul, inputs, ty, grouping);
            }
            None if matmul.transposed => return self.vecmat(matmul, &inputs, ty),
            None => matvec::choice(target, matmul, vectors),
        };
        let (parts, follows_views) = match choice.algorithm {
            Algorithm::Stationary(Stationary { parts, .. }) | Algorithm::FewMatvec(FewVectors { parts, .. }) => {
                (parts, true)
            }
            _ => (1, false),
        };
        if !follows_views || !self.has_aligned_chunks(inputs[0]) {
            inputs[0] = self.out.contiguous(inputs[0]);
        }
        self.in_parts(matmul, choice, &inputs, parts, ty)
    }

    /// Whether `vectors` are a view that only moves whole chunks of a small array, as joining attention's heads does.
    fn has_aligned_chunks(&self, vectors: Value) -> bool {
        let program = &self.out.program;
        program.view(vectors).is_some_and(|(layout, base)| {
            let is_aligned = matches!(layout.chunk_starts(8), Some((starts, 1)) if starts.in_units(8).is_some());
            let is_small =
                program.view(base).is_none() && program.ty(base).bytes() <= self.target.caps.max_binding_bytes;
            is_aligned && is_small && layout.shift.is_none()
        })
    }

    /// Whether a product is a large matrix times a few columns, and is faster transposed although its result is then
    /// copied. The columns become the vectors of a matvec, or neighbouring threads read neighbours in the matrix.
    fn has_few_columns(&self, matmul @ Matmul { m, n, k, transposed, .. }: Matmul, inputs: &[Value]) -> bool {
        let (profile, swapped) = (&self.target.profile, Matmul { m: n, n: m, ..matmul });
        let most = profile.thin_product.min(matvec::most_vectors(self.target, swapped, self.out.ty(inputs[1]).dtype));
        let is_large = m > profile.matvec_max_vectors && (m * n).saturating_mul(k) > 4 * profile.small_product;
        // A matvec binds all its vectors and several rows at once, and a reduction can be cut finer.
        let fits = (4 * k * profile.matvec_max_vectors) as u64 <= self.target.caps.max_binding_bytes;
        let has_long_rows = k >= profile.matvec_min_width && fits && self.has_whole_rows(swapped, inputs[0]);
        let is_tall_transposed = !self.out.program.runs_along_last_axis(inputs[0]) && k >= most * m;
        n <= most && is_large && !transposed && (has_long_rows || is_tall_transposed)
    }

    /// A product whose kernel cuts its sums into `parts`, which are then added up.
    fn in_parts(&mut self, matmul: Matmul, choice: Choice, inputs: &[Value], parts: usize, ty: Type) -> Value {
        if parts == 1 {
            return self.out.kernel(Op::Matmul(matmul), choice, inputs, ty);
        }
        let partial = self.out.kernel(Op::Matmul(matmul), choice, inputs, Type::new(DType::F32, parts * ty.len));
        self.add_parts(partial, ty)
    }

    /// Most experts' rows fit in one tile, unless no tile is that tall.
    fn grouping(&self, matmul @ Matmul { m, routing, .. }: Matmul, inputs: &[Value], ty: Type) -> Option<Grouping> {
        let groups = routing?.experts;
        let most_rows = gemm::most_rows(self.target, matmul, self.precision(matmul, inputs, ty));
        let tile_rows = (3 * m / (2 * groups)).next_power_of_two().clamp(16, most_rows);
        (m >= GROUP_FROM_ROWS.max(2 * groups)).then_some(Grouping { rows: m, groups, tile_rows })
    }

    /// The kernels for a few vectors read whole stored rows, in chunks.
    fn has_whole_rows(&self, Matmul { batch, n, k, transposed, .. }: Matmul, weights: Value) -> bool {
        let len = if transposed { n } else { k };
        batch == 1 && len.is_multiple_of(8) && len <= LONGEST_PRODUCT && self.out.program.aligned(weights).is_some()
    }

    fn has_few_vectors(
        &self,
        matmul @ Matmul { m, n, k, format, transposed, masked, routing, .. }: Matmul,
        vectors: DType,
        grouping: Option<Grouping>,
    ) -> bool {
        let profile = &self.target.profile;
        let (is_few, is_small) = (
            m <= matvec::most_vectors(self.target, matmul, vectors),
            (m * n).saturating_mul(k) <= profile.small_product,
        );
        match format {
            _ if routing.is_some() => grouping.is_none(),
            // Many tokens keep nearly every row between them, and matrix units gain more than skipping a few does.
            _ if masked => transposed || m <= profile.matvec_max_vectors || !self.target.caps.has_units_for(vectors),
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
        self.add_parts(partial, ty)
    }

    /// The tiled product, or a reduction where tiles would be mostly empty.
    fn many_vectors(&mut self, matmul: Matmul, mut inputs: Vec<Value>, ty: Type, grouping: Option<Grouping>) -> Value {
        let (Matmul { batch, m, n, k, format, transposed, masked, routing, .. }, profile) =
            (matmul, &self.target.profile);
        let (keep, terms) = (masked.then(|| inputs.pop()).flatten(), (batch * m * n).saturating_mul(k));
        let precision = self.precision(matmul, &inputs, ty);
        let thin = if self.has_patches(&inputs) {
            THIN_PATCHES
        } else {
            profile.thin_product.min(matvec::most_vectors(self.target, matmul, precision))
        };
        // With both few terms and few rows or columns, a tile would be padding in two directions.
        let is_thin = m.min(n) <= thin || k == 1 || k <= thin / 2 && m.min(n) <= 2 * thin;
        let is_small = is_thin || terms <= profile.small_product;
        let is_small = format.is_none() && is_small || n <= thin;
        let is_untiled = is_small && terms <= MAX_ELEMENTS && routing.is_none() || masked && transposed;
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
            false => self.tiled(plain, inputs, ty, precision, grouping),
        };
        keep.filter(|_| !transposed).map_or(result, |keep| self.out.or_zero(result, keep))
    }

    /// The dtype whose accuracy a product must have: that of its result, unless both its operands are narrower.
    fn precision(&self, matmul: Matmul, inputs: &[Value], ty: Type) -> DType {
        let [vectors, weights] = [0, 1].map(|number| self.out.ty(inputs[number]).dtype);
        if matmul.format.is_some() || vectors == weights { vectors } else { ty.dtype }
    }

    /// Whether one of a product's two `inputs` comes from an overlapping view, as the patches of a convolution do.
    fn has_patches(&self, inputs: &[Value]) -> bool {
        let program = &self.out.program;
        let views = |&value: &Value| std::iter::successors(program.view(value), |view| program.view(view.1));
        inputs.len() == 2 && inputs.iter().flat_map(views).any(|view| view.0.overlaps())
    }

    /// The tiled product. Long sums with few results, as in the gradient of a weight, are cut up to fill the GPU.
    fn tiled(
        &mut self,
        mut matmul: Matmul,
        mut inputs: Vec<Value>,
        ty: Type,
        precision: DType,
        grouping: Option<Grouping>,
    ) -> Value {
        let is_unpacked = matches!(self.out.program.nodes[self.out.program.base(inputs[1])].op, Op::Dequantize(_));
        let is_plain =
            matmul.format.is_none() && matmul.routing.is_none() && !is_unpacked && !self.has_patches(&inputs);
        if is_plain && ty.len.saturating_mul(matmul.k) >= COPY_FROM_TERMS {
            self.lay_out_operands(&mut matmul, &mut inputs);
        }
        let most_parts = self.target.caps.max_binding_bytes as usize / (4 * ty.len);
        let tile = gemm::tile(self.target, matmul, precision, grouping, most_parts);
        let mut choice = gemm::choice(matmul, tile, grouping);
        if is_unpacked {
            choice.contract.reads[1] = Read::Elements { times: 1 };
        }
        self.in_parts(matmul, choice, &inputs, tile.parts, ty)
    }

    /// Copies the dense operands that are read often, if that lets tiles load 16 bytes of a row at a time.
    fn lay_out_operands(&mut self, matmul: &mut Matmul, inputs: &mut [Value]) {
        let Matmul { m, n, k, .. } = *matmul;
        let fits = |value: Value| {
            self.out.ty(value).len / k * k.next_multiple_of(8) <= self.target.caps.max_binding_bytes as usize / 4
        };
        let pays = [n >= COPY_FROM_ROWS && fits(inputs[0]), m >= COPY_FROM_ROWS && fits(inputs[1])];
        if k.is_multiple_of(8) {
            for (operand, _) in inputs.iter_mut().zip(pays).filter(|pair| pair.1) {
                *operand = self.out.contiguous(*operand);
            }
        } else if pays == [true; 2] {
            matmul.k = k.next_multiple_of(8);
            for operand in inputs {
                let zero = self.out.constant(0, self.out.ty(*operand).dtype);
                *operand = self.out.pad_rows(*operand, k, matmul.k, zero);
            }
        }
    }

    /// The sum of the parts of `partial`, which each have the length of `ty`.
    fn add_parts(&mut self, partial: Value, ty: Type) -> Value {
        let parts = self.out.ty(partial).len / ty.len;
        let sums = if parts <= MAX_FUSED_PARTS {
            let part = |part: usize| Layout { offset: part * ty.len, ..Layout::strided(&[(ty.len, 1)]) };
            let terms = Vec::from_iter((0..parts).map(|number| self.out.view(partial, part(number))));
            terms[1..].iter().fold(terms[0], |sum, &term| self.out.elementwise(Prim::Add, &[sum, term]))
        } else {
            self.sum(partial, Rows::new(1, parts, ty.len))
        };
        self.out.cast(sums, ty.dtype)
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

    /// A product by its definition, which fuses like any other reduction. `keep` is like `x`, and picks terms.
    fn as_sum(&mut self, matmul: Matmul, [x, w]: [Value; 2], keep: Option<Value>, dtype: DType) -> Value {
        let (Matmul { batch, m, n, k, skips_zeros, .. }, out) = (matmul, &mut self.out);
        let mut left = vec![(batch, m * k), (m, k), (n, 0), (k, 1)];
        let mut right = vec![(batch, n * k), (m, 0), (n, k), (k, 1)];
        let mut rows = Rows::new(batch * m * n, k, 1);
        if !out.program.runs_along_last_axis(w) || n > 1 && m > n && !out.program.runs_along_last_axis(x) {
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
