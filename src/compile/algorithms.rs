//! Chooses, by shape, how reductions and products are done.

use super::lower::{Lowering, MAX_ELEMENTS};
use crate::graph::{DType, Layout, Op, Prim, Product, Reduce, Reduction, Rows, Type};
use crate::kernels::{Value, tuning};

/// Keeps one thread's share of a row within every adapter's cap on loops.
const LONGEST_RUN: usize = 1 << 16;
const LONGEST_PRODUCT: usize = 1 << 18;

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

    pub(super) fn product(&mut self, mut product: Product, mut inputs: Vec<Value>, ty: Type) -> Value {
        if product.n == 1 && product.format.is_none() && !product.masked {
            (product.m, product.n) = (1, product.m);
            inputs.swap(0, 1);
        }
        let Product { batch, m, n, k, format, turned, masked } = product;
        let few_vectors = m <= tuning::MATVEC_MAX_VECTORS && (format.is_some() || k >= tuning::MATVEC_MIN_WIDTH);
        let has_rows = !turned && (format.is_some() || self.program.aligned(inputs[1]).is_some());
        if batch == 1 && has_rows && k.is_multiple_of(8) && k <= LONGEST_PRODUCT && (few_vectors || masked) {
            for input in &mut inputs[..2] {
                if self.program.aligned(*input).is_none() {
                    *input = self.push(Op::Copy, vec![*input], self.program.ty(*input));
                }
            }
            return self.push(Op::Matvec(product), inputs, ty);
        }

        let keep = masked.then(|| inputs.pop()).flatten();
        let mut weights = inputs[1];
        if let Some(format) = format {
            // Not merged with its equals: a second user would have it stored, unpacked.
            weights = self.unique(Op::Dequantize(format), inputs[1..].to_vec(), Type::new(DType::F32, batch * n * k));
        }
        if turned {
            weights = self.view(weights, Layout::strided(&[(batch, n * k), (n, 1), (k, n)]));
        }
        let product = Product { format: None, turned: false, masked: false, ..product };
        let terms = (batch * m * n).saturating_mul(k);
        let untiled = m.min(n) <= tuning::THIN_PRODUCT || terms <= tuning::SMALL_PRODUCT || k > LONGEST_PRODUCT;
        let result = if untiled && terms <= MAX_ELEMENTS {
            self.product_as_sum(product, inputs[0], weights, ty.dtype)
        } else {
            self.push(Op::Product(product), vec![inputs[0], weights], ty)
        };
        let Some(keep) = keep else { return result };
        let zero = self.push(Op::Const(0), Vec::new(), Type { len: 1, ..ty });
        let zeros = self.view(zero, Layout::strided(&[(ty.len, 0)]));
        self.push(Op::Elementwise(Prim::Select), vec![result, zeros, keep], ty)
    }

    /// A product by its definition, which fuses like any other reduction.
    fn product_as_sum(&mut self, Product { batch, m, n, k, .. }: Product, x: Value, w: Value, dtype: DType) -> Value {
        let mut left = vec![(batch, m * k), (m, k), (n, 0), (k, 1)];
        let mut right = vec![(batch, n * k), (m, 0), (n, k), (k, 1)];
        let mut rows = Rows::whole(batch * m * n, k, 1);
        if !self.program.runs_along_last_axis(w) {
            left.swap(2, 3);
            right.swap(2, 3);
            rows = Rows::whole(batch * m, k, n);
        }
        let factors = [(x, left), (w, right)].map(|(value, axes)| {
            let spread = self.view(value, Layout::strided(&axes));
            self.cast(spread, DType::F32)
        });
        let terms = self.push(Op::Elementwise(Prim::Multiply), factors.to_vec(), self.program.ty(factors[0]));
        let sums = self.reduce(Reduce { kind: Reduction::Sum, rows }, terms);
        self.cast(sums, dtype)
    }

    fn cast(&mut self, value: Value, dtype: DType) -> Value {
        let ty = self.program.ty(value);
        if ty.dtype == dtype { value } else { self.push(Op::Cast, vec![value], Type { dtype, ..ty }) }
    }
}
