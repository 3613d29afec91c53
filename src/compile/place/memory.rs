//! Lays out an item's memory, so that values which are alive at different times share their words.

use crate::program::{Mapping, Method, Stage, Value};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::{Range, RangeInclusive};

#[derive(Default)]
pub struct Lifetimes {
    /// For each stage, the positions in the program from its first write to its last read.
    pub spans: FxHashMap<Value, RangeInclusive<Value>>,
    pub in_memory: FxHashSet<Value>,
    /// Values that are where another was: an update in place, and the last value of a carry.
    pub same_place: FxHashMap<Value, Value>,
    /// Each loop's node, with its carries and their next values.
    pub loops: Vec<(Value, Vec<(Value, Value)>)>,
}

impl Lifetimes {
    /// The value whose memory `value` has.
    fn owner(&self, value: Value) -> Value {
        std::iter::successors(Some(value), |value| self.same_place.get(value).copied()).last().unwrap_or(value)
    }

    /// Gives `stages` their memory, from word `start` on, and says where it ends.
    pub fn lay_out(&self, stages: &mut FxHashMap<Value, Stage>, threads: usize, start: usize) -> usize {
        let owners = FxHashSet::from_iter(self.in_memory.iter().map(|&value| self.owner(value)));
        let mut spans = FxHashMap::<Value, RangeInclusive<Value>>::default();
        for (&value, span) in self.spans.iter().filter(|(value, _)| owners.contains(&self.owner(**value))) {
            let known = spans.entry(self.owner(value)).or_insert(span.clone());
            *known = *known.start().min(span.start())..=*known.end().max(span.end());
        }
        // The last of each is whether it is the staging of that carry.
        let mut requests =
            Vec::from_iter(spans.into_iter().map(|(owner, span)| (*span.start(), *span.end(), owner, false)));
        for (node, carries) in &self.loops {
            for &(carry, next) in carries {
                // Overwriting one carry could spoil the next value of another, unless that has memory of its own.
                let next = self.owner(next);
                let is_safe = next == carry || owners.contains(&next) && carries.iter().all(|other| other.0 != next);
                let is_large = matches!(Mapping::new(stages[&carry].share.len, threads), Mapping::Looped(_));
                requests.extend((is_large && !is_safe).then_some((*node, *node, carry, true)));
            }
        }
        requests.sort_unstable();

        let (mut live, mut end): (Vec<(Range<usize>, Value)>, _) = (Vec::new(), start);
        for (first, last, value, is_staging) in requests {
            live.retain(|taken| taken.1 >= first);
            let stage = stages.get_mut(&value).expect("it has a stage");
            let (mut place, mut before) = (start, 0);
            while let Some((taken, _)) = live.get(before).filter(|taken| taken.0.start < place + stage.share.len) {
                (place, before) = (taken.end, before + 1);
            }
            live.insert(before, (place..place + stage.share.len, last));
            end = end.max(place + stage.share.len);
            match is_staging {
                true => stage.method = Method::Carry { staging: Some(place) },
                false => stage.memory = Some(place),
            }
        }
        for &value in self.same_place.keys() {
            let memory = stages[&self.owner(value)].memory;
            stages.get_mut(&value).expect("it has a stage").memory = memory;
        }
        end
    }
}
