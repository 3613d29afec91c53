//! The `tojson` filter of transformers, which is Python's `json.dumps`. Models are trained on its exact spacing.

use super::python::{Arguments, as_float, bind, failure, float_text, values};
use minijinja::value::ValueKind;
use minijinja::{Error, State, Value};

const MAX_DEPTH: usize = 200;
const MAX_INDENT: usize = 100;

struct Style {
    is_ascii: bool,
    /// With one, each item has a line of its own.
    indent: Option<String>,
    comma: String,
    colon: String,
    is_sorted: bool,
}

pub fn tojson(state: &State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [is_ascii, indent, separators, is_sorted] =
        bind(&values(arguments), ["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let spaces = || " ".repeat(indent.as_usize().unwrap_or(0).min(MAX_INDENT));
    let indent = (!indent.is_none()).then(|| indent.as_str().map_or_else(spaces, str::to_owned));
    let separator = |index, default: &str| {
        separators.get_item_by_index(index).ok().as_ref().and_then(Value::as_str).unwrap_or(default).to_owned()
    };
    let (comma, colon) = (separator(0, if indent.is_some() { "," } else { ", " }), separator(1, ": "));
    Style { is_ascii: is_ascii.is_true(), indent, comma, colon, is_sorted: is_sorted.is_true() }.text(state, value, 0)
}

impl Style {
    fn text(&self, state: &State, value: &Value, depth: usize) -> Result<String, Error> {
        let text = match (value.kind(), as_float(value)) {
            _ if depth > MAX_DEPTH => return Err(failure("a value is nested too deeply for tojson")),
            (_, Some(x)) => float_text(x).replace("nan", "NaN").replace("inf", "Infinity"),
            (ValueKind::None, _) => "null".into(),
            (ValueKind::Bool | ValueKind::Number, _) => value.to_string().to_lowercase(),
            (ValueKind::String, _) => self.quoted(&value.to_string()),
            (ValueKind::Seq | ValueKind::Iterable, _) => {
                let items = value.try_iter()?.map(|item| self.text(state, &item, depth + 1));
                format!("[{}]", self.joined(items.collect::<Result<_, _>>()?, depth))
            }
            (ValueKind::Map, _) => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.is_sorted {
                    keys.sort();
                }
                let entries = keys.iter().map(|key| {
                    let name =
                        key.as_str().map_or_else(|| self.text(state, key, depth + 1), |name| Ok(name.to_owned()))?;
                    Ok(self.quoted(&name) + &self.colon + &self.text(state, &value.get_item(key)?, depth + 1)?)
                });
                format!("{{{}}}", self.joined(entries.collect::<Result<_, Error>>()?, depth))
            }
            (other, _) => return Err(failure(format!("tojson cannot write a value that is {other}"))),
        };
        state.consume_fuel(1 + text.len() as u64 / 1024).map(|()| text)
    }

    fn joined(&self, items: Vec<String>, depth: usize) -> String {
        let Some(indent) = self.indent.as_ref().filter(|_| !items.is_empty()) else { return items.join(&self.comma) };
        let [inner, outer] = [depth + 1, depth].map(|depth| format!("\n{}", indent.repeat(depth)));
        format!("{inner}{}{outer}", items.join(&format!("{}{inner}", self.comma)))
    }

    fn quoted(&self, text: &str) -> String {
        let quoted = serde_json::Value::from(text).to_string();
        let escaped = |unit: u16| if unit < 0x7f { char::from(unit as u8).into() } else { format!("\\u{unit:04x}") };
        if self.is_ascii { quoted.encode_utf16().map(escaped).collect() } else { quoted }
    }
}
