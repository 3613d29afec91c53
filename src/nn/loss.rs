//! Losses, in f32. Each gives one value for each example or element: take its `mean` or its `sum`.
//!
//! ```
//! # let gpu = lazuli::Device::new()?;
//! let (logits, labels) = (gpu.zeros([5, 4], lazuli::DType::F16), gpu.arange(5) % 4);
//! let loss = lazuli::nn::loss::cross_entropy(&logits, &labels).mean(..);
//! assert!((loss.item::<f32>()? - 4f32.ln()).abs() < 1e-6);
//! # Ok::<(), lazuli::Error>(())
//! ```

use crate::{Array, DType, KeepDims};

/// Both as f32. They must not broadcast: `[n, 1]` against `[n]` would compare every pair.
#[track_caller]
fn pair(operation: &str, predictions: &Array, targets: &Array) -> (Array, Array) {
    assert!(predictions.shape() == targets.shape(), "{operation}: {predictions:?} and {targets:?} differ in shape");
    (predictions.astype(DType::F32), targets.astype(DType::F32))
}

/// `(predictions - targets)²`.
#[doc(alias = "mse")]
#[track_caller]
pub fn squared_error(predictions: &Array, targets: &Array) -> Array {
    let (predictions, targets) = pair("squared_error", predictions, targets);
    (predictions - targets).square()
}

/// `|predictions - targets|`.
#[doc(alias = "l1")]
#[track_caller]
pub fn absolute_error(predictions: &Array, targets: &Array) -> Array {
    let (predictions, targets) = pair("absolute_error", predictions, targets);
    (predictions - targets).abs()
}

/// Half the squared error up to an error of `delta`, and a straight line beyond.
#[track_caller]
pub fn huber(predictions: &Array, targets: &Array, delta: f32) -> Array {
    let (predictions, targets) = pair("huber", predictions, targets);
    let error = predictions - targets;
    error.abs().less_equal(delta).select(0.5 * error.square(), delta * (error.abs() - 0.5 * delta))
}

/// `-log softmax(logits)` of each row of `[..., classes]`, at its target.
///
/// `targets` are integers of `[...]`, checked as in [`take`](Array::take), or probabilities in the shape of `logits`.
#[track_caller]
pub fn cross_entropy(logits: &Array, targets: &Array) -> Array {
    if targets.dtype().is_float() {
        assert!(
            targets.shape() == logits.shape(),
            "cross_entropy: {targets:?} must be integer classes, or probabilities in the shape of {logits:?}"
        );
        let (logits, targets) = pair("cross_entropy", logits, targets);
        return -weighted(&targets, &logits.log_softmax(-1)).sum(-1);
    }
    let fits = logits.shape().split_last().is_some_and(|(_, rows)| rows == targets.shape());
    assert!(fits, "cross_entropy: {targets:?} is not one class for each row of {logits:?}");
    let logits = logits.astype(DType::F32);
    // Both terms are taken from the largest logit, since a large common offset would swallow their difference.
    let largest = logits.stop_gradient().max(KeepDims(-1));
    let shift = largest.isfinite().select(largest, 0);
    // The total is at least 1, unless the row is masked whole.
    let total = (&logits - &shift).exp().sum(KeepDims(-1)).maximum(0.5);
    (total.log() - (logits.take_along_axis(&targets.expand_dims(-1), -1) - shift)).squeeze(-1)
}

/// The cross-entropy of `sigmoid(logits)` against `targets` from 0 to 1, without overflow.
#[track_caller]
pub fn binary_cross_entropy(logits: &Array, targets: &Array) -> Array {
    let (logits, targets) = pair("binary_cross_entropy", logits, targets);
    weighted(&targets, &(-&logits).logaddexp(0)) + weighted(&(1 - &targets), &logits.logaddexp(0))
}

/// The Kullback–Leibler divergence of each row of `predictions` from that of `targets`, both log-probabilities.
#[track_caller]
pub fn kl_divergence(predictions: &Array, targets: &Array) -> Array {
    let (predictions, targets) = pair("kl_divergence", predictions, targets);
    weighted(&targets.exp(), &(&targets - predictions)).sum(-1)
}

/// `weights * terms`, in which an infinite term of weight 0 counts as 0.
fn weighted(weights: &Array, terms: &Array) -> Array {
    weights * (weights.equal(0) & !terms.isfinite()).select(0, terms)
}
