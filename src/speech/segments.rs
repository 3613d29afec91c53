//! Cutting a window's tokens into segments at its timestamps, as transformers does.

use super::config::FRAMES_PER_POSITION;

/// The tokens of a segment, with its times in frames from the start of the window.
#[derive(Debug, PartialEq)]
pub struct Span<'a> {
    pub tokens: &'a [u32],
    pub start: usize,
    /// There is none if the model gave no time, and the segment lasts as long as the window.
    pub end: Option<usize>,
}

/// The segments of a window, and the frame at which the next window starts, if that is not this one's end.
///
/// A segment that the end of the window cuts off is left out, and the next window starts with it.
pub fn split(tokens: &[u32], first_timestamp: u32) -> (Vec<Span<'_>>, Option<usize>) {
    let time = |place: usize| Some(tokens[place].checked_sub(first_timestamp)? as usize * FRAMES_PER_POSITION);
    let mut ends = Vec::from_iter((1..tokens.len()).filter(|&place| time(place - 1).and(time(place)).is_some()));
    if ends.is_empty() {
        let end = (0..tokens.len()).rev().find_map(time).filter(|&frame| frame > 0);
        return (vec![Span { tokens, start: 0, end }], None);
    }
    // A single timestamp at the end says that the rest of the window is silent.
    let is_finished = time(tokens.len() - 2).is_none() && time(tokens.len() - 1).is_some();
    ends.extend(is_finished.then_some(tokens.len()));
    let (mut spans, mut first) = (Vec::new(), 0);
    for (number, &end) in ends.iter().enumerate() {
        // The last segment also takes the timestamp that would have opened the next.
        let kept = end + usize::from(!is_finished && number + 1 == ends.len());
        spans.push(Span { tokens: &tokens[first..kept], start: time(first).unwrap_or(0), end: time(end - 1) });
        first = end;
    }
    (spans, time(first - 1).filter(|&frame| !is_finished && frame > 0))
}
