//! How the values of a program are read.

use crate::graph::{Layout, Op};
use crate::program::{Contract, Node, Partners, Program, Read, Value};
use rustc_hash::FxBuildHasher;
use std::hash::BuildHasher;

/// Which elements of a value a group reads, given the element that it is working on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Path {
    Same,
    /// The one for the element's row, in rows of this length.
    Row(usize),
    /// Another of the same row, in rows of this length, which this view chooses.
    Near(usize, Value),
    Other(u64),
}

/// One place at which a value is read.
#[derive(Clone, Copy)]
pub struct Use {
    /// None if the user can only read memory, or a view of it.
    pub group: Option<usize>,
    /// When it happens.
    pub position: Value,
    pub path: Path,
    /// How many elements it reads in all.
    pub reads: u64,
    /// The views that it has passed through since the last operation.
    pub views: usize,
}

impl Use {
    /// A use that needs the value in memory.
    pub fn from_memory(position: Value) -> Self {
        Self { group: None, position, path: Path::Other(0), reads: 0, views: 0 }
    }

    /// This use, at positions that only that `input` of that `user` knows.
    pub fn elsewhere(self, user: Value, input: usize) -> Self {
        Self { path: Path::Other(FxBuildHasher.hash_one((self.path, user, input))), ..self }
    }

    /// The use of a value of `base_len` elements that this use of its `view` comes to.
    pub fn through(self, view: Value, layout: &Layout, base_len: usize) -> Self {
        let stays_within =
            |len: usize| self.path == Path::Same || matches!(self.path, Path::Near(run, _) if len.is_multiple_of(run));
        let path = match (self.path, layout.offset, &layout.axes[..]) {
            (_, 0, &[(len, 0)]) if base_len == 1 && stays_within(len) => Path::Row(len),
            (_, 0, &[(rows, 1), (len, 0)]) if base_len == rows && stays_within(len) => Path::Row(len),
            (Path::Same, ..) if layout.len() == base_len && layout.shuffled_run() > 0 => {
                Path::Near(layout.shuffled_run(), view)
            }
            _ => self.elsewhere(view, 0).path,
        };
        Self { path, views: self.views + 1, ..self }
    }
}

/// The partners that some `uses` read besides their own element, if they read nothing else, and a kernel with this
/// `contract` can give them those.
pub fn partners<'a>(
    program: &Program,
    contract: &Contract,
    uses: impl IntoIterator<Item = &'a Use>,
) -> Option<Partners> {
    let mut paths = uses.into_iter().map(|used| used.path).filter(|&path| path != Path::Same);
    let first @ Path::Near(_, view) = paths.next()? else { return None };
    let Op::View(layout) = &program.nodes[view].op else { unreachable!("only a view leads to a near element") };
    let gap = layout.swapped_half().filter(|&gap| gap <= contract.most_partner_gap)?;
    paths.all(|path| path == first).then_some(Partners { view, gap })
}

/// How `node` reads its input of this `number`. It is none where that depends on the node's own position.
pub fn read_of(node: &Node, number: usize) -> Option<Read> {
    match (&node.choice, &node.op, number) {
        (Some(choice), ..) => Some(choice.contract.reads[number]),
        (_, Op::Search(_), _) if number.is_multiple_of(2) => Some(Read::Memory),
        _ => None,
    }
}
