//! Einstein summation, as diagonals, sums and matrix products.

use crate::ops::operand::common_dtype;
use crate::{Array, DType};
use std::borrow::Borrow;
use std::collections::BTreeMap;

/// The sum of products that `subscripts` describes, as in NumPy.
///
/// Each operand has a letter for each axis, and the result's letters follow `->`. Letters that the result lacks are
/// summed over, and a letter that an operand repeats takes a diagonal. `...` stands for any other axes. Those, and axes
/// of size 1, broadcast. Without `->`, the result has the axes of `...` and then the letters that occur once, in
/// alphabetical order.
///
/// Operands are multiplied two at a time by [`matmul`](Array::matmul), starting with the pair whose result is smallest.
///
/// ```
/// # let gpu = lazuli::Device::new()?;
/// let (a, x) = (gpu.arange(4).reshape([2, 2]), gpu.array(&[1, 10], [2]));
/// assert_eq!(lazuli::einsum("ij,j->i", &[&a, &x]).to_vec::<i32>()?, [10, 32]);
/// assert_eq!(lazuli::einsum("i,ij,j", &[&x, &a, &x]).item::<i32>()?, 330);
/// assert_eq!(lazuli::einsum("...ii->...i", &[&a]).to_vec::<i32>()?, [0, 3]);
/// # Ok::<(), lazuli::Error>(())
/// ```
#[track_caller]
pub fn einsum(subscripts: &str, operands: &[impl Borrow<Array>]) -> Array {
    let operands = Vec::from_iter(operands.iter().map(Borrow::borrow));
    let Equation { inputs, output, sizes } = Equation::parse(subscripts, &operands);
    let dtype = common_dtype("einsum", &Vec::from_iter(operands.iter().map(|&operand| operand.into())));
    let term = |(operand, labels): (&&Array, Vec<Label>)| Term::new(operand.astype(dtype), labels, &sizes);
    let mut terms = Vec::from_iter(operands.iter().zip(inputs).map(term));
    while terms.len() > 1 {
        // The labels that a pair's product keeps are those that the output or a third term has.
        let kept = |[first, second]: [usize; 2]| {
            let others = terms.iter().enumerate().filter(|(number, _)| ![first, second].contains(number));
            let needed = Vec::from_iter(others.flat_map(|(_, term)| &term.labels).chain(&output));
            let is_own = |label: &&Label| terms[first].labels.contains(label) || terms[second].labels.contains(label);
            Vec::from_iter(sizes.keys().filter(is_own).filter(|label| needed.contains(label)).copied())
        };
        let pairs = (1..terms.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
        let pair = pairs.min_by_key(|&pair| count(&kept(pair), &sizes)).expect("there are two terms");
        let kept = kept(pair);
        let second = terms.remove(pair[1]);
        terms[pair[0]] = terms[pair[0]].contract(&second, &kept, &sizes);
    }
    terms[0].arranged(&output).astype(dtype)
}

/// The name of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of `...`, counted from its end: the last is -1.
    Ellipsis(isize),
    Letter(char),
}

type Sizes = BTreeMap<Label, usize>;

/// The number of elements that axes with these `labels` have.
fn count(labels: &[Label], sizes: &Sizes) -> usize {
    labels.iter().fold(1, |count, label| count.saturating_mul(sizes[label]))
}

/// Subscripts that have been checked against their operands.
struct Equation {
    inputs: Vec<Vec<Label>>,
    output: Vec<Label>,
    sizes: Sizes,
}

impl Equation {
    #[track_caller]
    fn parse(subscripts: &str, operands: &[&Array]) -> Self {
        let text = subscripts.replace(' ', "");
        let (left, right) = text.split_once("->").map_or((&*text, None), |(left, right)| (left, Some(right)));
        let (named, given) = (left.split(',').count(), operands.len());
        assert!(named == given, "einsum: `{subscripts}` names {named} operands, and there are {given}");

        let (mut inputs, mut sizes) = (Vec::new(), Sizes::new());
        for (word, operand) in left.split(',').zip(operands) {
            let labels = parse_labels(word, operand.ndim().saturating_sub(word.replace("...", "").len()));
            assert!(labels.len() == operand.ndim(), "einsum: `{word}` does not name each axis of {operand:?}");
            for (axis, (&label, &size)) in labels.iter().zip(operand.shape()).enumerate() {
                let first = labels.iter().position(|&other| other == label).unwrap_or(axis);
                assert!(operand.shape()[first] == size, "einsum: the diagonal `{word}` of {operand:?} is not square");
                let known = sizes.entry(label).or_insert(size);
                let fits = *known == size || *known == 1 || size == 1;
                assert!(fits, "einsum: axis {axis} of {operand:?} has the size {known} elsewhere in `{subscripts}`");
                *known = if size == 1 { *known } else { size };
            }
            inputs.push(labels);
        }

        let is_ellipsis = |label: &&Label| matches!(label, Label::Ellipsis(_));
        let occurs_once = |label: &&Label| inputs.iter().flatten().filter(|other| other == label).count() == 1;
        let output = match right {
            Some(word) => parse_labels(word, sizes.keys().filter(is_ellipsis).count()),
            None => sizes.keys().filter(|label| is_ellipsis(label) || occurs_once(label)).copied().collect(),
        };
        let is_valid = |(axis, label)| sizes.contains_key(label) && !output[..axis].contains(label);
        assert!(
            output.iter().enumerate().all(is_valid),
            "einsum: the result of `{subscripts}` has a new or repeated letter"
        );
        let has_ellipsis = sizes.keys().filter(is_ellipsis).all(|label| output.contains(label));
        assert!(has_ellipsis, "einsum: the result of `{subscripts}` needs `...`");
        Self { inputs, output, sizes }
    }
}

/// The labels in `word`, where `...` stands for `ellipsis_axes` axes.
#[track_caller]
fn parse_labels(word: &str, ellipsis_axes: usize) -> Vec<Label> {
    let (before, axes, after) = word.split_once("...").map_or((word, 0, ""), |(a, b)| (a, ellipsis_axes as isize, b));
    let are_letters = before.chars().chain(after.chars()).all(|letter| letter.is_ascii_alphabetic());
    assert!(are_letters, "einsum: `{word}` may have only letters and one `...`");
    let ellipsis = (-axes..0).map(Label::Ellipsis);
    before.chars().map(Label::Letter).chain(ellipsis).chain(after.chars().map(Label::Letter)).collect()
}

/// An array with a different label on each axis.
struct Term {
    array: Array,
    labels: Vec<Label>,
}

impl Term {
    /// Takes the diagonals of repeated labels, and drops the axes that broadcast.
    fn new(mut array: Array, mut labels: Vec<Label>, sizes: &Sizes) -> Self {
        for (&label, &size) in sizes {
            let axes = |labels: &[Label]| Vec::from_iter((0..labels.len()).filter(|&axis| labels[axis] == label));
            while let [first, second, ..] = axes(&labels)[..] {
                array = array.diagonal(0, first as isize, second as isize);
                labels.remove(second);
                labels.remove(first);
                labels.push(label);
            }
            if let [axis] = axes(&labels)[..]
                && array.shape()[axis] != size
            {
                array = array.squeeze(axis as isize);
                labels.remove(axis);
            }
        }
        Self { array, labels }
    }

    /// The array with these `labels`, in this order, summed over its other axes.
    fn arranged(&self, labels: &[Label]) -> Array {
        let summed = self.labels.iter().filter(|label| !labels.contains(label));
        let axis = |label| self.labels.iter().position(|own| own == label).expect("the term has the label");
        let array = self.array.permuted(&Vec::from_iter(labels.iter().chain(summed).map(axis)));
        let last_axes = Vec::from_iter(labels.len() as isize..array.ndim() as isize);
        if last_axes.is_empty() { array } else { array.sum(&last_axes[..]).astype(array.dtype()) }
    }

    /// The product of two terms, summed over all labels but those that are `kept`.
    fn contract(&self, other: &Self, kept: &[Label], sizes: &Sizes) -> Self {
        let (shared, own): (Vec<Label>, Vec<Label>) =
            self.labels.iter().partition(|label| other.labels.contains(label));
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
        let rows = Vec::from_iter(own.into_iter().filter(|label| kept.contains(label)));
        let columns = other.labels.iter().filter(|label| kept.contains(label) && !shared.contains(label));
        let columns = Vec::from_iter(columns.copied());

        let matrices = |term: &Self, groups: [&[Label]; 3]| {
            term.arranged(&groups.concat()).shaped(&groups.map(|group| count(group, sizes)))
        };
        let (left, right) = (matrices(self, [&batch, &rows, &inner]), matrices(other, [&batch, &inner, &columns]));
        let product = if inner.is_empty() && left.dtype() != DType::Bool { left * right } else { left.matmul(right) };
        let labels = [batch, rows, columns].concat();
        Self { array: product.shaped(&Vec::from_iter(labels.iter().map(|label| sizes[label]))), labels }
    }
}
