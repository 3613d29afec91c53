//! Chooses, by shape, how reductions, attention and products are done.

use super::lower::{Lowering, MAX_ELEMENTS};
use crate::graph::{Attention, DType, Layout, Node, Op, Prim, Product, Reduce, Reduction, Rows, Type};
use crate::kernels::{Context, Value, matvec_few, tuning, vecmat};

/// Keeps one thread's share of a row within every adapter's cap on loops.
const LONGEST_RUN: usize = 1 << 16;
const LONGEST_PRODUCT: usize = 1 << 16;

impl Lowering<'_> {
    /// Long rows are reduced in runs, and then the runs' totals are.
    pub(super) fn reduce(&mut self, Reduce { kind, rows }: Reduce, input: Value) -> Value {
        let fills_gpu = rows.inner == 1 && rows.count() >= 128 && rows.len <= LONGEST_RUN;
        let run = if rows.len <= tuning::REDUCE_ONE_STAGE || fills_gpu { rows.len } else { tuning::REDUCE_RUN };
        let rows = Rows { run, ..rows };
        let ty = Type { len: rows.count(), ..self.program.ty(input) };
        let totals = self.push(Op::Reduce(Reduce { kind, rows }), vec![input], ty);
        match rows.runs() {
            1 => totals,
            runs => self.reduce(Reduce { kind, rows: Rows::whole(rows.outer, runs, rows.inner) }, totals),
        }
    }

    pub(super) fn attention(&mut self, attention: Attention, inputs: Vec<Value>, ty: Type) -> Value {
        let attention = Attention { splits: attention.best_splits(self.caps), ..attention };
        if attention.splits == 1 {
            return self.push(Op::Attention(attention), inputs, ty);
        }
        let len = ty.len / attention.value_dim * attention.splits * (attention.value_dim + 2);
        let parts = self.push(Op::Attention(attention), inputs, Type::new(DType::F32, len));
        self.push(Op::MergeAttention(attention), vec![parts], ty)
    }

    pub(super) fn product(&mut self, mut product: Product, mut inputs: Vec<Value>, ty: Type) -> Value {
        let is_symmetric = product.format.is_none() && !product.masked && !product.skips_zeros;
        if product.n == 1 && is_symmetric && product.routing.is_none() {
            (product.m, product.n) = (1, product.m);
            inputs.swap(0, 1);
        }
        if let Some(stored) = self.stored_by_terms(product, inputs[1]) {
            (product.turned, inputs[1]) = (true, stored);
        }
        let Product { batch, m, n, k, format, turned, masked, routing, .. } = product;
        if format.is_some() {
            inputs[1] = self.contiguous(inputs[1]);
        }
        let terms = (batch * m * n).saturating_mul(k);
        let is_small_dense =
            terms <= tuning::SMALL_PRODUCT && format.is_none() && batch == 1 && k >= tuning::MATVEC_MIN_WIDTH;
        // The kernels for a few vectors read whole stored rows, in chunks.
        let stored_len = if turned { n } else { k };
        let has_rows = batch == 1
            && stored_len.is_multiple_of(8)
            && stored_len <= LONGEST_PRODUCT
            && self.program.aligned(inputs[1]).is_some();
        let few_vectors = match routing {
            Some(routing) => routing.tile_rows.is_none(),
            None => {
                masked
                    || is_small_dense
                    || m <= tuning::MATVEC_MAX_VECTORS && (format.is_some() || k >= tuning::MATVEC_MIN_WIDTH)
            }
        };
        let context = Context { program: &self.program, caps: self.caps, counters: &[] };
        if has_rows && few_vectors && matvec_few::takes(context, product, inputs[0]) {
            inputs[0] = self.contiguous(inputs[0]);
            return self.push(Op::Product(product), inputs, ty);
        } else if has_rows && few_vectors && turned {
            let rows = Rows::whole(1, vecmat::parts(product, self.caps, self.largest_bytes), m * n);
            let partial = self.push(Op::Vecmat(product), inputs, Type::new(DType::F32, rows.len * m * n));
            let sums = if rows.len > 1 { self.reduce(Reduce { kind: Reduction::Sum, rows }, partial) } else { partial };
            return self.cast(sums, ty.dtype);
        } else if has_rows && few_vectors {
            inputs[0] = self.contiguous(inputs[0]);
            return self.push(Op::Matvec(product), inputs, ty);
        }

        let keep = masked.then(|| inputs.pop()).flatten();
        let is_small = m.min(n) <= tuning::THIN_PRODUCT || terms <= tuning::SMALL_PRODUCT && format.is_none();
        // Half types stay whole if they can: it is the dtype of a product's result that lets it use matrix units.
        let may_cut = ty.dtype == DType::F32 || k > LONGEST_PRODUCT;
        let is_plain = batch == 1 && format.is_none() && routing.is_none() && !masked && may_cut;
        let parts = tuning::product_parts(m, n, k).max(k.div_ceil(LONGEST_PRODUCT));
        if is_plain && !is_small && parts > 1 {
            let sums = self.product_in_parts(product, parts, [inputs[0], inputs[1]]);
            return self.cast(sums, ty.dtype);
        }
        let untiled =
            (is_small || k > LONGEST_PRODUCT) && terms <= MAX_ELEMENTS && routing.is_none() || masked && turned;
        let mut product = Product { turned: false, masked: false, ..product };
        if let Some(format) = format.filter(|_| untiled || turned) {
            // Not merged with its equals: a second user would have it stored, unpacked.
            let parts = inputs.drain(product.weights()).collect();
            inputs.insert(1, self.unique(Op::Dequantize(format), parts, Type::new(DType::F32, batch * n * k)));
            product.format = None;
        }
        if turned {
            inputs[1] = self.view(inputs[1], Layout::strided(&[(batch, n * k), (n, 1), (k, n)]));
        }
        let result = if untiled {
            self.product_as_sum(product, inputs[0], inputs[1], keep.filter(|_| turned), ty.dtype)
        } else {
            self.push(Op::Product(product), inputs, ty)
        };
        keep.filter(|_| !turned).map_or(result, |keep| self.or_zero(result, keep))
    }

    /// Large dense `weights` as they are stored, if that is with a row for each term, as in `x @ w`, and vectors are few.
    /// Those that are computed, or take several bindings, are left to a reduction, which fuses and splits more freely.
    fn stored_by_terms(&mut self, product: Product, weights: Value) -> Option<Value> {
        let Product { batch: 1, m, n, k, format: None, turned: false, masked: false, routing: None, .. } = product
        else {
            return None;
        };
        let (&Layout { offset, ref axes }, base) = self.program.view(weights)?;
        let is_turned = *axes == Layout::strided(&[(n, 1), (k, n)]).axes;
        let Node { op, ty, .. } = &self.program.nodes[base];
        let is_whole = *op == Op::Input && ty.bytes() <= self.caps.max_binding_bytes;
        let stored = Layout { offset, ..Layout::contiguous(&[k * n]) };
        (is_turned && is_whole && tuning::suits_vecmat(m, n, k)).then(|| self.view(base, stored))
    }

    /// Long sums with few results, as in the gradient of a weight, are cut into `parts` to fill the GPU.
    fn product_in_parts(&mut self, product: Product, parts: usize, [x, w]: [Value; 2]) -> Value {
        let (Product { m, n, k, .. }, ty) = (product, Type::new(DType::F32, product.m * product.n));
        let mut terms = |offset: usize, batch: usize, len: usize| {
            let layout = |rows| Layout { offset, ..Layout::strided(&[(batch, len), (rows, k), (len, 1)]) };
            (Product { batch, k: len, ..product }, vec![self.view(x, layout(m)), self.view(w, layout(n))])
        };
        let ((most, operands), rest) = (terms(0, parts, k / parts), k % parts);
        let rest = (rest > 0).then(|| terms(k - rest, 1, rest));
        let partial = self.push(Op::Product(most), operands, Type { len: parts * ty.len, ..ty });
        let sums = self.reduce(Reduce { kind: Reduction::Sum, rows: Rows::whole(1, parts, ty.len) }, partial);
        let Some((rest, operands)) = rest else { return sums };
        let rest = self.product(rest, operands, ty);
        self.push(Op::Elementwise(Prim::Add), vec![sums, rest], ty)
    }

    fn contiguous(&mut self, value: Value) -> Value {
        if self.program.aligned(value).is_some() {
            value
        } else {
            self.push(Op::Copy, vec![value], self.program.ty(value))
        }
    }

    fn or_zero(&mut self, value: Value, keep: Value) -> Value {
        let ty = self.program.ty(value);
        let zero = self.push(Op::Const(0), Vec::new(), Type { len: 1, ..ty });
        let zeros = self.view(zero, Layout::strided(&[(ty.len, 0)]));
        self.push(Op::Elementwise(Prim::Select), vec![value, zeros, keep], ty)
    }

    /// A product by its definition, which fuses like any other reduction. `keep` is like `x`, and picks terms.
    fn product_as_sum(
        &mut self,
        Product { batch, m, n, k, skips_zeros, .. }: Product,
        x: Value,
        w: Value,
        keep: Option<Value>,
        dtype: DType,
    ) -> Value {
        let mut left = vec![(batch, m * k), (m, k), (n, 0), (k, 1)];
        let mut right = vec![(batch, n * k), (m, 0), (n, k), (k, 1)];
        let mut rows = Rows::whole(batch * m * n, k, 1);
        if !self.program.runs_along_last_axis(w) {
            left.swap(2, 3);
            right.swap(2, 3);
            rows = Rows::whole(batch * m, k, n);
        }
        let keep = keep.map(|keep| self.view(keep, Layout::strided(&left)));
        let mut factors = [(x, left), (w, right)].map(|(value, axes)| {
            let spread = self.view(value, Layout::strided(&axes));
            let ty = Type { dtype: DType::F32, ..self.program.ty(spread) };
            // A cast is not merged with its equals: a second user would have it stored, at the size of all the terms.
            if ty == self.program.ty(spread) { spread } else { self.unique(Op::Cast, vec![spread], ty) }
        });
        if skips_zeros {
            let (zeroed, ty) = (Op::Elementwise(Prim::ZeroWhereZero), self.program.ty(factors[0]));
            factors[1] = self.unique(zeroed, vec![factors[1], factors[0]], ty);
        }
        let terms = self.push(Op::Elementwise(Prim::Multiply), factors.to_vec(), self.program.ty(factors[0]));
        let terms = keep.map_or(terms, |keep| self.or_zero(terms, keep));
        let sums = self.reduce(Reduce { kind: Reduction::Sum, rows }, terms);
        self.cast(sums, dtype)
    }

    fn cast(&mut self, value: Value, dtype: DType) -> Value {
        let ty = self.program.ty(value);
        if ty.dtype == dtype { value } else { self.push(Op::Cast, vec![value], Type { dtype, ..ty }) }
    }
}
