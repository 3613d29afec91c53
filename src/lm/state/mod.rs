//! What a model remembers of its sequences, in pages.
//!
//! Each layer has one array for the keys of all the sequences in a [`Pool`], one for their values, and so on. A
//! sequence is a list of the pages that it has in those arrays. Sequences with a common prefix list the same pages.
//!
//! State can always be computed again from the tokens. That is the answer to whatever cannot be done to it directly:
//! rewinding a recurrence, going back past a window, or running out of memory.

mod addresses;
mod pool;
mod sequence;
mod store;

pub use addresses::{Addresses, PageTable};
pub use pool::{Exported, Pool, SequenceId};
pub use sequence::{Pages, Snapshot};

use crate::DType;

/// The tokens in a page of keys or values.
pub const PAGE_SIZE: usize = 64;

/// How long a layer needs what it has stored for a token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// For ever.
    Full,
    /// While the token is within a sliding window. A sequence lets go of older pages, so its pages form a ring.
    Window,
    /// Until the next token. A page has one state, and each step writes a new page.
    Recurrent,
}

impl Kind {
    pub const ALL: [Self; 3] = [Self::Full, Self::Window, Self::Recurrent];

    /// The places in a page.
    pub fn page_size(self) -> usize {
        if self == Self::Recurrent { 1 } else { PAGE_SIZE }
    }
}

/// One array of state, which is `[1, heads, places, features]`.
#[derive(Clone, Copy, Debug)]
pub struct Stored {
    pub kind: Kind,
    pub heads: usize,
    pub features: usize,
    pub dtype: DType,
}

/// The state of a network.
#[derive(Debug, Default)]
pub struct Layout {
    /// In the order in which the layers ask for them.
    pub arrays: Vec<Stored>,
    /// The longest window of any layer.
    pub window: usize,
    /// The state of a sequence with more tokens than this is computed in another way.
    pub long_after: Option<usize>,
}

impl Layout {
    pub fn has(&self, kind: Kind) -> bool {
        self.arrays.iter().any(|stored| stored.kind == kind)
    }

    /// Whether all its state is keys and values that are kept for ever.
    pub fn can_rewind_anywhere(&self) -> bool {
        !self.has(Kind::Window) && !self.has(Kind::Recurrent)
    }

    /// The bytes of one page in all the arrays of `kind`.
    pub fn page_bytes(&self, kind: Kind) -> u64 {
        let of_kind = self.arrays.iter().filter(|stored| stored.kind == kind);
        of_kind.map(|it| (it.heads * kind.page_size() * it.features * it.dtype.size()) as u64).sum()
    }

    pub fn is_long(&self, len: usize) -> bool {
        self.long_after.is_some_and(|limit| len > limit)
    }

    /// The pages of `kind` that a sequence of `len` tokens needs in order to go on, counted from its start.
    pub fn needed_pages(&self, kind: Kind, len: usize) -> std::ops::Range<usize> {
        match kind {
            _ if !self.has(kind) => 0..0,
            Kind::Full => 0..len.div_ceil(PAGE_SIZE),
            Kind::Window => (len + 1).saturating_sub(self.window) / PAGE_SIZE..len.div_ceil(PAGE_SIZE),
            Kind::Recurrent => 0..len.min(1),
        }
    }
}
