//! Cutting a file of WGSL into tokens.

const PAIRS: [&str; 13] = ["::", "<=", ">=", "==", "!=", "&&", "||", "<<", ">>", "++", "+=", "*=", "/="];

pub struct Token {
    /// The indentation if it starts a line, with the line's break. Otherwise a space or nothing.
    pub space: &'static str,
    pub text: &'static str,
    pub line: usize,
    /// For an opening bracket, how many tokens later it closes.
    pub length: usize,
}

pub struct File {
    pub name: &'static str,
    pub tokens: Vec<Token>,
}

pub fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '_'
}

/// The length of the token at the start of `text`.
fn token_len(text: &str) -> usize {
    let until = |from: usize, is_part: fn(char) -> bool| {
        text[from..].find(|c| !is_part(c)).map_or(text.len(), |len| from + len)
    };
    if text.starts_with(|c: char| c.is_ascii_digit()) {
        let len = until(0, |c| is_word(c) || c == '.');
        let has_exponent = text[..len].ends_with(if text.starts_with("0x") { 'p' } else { 'e' });
        if has_exponent { until(len + 1, is_word) } else { len }
    } else if text.starts_with(|c| is_word(c) || c == '@') {
        until(1, is_word)
    } else {
        1 + usize::from(PAIRS.iter().any(|pair| text.starts_with(pair)))
    }
}

impl File {
    /// Comments are left out.
    pub fn new(name: &'static str, source: &'static str) -> Self {
        let (mut tokens, mut open, mut at, mut line) = (Vec::<Token>::new(), Vec::new(), 0, 1);
        while at < source.len() {
            let start = source.len() - source[at..].trim_start().len();
            let (gap, rest) = (&source[at..start], &source[start..]);
            line += gap.matches('\n').count();
            if rest.is_empty() || rest.starts_with("//") {
                at = start + rest.find('\n').unwrap_or(rest.len());
                continue;
            }
            let text = &rest[..token_len(rest)];
            match text {
                "(" | "[" | "{" => open.push(tokens.len()),
                ")" | "]" | "}" => {
                    let first = open.pop().unwrap_or_else(|| panic!("shaders/{name}.wgsl:{line}: nothing is open"));
                    tokens[first].length = tokens.len() - first;
                }
                _ => {}
            }
            tokens.push(Token { space: &gap[gap.rfind('\n').unwrap_or(0)..], text, line, length: 0 });
            at = start + text.len();
        }
        Self { name, tokens }
    }
}

/// Takes a bracket off the start of `tokens`, and gives what is inside it.
pub fn take_bracket<'a>(tokens: &mut &'a [Token]) -> &'a [Token] {
    let (whole, rest) = tokens.split_at(tokens[0].length + 1);
    *tokens = rest;
    &whole[1..whole.len() - 1]
}

/// Takes what comes before the first `end` that is in no bracket off `tokens`, and that `end` too.
pub fn take_until<'a>(tokens: &mut &'a [Token], end: &str) -> &'a [Token] {
    let mut at = 0;
    while at < tokens.len() && tokens[at].text != end {
        at += 1 + tokens[at].length;
    }
    let taken = &tokens[..at];
    *tokens = tokens.get(at + 1..).unwrap_or_default();
    taken
}

/// Takes one statement or declaration off `tokens`. Of several in braces, it gives them without the braces.
pub fn take_item<'a>(tokens: &mut &'a [Token]) -> &'a [Token] {
    let all = *tokens;
    match all[0].text {
        "{" => return take_bracket(tokens),
        "@if" => {
            *tokens = &all[2 + all[1].length..];
            take_item(tokens);
        }
        _ => {
            let mut at = 0;
            while !matches!(all[at].text, ";" | "{") {
                at += 1 + all[at].length;
            }
            *tokens = &all[at + all[at].length + 1..];
        }
    }
    let goes_on_with = if all[0].text == "@if" { "@else" } else { "else" };
    if tokens.first().is_some_and(|next| next.text == goes_on_with) {
        *tokens = &tokens[1..];
        take_item(tokens);
    }
    &all[..all.len() - tokens.len()]
}
