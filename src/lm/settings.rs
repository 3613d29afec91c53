//! Reading one setting of a model from JSON. A wrong value is an error that names its key.

use serde_json::Value;

/// More than any model has. It keeps a damaged file from taking all memory.
pub const MAX_SIZE: usize = 1 << 24;

/// A setting, or what is wrong with it.
pub type Parsed<T> = Result<T, String>;

/// The value of the first of `keys` that is set.
pub fn first<'a>(json: &'a Value, keys: &[&str]) -> &'a Value {
    keys.iter().map(|&key| &json[key]).find(|value| !value.is_null()).unwrap_or(&Value::Null)
}

pub fn size(json: &Value, keys: &[&str], default: Option<usize>) -> Parsed<usize> {
    match first(json, keys) {
        Value::Null => default.ok_or_else(|| format!("it has no {}", keys[0])),
        value => {
            let size = value.as_f64().filter(|size| size.fract() == 0.0 && (1.0..=MAX_SIZE as f64).contains(size));
            size.map(|size| size as usize)
                .ok_or_else(|| format!("its {} is {value}, not a size from 1 to {MAX_SIZE}", keys[0]))
        }
    }
}

pub fn number(json: &Value, key: &str, default: Option<f64>) -> Parsed<f64> {
    let value = if json[key].is_null() { default } else { json[key].as_f64().filter(|&number| number > 0.0) };
    value.ok_or_else(|| format!("its {key} is {}, not a positive number", json[key]))
}

pub fn flag(json: &Value, key: &str) -> Parsed<bool> {
    json[key]
        .as_bool()
        .or(json[key].is_null().then_some(false))
        .ok_or_else(|| format!("its {key} is {}, not true or false", json[key]))
}

/// Refuses the setting `key` unless its `value` is absent or one of those that are `supported`.
pub fn require(key: &str, value: &Value, supported: &[Value]) -> Parsed<()> {
    let is_same = |other: &Value| value == other || value.is_number() && value.as_f64() == other.as_f64();
    if value.is_null() || supported.iter().any(is_same) {
        return Ok(());
    }
    Err(format!("the {key} {value} is not supported"))
}
