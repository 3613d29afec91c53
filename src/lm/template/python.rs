//! Where Jinja in Python behaves otherwise than MiniJinja does.

use super::methods;
use minijinja::value::{Kwargs, Rest, ValueKind, ValueOrKwargs, from_args};
use minijinja::{Environment, Error, ErrorKind, State, Value, filters};

/// All the arguments of a call, by position and by name.
pub type Arguments = Rest<ValueOrKwargs>;

pub fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

pub fn values(arguments: Arguments) -> Vec<Value> {
    arguments.0.into_iter().map(ValueOrKwargs::into_value).collect()
}

/// The parameters called `names`, which may be given by position or by name. One that is not given is none.
pub fn bind<const N: usize>(arguments: &[Value], names: [&str; N]) -> Result<[Value; N], Error> {
    let (positional, named): (&[Value], Kwargs) = from_args(arguments)?;
    if positional.len() > N {
        return Err(ErrorKind::TooManyArguments.into());
    }
    let mut positional = positional.iter().cloned();
    let bound = names.map(|name| positional.next().or_else(|| named.get(name).ok()).unwrap_or(Value::from(())));
    named.assert_all_used().map(|()| bound)
}

/// The arguments for a filter that takes them only by name.
fn named<const N: usize>(arguments: Arguments, names: [&str; N]) -> Result<Kwargs, Error> {
    Ok(names.into_iter().zip(bind(&values(arguments), names)?).filter(|pair| !pair.1.is_none()).collect())
}

/// A float as Python writes it.
pub fn float_text(x: f64) -> String {
    // Rust changes to an exponent at the same sizes, and writes it without a sign or a leading zero.
    let text = format!("{x:?}").to_lowercase();
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}

pub fn as_float(value: &Value) -> Option<f64> {
    f64::try_from(value.clone()).ok().filter(|_| value.is_number() && !value.is_integer())
}

fn trimmed(value: &Value) -> Value {
    value.as_str().map_or_else(|| value.clone(), |text| text.trim().into())
}

fn escape(value: &Value) -> Value {
    let entities = [("&", "&amp;"), ("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;")];
    Value::from_safe_string(entities.iter().fold(value.to_string(), |text, (from, to)| text.replace(from, to)))
}

fn indent(state: &State, value: &Value, arguments: Arguments) -> Result<String, Error> {
    let [width, first, blank] = bind(&values(arguments), ["width", "first", "blank"])?;
    let (text, spaces) = (format!("{value}\n"), width.as_usize().unwrap_or(4));
    let lines = methods::lines(&text, false);
    state.consume_fuel(lines.len().saturating_mul(width.len().unwrap_or(spaces)) as u64 / 64)?;
    let margin = width.as_str().map_or_else(|| " ".repeat(spaces), str::to_owned);
    let indented = lines.into_iter().enumerate().map(|(number, line)| {
        let has_margin = if number == 0 { first.is_true() } else { blank.is_true() || !line.is_empty() };
        if has_margin { format!("{margin}{line}") } else { line.to_owned() }
    });
    Ok(Vec::from_iter(indented).join("\n"))
}

fn add_filters(jinja: &mut Environment) {
    for name in ["default", "d"] {
        jinja.add_filter(name, |value: &Value, arguments: Arguments| {
            let is_bare = arguments.is_empty();
            let [default, boolean] = bind(&values(arguments), ["default_value", "boolean"])?;
            let is_replaced = value.is_undefined() || boolean.is_true() && !value.is_true();
            Ok::<_, Error>(if !is_replaced {
                value.clone()
            } else if is_bare {
                "".into()
            } else {
                default
            })
        });
    }
    jinja.add_filter(
        "int",
        |state: &State, value: &Value, default: Option<Value>, base: Option<u32>, named: Kwargs| {
            let default = default.or_else(|| (!named.has("default")).then(|| 0.into()));
            filters::int(state, &trimmed(value), default, base, named)
        },
    );
    jinja.add_filter("float", |state: &State, value: &Value, default: Option<Value>, named: Kwargs| {
        let default = default.or_else(|| (!named.has("default")).then(|| 0.0.into()));
        filters::float(state, &trimmed(value), default, named)
    });
    for (filter, method) in [("trim", "strip"), ("center", "center")] {
        jinja.add_filter(filter, move |state: &mut State, value: &Value, arguments: Arguments| {
            methods::call(state, &value.to_string().into(), method, &values(arguments))
        });
    }
    jinja.add_filter("string", |value: &Value| as_float(value).map_or_else(|| value.to_string(), float_text));
    jinja.add_filter("indent", indent);
    jinja.add_filter("truncate", |state: &mut State, value: &Value, arguments: Arguments| {
        minijinja_contrib::filters::truncate(state, value, named(arguments, ["length", "killwords", "end", "leeway"])?)
    });
    jinja.add_filter("wordwrap", |value: &Value, arguments: Arguments| {
        let names = ["width", "break_long_words", "wrapstring", "break_on_hyphens"];
        minijinja_contrib::filters::wordwrap(value, named(arguments, names)?)
    });
    jinja.add_filter("forceescape", escape);
    for name in ["escape", "e"] {
        jinja.add_filter(name, |value: &Value| if value.is_safe() { value.clone() } else { escape(value) });
    }
}

/// Gives `jinja` Python's methods, and Jinja's filters, tests and functions.
pub fn imitate(jinja: &mut Environment) {
    use ValueKind::{Bytes, Iterable, Map, Plain, Seq, String, Undefined};
    minijinja_contrib::add_to_environment(jinja);
    add_filters(jinja);
    jinja.set_unknown_method_callback(methods::call);
    jinja.add_function("cycler", |items: Rest<Value>| minijinja_contrib::globals::cycler(items.0));
    jinja.add_test("sequence", |value: &Value| {
        matches!(value.kind(), Undefined | String | Bytes | Seq | Map | Iterable)
    });
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("callable", |value: &Value| value.kind() == Plain);
    jinja.set_formatter(|out, state, value| {
        let float = as_float(value).map(|x| Value::from(float_text(x)));
        minijinja::escape_formatter(out, state, float.as_ref().unwrap_or(value))
    });
}
