//! The gradient of a Fourier transform, which is the transform in the other direction.

use super::tape::{Pass, Slot};
use crate::graph::{Fourier, FourierKind, Op, Type};
use crate::ops::operand::fixed;
use crate::transform::interpret::add;
use crate::{Array, DType};

impl Pass<'_> {
    pub(super) fn fourier(&mut self, fourier: Fourier, inputs: &[Slot], cotangents: &[Option<Array>]) {
        let (device, reversed) = (&self.tape.device, fourier.reversed());
        let (result_shape, input_shape) = (fourier.result_rows().shape(), reversed.result_rows().shape());
        // A bin of a half spectrum stands for its mirror image too, unless it is its own. An inverse counts it twice.
        let len = fourier.rows.len;
        let bins = device.iota(len / 2 + 1).expand_dims(1);
        let is_single = bins.equal(fixed(0)) | (&bins * fixed(2)).equal(len);

        let cotangents = Vec::from_iter((0..fourier.parts()).map(|part| match cotangents.get(part) {
            Some(Some(g)) if fourier.kind == FourierKind::RealForward => {
                let g = g.shaped(&result_shape);
                is_single.select(&g, &g * 0.5)
            }
            Some(Some(g)) => g.clone(),
            _ => device.zeros(result_shape, DType::F32),
        }));
        let types = vec![Type::new(DType::F32, input_shape.iter().product()); inputs.len()];
        for (&input, g) in inputs.iter().zip(add(device, &Op::Fourier(reversed), &cotangents, &types)) {
            let g = g.shaped(&input_shape);
            self.add(
                input,
                || if fourier.kind == FourierKind::RealInverse { is_single.select(&g, &g + &g) } else { g },
            );
        }
    }
}
