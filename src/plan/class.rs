//! The kinds of GPU that have a built-in tuning of their own.

/// A kind of GPU. It decides only numbers that change speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A discrete GPU, any other that has matrix units, or a software adapter.
    Large,
    /// An integrated GPU without matrix units.
    Small,
    Apple {
        cores: usize,
    },
}

impl Class {
    /// The chip of Apple's that has this `name`. Metal does not tell its cores, so this is a power of two above the
    /// most that its tier has: spare workgroups cost little, and too few leave cores idle.
    pub fn apple(name: &str) -> Self {
        let tiers = [("Ultra", 128), ("Max", 64), ("Pro", 32)];
        Self::Apple { cores: tiers.into_iter().find(|tier| name.contains(tier.0)).map_or(16, |tier| tier.1) }
    }

    /// Its cores, unless it takes those of the GPU that the tuning was measured on.
    pub fn cores(self) -> Option<usize> {
        match self {
            Self::Large => None,
            Self::Small => Some(16),
            Self::Apple { cores } => Some(cores),
        }
    }

    /// The value of [`Caps::max_work`](super::Caps::max_work). It grows with the cores, up to 128.
    pub fn max_work(self) -> u64 {
        (self.cores().unwrap_or(128) as u64) << 28
    }
}
