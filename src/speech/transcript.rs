//! What was said, and when.

/// The result of [`Whisper::transcribe`](super::Whisper::transcribe).
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Transcript {
    /// All that was said, without space at either end.
    pub text: String,
    /// The same in parts, in their order.
    pub segments: Vec<Segment>,
    /// The code of the spoken language, such as `en`, as it was given or detected.
    pub language: String,
}

/// A phrase or a few sentences.
#[derive(Clone, Debug, PartialEq, serde::Serialize)]
#[non_exhaustive]
pub struct Segment {
    /// When it starts, in seconds from the start of the recording.
    pub start: f64,
    /// When it ends. This is the model's estimate, and may be a little after the recording does.
    pub end: f64,
    /// What was said, without space at either end.
    pub text: String,
    /// The model's tokens, timestamps included.
    pub tokens: Vec<u32>,
}

impl Transcript {
    /// Subtitles in the SubRip format, with one for each segment that has text.
    pub fn to_srt(&self) -> String {
        let spoken = self.segments.iter().filter(|segment| !segment.text.is_empty());
        let subtitles = spoken.zip(1..).map(|(Segment { start, end, text, .. }, number)| {
            // An empty line would end the subtitle.
            let text = Vec::from_iter(text.split_whitespace()).join(" ");
            format!("{number}\n{} --> {}\n{text}\n\n", clock(*start), clock(*end))
        });
        subtitles.collect()
    }
}

/// `seconds` as `01:02:03,450`.
fn clock(seconds: f64) -> String {
    let millis = (seconds * 1000.0).round() as u64;
    format!("{:02}:{:02}:{:02},{:03}", millis / 3_600_000, millis / 60_000 % 60, millis / 1000 % 60, millis % 1000)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn subtitles_are_numbered_without_gaps_and_have_no_empty_line() {
        let segment = |start, end, text: &str| Segment { start, end, text: text.into(), tokens: Vec::new() };
        let segments =
            vec![segment(0.0, 0.58, "One."), segment(1.0, 2.0, ""), segment(59.9999, 3723.45, "Two\n\nlines")];
        assert_eq!(
            Transcript { text: String::new(), segments, language: "en".into() }.to_srt(),
            "1\n00:00:00,000 --> 00:00:00,580\nOne.\n\n2\n00:01:00,000 --> 01:02:03,450\nTwo lines\n\n"
        );
    }
}
