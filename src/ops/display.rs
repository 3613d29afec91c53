//! An array's values as text, laid out as NumPy's `print` does.

use crate::{Array, DType, Result, bf16, concatenate, f16};
use std::fmt;

/// Of a larger array, only `EDGE` elements at each end of each axis are read and shown.
const MAX_WHOLE: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;

/// Computes the array and shows its values, or the error if that fails. `{:.3}` shows at most three decimals.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// assert_eq!((gpu.arange(4) * 0.5).reshape([2, 2]).to_string(), "[[0.  0.5]\n [1.  1.5]]");
/// assert_eq!(gpu.arange(2000).to_string(), "[   0    1    2 ... 1997 1998 1999]");
/// # Ok::<(), lazuli::Error>(())
/// ```
impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_cut: Vec<bool> = self.shape().iter().map(|&size| self.size() > MAX_WHOLE && size > 2 * EDGE).collect();
        // Formatting cannot panic, so it must be known to be readable before it is cut.
        let words = self.eval_async().and_then(|()| {
            let shown = (0..).zip(&is_cut).filter(|axis| *axis.1).fold(self.clone(), |x, (axis, _)| {
                concatenate(&[x.slice(axis, ..EDGE), x.slice(axis, x.dim(axis) - EDGE..)], axis)
            });
            Ok((words(&shown, f.precision().unwrap_or(8))?, shown))
        });
        match words {
            Ok((words, _)) if words.is_empty() => write!(f, "[]"),
            Ok((words, shown)) => nest(f, &words, shown.shape(), &is_cut, 0),
            Err(error) => write!(f, "<{self:?}: {error}>"),
        }
    }
}

/// Each element, all of one width.
fn words(x: &Array, precision: usize) -> Result<Vec<String>> {
    fn plain(values: Vec<impl ToString>) -> Vec<String> {
        values.iter().map(ToString::to_string).collect()
    }
    let (words, least) = match x.dtype() {
        DType::Bool => (plain(x.to_vec::<bool>()?.iter().map(|&x| if x { "True" } else { "False" }).collect()), 5),
        DType::I32 => (plain(x.to_vec::<i32>()?), 0),
        DType::U8 | DType::U32 => (plain(x.astype(DType::U32).to_vec::<u32>()?), 0),
        dtype => (floats(&x.astype(DType::F32).to_vec()?, dtype, precision, x.ndim() == 0), 0),
    };
    let width = words.iter().map(String::len).fold(if x.ndim() > 0 { least } else { 0 }, usize::max);
    Ok(words.iter().map(|word| format!("{word:>width$}")).collect())
}

/// The shortest decimal that reads back as `x` in `dtype`.
fn shortest(x: f32, dtype: DType) -> f64 {
    let rounded = |y: f64| match dtype {
        DType::F16 => f16::from_f64(y).to_f32(),
        DType::BF16 => bf16::from_f64(y).to_f32(),
        _ => y as f32,
    };
    (0..9).filter_map(|digits| format!("{x:.digits$e}").parse().ok()).find(|&y| rounded(y) == x).unwrap_or(x.into())
}

/// Floats with their points in line, all with exponents if their sizes are extreme or far apart.
fn floats(values: &[f32], dtype: DType, precision: usize, is_scalar: bool) -> Vec<String> {
    let sizes = || values.iter().map(|x| x.abs()).filter(|x| x.is_finite() && *x != 0.0);
    let (least, most) = (sizes().fold(f32::MAX, f32::min), sizes().fold(0.0, f32::max));
    let is_scientific = most >= 1e8 || least < 1e-4 || most / least > 1e3;
    let split = |&x: &f32| {
        let y = shortest(x, dtype);
        let text = if is_scientific { format!("{y:.precision$e}") } else { format!("{y:.precision$}") };
        let (digits, exponent) = text.split_once('e').unwrap_or((&text, "0"));
        let (whole, fraction) = digits.split_once('.').unwrap_or((digits, ""));
        (whole.to_owned(), fraction.trim_end_matches('0').to_owned(), exponent.parse().unwrap_or(0i32))
    };
    let parts: Vec<_> = values.iter().map(split).collect();
    let decimals = parts.iter().map(|part| part.1.len()).max().unwrap_or(0);
    let word = |(x, (whole, fraction, exponent)): (&f32, _)| match x.is_finite() {
        false => x.to_string().to_lowercase(),
        true if is_scientific => format!("{whole}.{fraction:0<decimals$}e{exponent:+03}"),
        true if is_scalar => format!("{whole}.{fraction:0<1}"),
        true => format!("{whole}.{fraction:<decimals$}"),
    };
    values.iter().zip(parts).map(word).collect()
}

fn nest(f: &mut fmt::Formatter<'_>, words: &[String], shape: &[usize], is_cut: &[bool], depth: usize) -> fmt::Result {
    let Some(&size) = shape.get(depth) else { return f.write_str(&words[0]) };
    let mut items: Vec<Option<&[String]>> = words.chunks(words.len() / size).map(Some).collect();
    if is_cut[depth] {
        items.insert(EDGE, None);
    }
    let (inner_axes, indent) = (shape.len() - depth - 1, " ".repeat(depth + 1));
    let mut column = indent.len();
    f.write_str("[")?;
    for (number, item) in items.into_iter().enumerate() {
        let width = item.map_or(3, |words| words[0].len());
        if number > 0 && (inner_axes > 0 || column + 1 + width > LINE_WIDTH - shape.len()) {
            write!(f, "{}{indent}", "\n".repeat(inner_axes.max(1)))?;
            column = indent.len();
        } else if number > 0 {
            f.write_str(" ")?;
            column += 1;
        }
        column += width;
        match item {
            Some(words) => nest(f, words, shape, is_cut, depth + 1)?,
            None => f.write_str("...")?,
        }
    }
    f.write_str("]")
}
