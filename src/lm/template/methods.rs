//! The methods of Python's strings and lists that `minijinja_contrib` lacks, or gives other results for.

use super::python::{bind, failure};
use minijinja::value::{Tuple, ValueKind, from_args};
use minijinja::{Error, State, Value};

/// Python also counts the four separators of ASCII.
fn is_space(c: char) -> bool {
    c.is_whitespace() || ('\x1c'..='\x1f').contains(&c)
}

pub fn call(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    let is_bare = arguments.iter().all(Value::is_none);
    Ok(match (value.as_str(), method) {
        (Some(text), "strip") if is_bare => text.trim_matches(is_space).into(),
        (Some(text), "lstrip") if is_bare => text.trim_start_matches(is_space).into(),
        (Some(text), "rstrip") if is_bare => text.trim_end_matches(is_space).into(),
        (Some(text), "removeprefix") => text.strip_prefix(from_args::<(&str,)>(arguments)?.0).unwrap_or(text).into(),
        (Some(text), "removesuffix") => text.strip_suffix(from_args::<(&str,)>(arguments)?.0).unwrap_or(text).into(),
        (Some(text), "split" | "rsplit") => split(text, method == "rsplit", arguments)?,
        (Some(text), "splitlines") => {
            lines(text, bind(arguments, ["keepends"])?[0].is_true()).into_iter().map(Value::from).collect()
        }
        (Some(text), "partition" | "rpartition") => {
            let (separator,): (&str,) = from_args(arguments)?;
            let (found, otherwise) = match method {
                "partition" => (text.split_once(separator), [text, "", ""]),
                _ => (text.rsplit_once(separator), ["", "", text]),
            };
            let parts = found.map_or(otherwise, |(before, after)| [before, separator, after]);
            Tuple::from(parts.map(Value::from).to_vec()).into()
        }
        (Some(text), "find" | "rfind") => {
            find(text, method == "rfind", arguments)?.map_or(Value::from(-1), Value::from)
        }
        (Some(text), "index" | "rindex") => {
            find(text, method == "rindex", arguments)?.ok_or_else(|| failure("the substring is not there"))?.into()
        }
        (Some(text), "title") => title(text).into(),
        (Some(text), "ljust" | "rjust" | "center") => {
            let (width, fill): (Option<usize>, Option<char>) = from_args(arguments)?;
            let (width, fill) = (width.unwrap_or(80), fill.unwrap_or(' ').to_string());
            let missing = width.saturating_sub(text.chars().count());
            state.consume_fuel(missing as u64)?;
            let before = match method {
                "ljust" => 0,
                "rjust" => missing,
                _ => missing / 2 + (missing & width & 1),
            };
            [&fill.repeat(before), text, &fill.repeat(missing - before)].concat().into()
        }
        (None, "index") if value.kind() == ValueKind::Seq => {
            let (wanted,): (&Value,) = from_args(arguments)?;
            value.try_iter()?.position(|item| item == *wanted).ok_or_else(|| failure("the item is not there"))?.into()
        }
        _ => return minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments),
    })
}

fn split(text: &str, from_end: bool, arguments: &[Value]) -> Result<Value, Error> {
    let [separator, most] = bind(arguments, ["sep", "maxsplit"])?;
    let count = most.as_usize().map_or(usize::MAX, |most| most.saturating_add(1));
    let mut parts: Vec<&str> = match separator.as_str() {
        Some("") => return Err(failure("the separator is empty")),
        Some(separator) if from_end => text.rsplitn(count, separator).collect(),
        Some(separator) => text.splitn(count, separator).collect(),
        None => words(text, from_end, count),
    };
    if from_end {
        parts.reverse();
    }
    Ok(parts.into_iter().map(Value::from).collect())
}

/// Up to `count` parts of `rest` between runs of spaces. The last has all that is left.
fn words(mut rest: &str, from_end: bool, count: usize) -> Vec<&str> {
    let mut words = Vec::new();
    loop {
        rest = if from_end { rest.trim_end_matches(is_space) } else { rest.trim_start_matches(is_space) };
        let cut = if from_end {
            rest.rsplit_once(is_space).map(|(rest, word)| (word, rest))
        } else {
            rest.split_once(is_space)
        };
        let Some((word, others)) = cut.filter(|_| words.len() + 1 < count) else { break };
        words.push(word);
        rest = others;
    }
    words.extend((!rest.is_empty()).then_some(rest));
    words
}

pub fn lines(mut rest: &str, keeps_ends: bool) -> Vec<&str> {
    const BREAKS: [char; 10] = ['\n', '\r', '\x0b', '\x0c', '\x1c', '\x1d', '\x1e', '\u{85}', '\u{2028}', '\u{2029}'];
    let mut lines = Vec::new();
    while !rest.is_empty() {
        let end = rest.find(BREAKS).unwrap_or(rest.len());
        let next = end
            + if rest[end..].starts_with("\r\n") { 2 } else { rest[end..].chars().next().map_or(0, char::len_utf8) };
        lines.push(&rest[..if keeps_ends { next } else { end }]);
        rest = &rest[next..];
    }
    lines
}

/// Where a substring is, in characters, within an optional start and end.
fn find(text: &str, from_end: bool, arguments: &[Value]) -> Result<Option<usize>, Error> {
    let (wanted, start, end): (&str, Option<isize>, Option<isize>) = from_args(arguments)?;
    let offset = |index: isize| {
        let index = if index < 0 { text.chars().count().saturating_add_signed(index) } else { index as usize };
        text.char_indices().nth(index).map_or(text.len(), |(offset, _)| offset)
    };
    let (start, end) = (start.map_or(0, offset), end.map_or(text.len(), offset));
    let found = text.get(start..end).and_then(|part| if from_end { part.rfind(wanted) } else { part.find(wanted) });
    Ok(found.map(|offset| text[..start + offset].chars().count()))
}

/// Each run of letters starts with a capital.
fn title(text: &str) -> String {
    let (mut titled, mut is_in_word) = (String::new(), false);
    for c in text.chars() {
        if is_in_word {
            titled.extend(c.to_lowercase())
        } else {
            titled.extend(c.to_uppercase())
        }
        is_in_word = c.is_lowercase() || c.is_uppercase();
    }
    titled
}
