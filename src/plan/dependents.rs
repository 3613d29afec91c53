//! Which outputs of a plan are wrong if one of its checks fails, or one of its inputs is wrong.

/// Everything that could make one value wrong, as a place in a [`CheckDependents`]. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Cause(Option<usize>);

/// Where a failure starts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    Input(usize),
    Check(usize),
}

#[derive(Debug)]
enum Link {
    Origin(Origin),
    /// Two earlier links.
    Either(usize, usize),
}

/// A graph of causes. It is as large as the program at most, where a set for each value could be its square, and it
/// is walked only when something has failed.
#[derive(Debug, Default)]
pub struct CheckDependents {
    links: Vec<Link>,
    /// The error of each check, with `{index}` to fill in.
    pub checks: Vec<String>,
    pub outputs: Vec<Cause>,
}

impl CheckDependents {
    fn link(&mut self, link: Link) -> Cause {
        self.links.push(link);
        Cause(Some(self.links.len() - 1))
    }

    pub fn input(&mut self, input: usize) -> Cause {
        self.link(Link::Origin(Origin::Input(input)))
    }

    /// Adds a check, which is numbered by its place in `checks`.
    pub fn check(&mut self, message: String) -> Cause {
        self.checks.push(message);
        self.link(Link::Origin(Origin::Check(self.checks.len() - 1)))
    }

    /// If both fail, the error is that of `first`.
    pub fn either(&mut self, first: Cause, second: Cause) -> Cause {
        match (first.0, second.0) {
            (Some(first), Some(second)) if first != second => self.link(Link::Either(first, second)),
            (first, second) => Cause(first.or(second)),
        }
    }

    /// The failure that reaches each output, given those at the origins.
    pub fn spread<E: Copy>(&self, failure: impl Fn(Origin) -> Option<E>) -> Vec<Option<E>> {
        let mut reached: Vec<Option<E>> = Vec::with_capacity(self.links.len());
        for link in &self.links {
            reached.push(match *link {
                Link::Origin(origin) => failure(origin),
                Link::Either(first, second) => reached[first].or(reached[second]),
            });
        }
        self.outputs.iter().map(|cause| reached[cause.0?]).collect()
    }
}
