//! Working out constant expressions of u32 and bool, as WGSL would.

use super::tokens::{Token, take_bracket, take_until};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Constant {
    Number(u32),
    Flag(bool),
}

impl fmt::Display for Constant {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}u"),
            Self::Flag(flag) => write!(f, "{flag}"),
        }
    }
}

impl Constant {
    pub fn number(self) -> Option<u32> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }

    /// It is none if the types do not fit the operator, or the result overflows.
    pub fn combined(self, operator: &str, other: Self) -> Option<Self> {
        use Constant::{Flag, Number};
        Some(match (self, operator, other) {
            (a, "==", b) => Flag(a == b),
            (a, "!=", b) => Flag(a != b),
            (Flag(a), "&&", Flag(b)) => Flag(a && b),
            (Flag(a), "||", Flag(b)) => Flag(a || b),
            (Number(a), "<", Number(b)) => Flag(a < b),
            (Number(a), "<=", Number(b)) => Flag(a <= b),
            (Number(a), ">", Number(b)) => Flag(a > b),
            (Number(a), ">=", Number(b)) => Flag(a >= b),
            (Number(a), "+", Number(b)) => Number(a.checked_add(b)?),
            (Number(a), "-", Number(b)) => Number(a.checked_sub(b)?),
            (Number(a), "*", Number(b)) => Number(a.checked_mul(b)?),
            (Number(a), "/", Number(b)) => Number(a.checked_div(b)?),
            (Number(a), "%", Number(b)) => Number(a.checked_rem(b)?),
            (Number(a), "<<", Number(b)) => Number(a.checked_shl(b)?),
            (Number(a), ">>", Number(b)) => Number(a.checked_shr(b)?),
            _ => return None,
        })
    }
}

/// Takes the name of a constant off the start of some tokens, and gives its value.
pub type Lookup<'a> = &'a dyn Fn(&mut &[Token]) -> Option<Constant>;

/// The value of `tokens`, if they are all one constant expression.
pub fn evaluate(mut tokens: &[Token], lookup: Lookup) -> Option<Constant> {
    binding_at_least(0, &mut tokens, lookup).filter(|_| tokens.is_empty())
}

/// How tightly an operator binds.
fn strength(operator: &str) -> Option<usize> {
    let levels: [&[&str]; 6] =
        [&["||"], &["&&"], &["==", "!=", "<", "<=", ">", ">="], &["<<", ">>"], &["+", "-"], &["*", "/", "%"]];
    levels.iter().position(|level| level.contains(&operator))
}

fn binding_at_least(least: usize, tokens: &mut &[Token], lookup: Lookup) -> Option<Constant> {
    let mut value = operand(tokens, lookup)?;
    while let Some((operator, rest)) = tokens.split_first()
        && let Some(strength) = strength(operator.text).filter(|&strength| strength >= least)
    {
        *tokens = rest;
        value = value.combined(operator.text, binding_at_least(strength + 1, tokens, lookup)?)?;
    }
    Some(value)
}

fn operand(tokens: &mut &[Token], lookup: Lookup) -> Option<Constant> {
    let (first, rest) = tokens.split_first()?;
    match first.text {
        "(" => evaluate(take_bracket(tokens), lookup),
        "!" => {
            *tokens = rest;
            operand(tokens, lookup)?.combined("==", Constant::Flag(false))
        }
        function @ ("min" | "max" | "select") => {
            *tokens = rest;
            let mut arguments = take_bracket(tokens);
            let [a, b, condition] = [(); 3].map(|()| evaluate(take_until(&mut arguments, ","), lookup));
            let takes_b = match function {
                "select" => condition?,
                _ => b?.combined(if function == "min" { "<" } else { ">" }, a?)?,
            };
            if takes_b == Constant::Flag(true) { b } else { a }
        }
        number if number.starts_with(|c: char| c.is_ascii_digit()) => {
            *tokens = rest;
            let digits = number.trim_end_matches('u');
            digits
                .strip_prefix("0x")
                .map_or(digits.parse(), |hex| u32::from_str_radix(hex, 16))
                .ok()
                .map(Constant::Number)
        }
        _ => lookup(tokens),
    }
}
