//! Turns files of `shaders/` into plain WGSL.

use super::constants::{Constant, evaluate};
use super::files::file;
use super::tokens::{File, Token, take_bracket, take_item, take_until};
use super::{Meaning, Module};
use rustc_hash::FxHashMap;
use std::fmt::Write;
use std::rc::Rc;

/// The hand-written part of one shader.
#[derive(Default)]
pub struct Specializer {
    pub text: String,
    /// Whether each index into workgroup memory is checked, and each exit reports, as in `shaders/guards.wgsl`.
    is_guarded: bool,
    /// Workgroup variables have no prefix, and are declared only once. An array has its length here.
    workgroup: FxHashMap<&'static str, Option<u32>>,
}

/// One file on its way into the shader.
struct Pass<'a> {
    shader: &'a mut Specializer,
    module: &'a Module,
    file: &'static File,
    /// What the file has given a meaning to, innermost last.
    names: Vec<(&'static str, Meaning)>,
    is_in_main: bool,
}

impl Specializer {
    pub fn new(is_guarded: bool) -> Self {
        Self { is_guarded, ..Self::default() }
    }

    /// Adds the `files` with the parameters of `module`, which then also has all that they declare.
    pub fn add(&mut self, module: Module, files: &[&str]) -> Rc<Module> {
        self.add_files(module, files.iter().map(|name| file(name)))
    }

    fn add_files(&mut self, mut module: Module, files: impl Iterator<Item = &'static File> + Clone) -> Rc<Module> {
        files.clone().for_each(|file| module.declare(file));
        for file in files {
            let mut pass = Pass { shader: self, module: &module, file, names: Vec::new(), is_in_main: false };
            pass.write(&file.tokens);
            let names = pass.names;
            module.names.extend(names);
            self.text.push('\n');
        }
        module.into()
    }
}

impl Module {
    /// Gives the prefix to each function and struct of `file`, which may be used before they are declared.
    fn declare(&mut self, file: &'static File) {
        for pair in
            file.tokens.windows(2).filter(|pair| matches!(pair[0].text, "fn" | "struct") && pair[1].text != "main")
        {
            self.names.insert(pair[1].text, Meaning::Text(self.function(pair[1].text).into()));
        }
    }
}

impl Pass<'_> {
    /// A mistake in one of our own files.
    fn fail(&self, at: &Token, cause: &str) -> ! {
        panic!("shaders/{}.wgsl:{}: `{}` {cause}", self.file.name, at.line, at.text)
    }

    fn meaning(&self, name: &str) -> Option<&Meaning> {
        self.names
            .iter()
            .rev()
            .find(|known| known.0 == name)
            .map(|known| &known.1)
            .or_else(|| self.module.names.get(name))
    }

    /// Takes a name off the start of `tokens`, with the module that it is in, and says what it means.
    fn take_name(&self, tokens: &mut &[Token]) -> Option<Meaning> {
        let first = &tokens[0];
        *tokens = &tokens[1..];
        let (module, is_size) = match (first.text, self.meaning(first.text)) {
            ("size" | "fused", _) if tokens[0].text == "::" => (self.module, first.text == "size"),
            (_, Some(Meaning::Modules(modules))) if matches!(tokens[0].text, "::" | "[") => {
                let number = if tokens[0].text == "[" { self.number(take_bracket(tokens)) } else { 0 };
                (&*modules[number as usize], false)
            }
            (_, meaning) => return meaning.cloned(),
        };
        let name = &tokens[1];
        *tokens = &tokens[2..];
        Some(match is_size {
            true => Meaning::Text(
                module.sizes.get(name.text).unwrap_or_else(|| self.fail(name, "is no size")).as_str().into(),
            ),
            false => {
                module.names.get(name.text).cloned().unwrap_or_else(|| Meaning::Text(module.function(name.text).into()))
            }
        })
    }

    fn try_constant(&self, tokens: &[Token]) -> Option<Constant> {
        evaluate(tokens, &|tokens| {
            if let Meaning::Constant(value) = self.take_name(tokens)? { Some(value) } else { None }
        })
    }

    fn constant(&self, tokens: &[Token]) -> Constant {
        self.try_constant(tokens).unwrap_or_else(|| self.fail(&tokens[0], "does not start a constant"))
    }

    fn number(&self, tokens: &[Token]) -> u32 {
        self.constant(tokens).number().unwrap_or_else(|| self.fail(&tokens[0], "does not start a number"))
    }

    fn put(&mut self, text: impl std::fmt::Display) {
        write!(self.shader.text, "{text}").expect("a string takes anything");
    }

    /// Notes that the shader has what starts at `token`, so that a test can list what no shader had.
    fn mark(&mut self, token: &Token) {
        self.put(format_args!("{}/*{}:{}*/", token.space, self.file.name, token.line));
    }

    /// What `tokens` come to, as text by itself.
    fn text_of(&mut self, tokens: &'static [Token]) -> String {
        let start = self.shader.text.len();
        self.write(tokens);
        self.shader.text.split_off(start).trim().to_owned()
    }

    fn write(&mut self, mut tokens: &'static [Token]) {
        while let Some((first, rest)) = tokens.split_first() {
            match (first.text, rest.first().map(|second| second.text)) {
                ("@if", _) => self.conditional(&mut tokens),
                ("@unroll", Some("for")) => self.unrolled_loop(&mut tokens),
                ("@unroll", _) => self.unrolled_array(take_until(&mut tokens, ";")),
                ("const" | "alias", _) => self.definition(take_until(&mut tokens, ";")),
                ("var", Some("<")) if rest[1].text == "workgroup" => {
                    self.workgroup_variable(take_until(&mut tokens, ";"))
                }
                ("fn", Some("main")) if !self.is_in_main => self.entry_point(take_item(&mut tokens)),
                ("{", _) => {
                    self.put(format_args!("{}{{", first.space));
                    self.scoped(take_bracket(&mut tokens), None);
                    self.put(format_args!("{}}}", rest[first.length - 1].space));
                }
                // A field has no meaning of its own.
                (".", Some(field)) => {
                    self.put(format_args!("{}.{field}", first.space));
                    tokens = &rest[1..];
                }
                ("return", _) if self.is_in_main && self.shader.is_guarded => {
                    self.put(format_args!("{}report(); return", first.space));
                    tokens = rest;
                }
                _ => self.token(&mut tokens),
            }
        }
    }

    /// Writes `tokens`, whose names end with them, given a `counter`.
    fn scoped(&mut self, tokens: &'static [Token], counter: Option<(&'static str, Meaning)>) {
        let outside = self.names.len();
        self.names.extend(counter);
        self.write(tokens);
        self.names.truncate(outside);
    }

    fn token(&mut self, tokens: &mut &'static [Token]) {
        let (first, rest) = (&tokens[0], &tokens[1..]);
        self.shader.text.push_str(first.space);
        let is_name = first.text.starts_with(|c: char| c.is_ascii_alphabetic());
        let meaning = if is_name { self.take_name(tokens) } else { None };
        match meaning {
            Some(Meaning::Constant(value)) => self.put(value),
            Some(Meaning::Text(text)) => self.shader.text.push_str(&text),
            Some(Meaning::Unrolled(indices)) => {
                self.shader.text.push_str(first.text);
                for _ in 0..indices {
                    let index = self.number(take_bracket(tokens));
                    self.put(format_args!("_{index}"));
                }
            }
            Some(Meaning::Modules(_)) | None => {
                self.shader.text.push_str(first.text);
                *tokens = rest;
                if let (true, Some(&Some(len))) =
                    (is_name && self.shader.is_guarded, self.shader.workgroup.get(first.text))
                {
                    let index = self.text_of(take_bracket(tokens));
                    self.put(format_args!("[guarded({index}, 0u, {len}u)]"));
                }
            }
        }
    }

    fn conditional(&mut self, tokens: &mut &'static [Token]) {
        let start = &tokens[0];
        *tokens = &tokens[1..];
        let holds = self.constant(take_bracket(tokens)) == Constant::Flag(true);
        let mut chosen = Some((start, take_item(tokens))).filter(|_| holds);
        if let [otherwise @ Token { text: "@else", .. }, rest @ ..] = *tokens {
            *tokens = rest;
            chosen = chosen.or(Some((otherwise, take_item(tokens))));
        }
        if let Some((start, item)) = chosen {
            self.mark(start);
            self.write(item);
        }
    }

    fn unrolled_loop(&mut self, tokens: &mut &'static [Token]) {
        let start = &tokens[0];
        *tokens = &tokens[2..];
        let (mut header, body) = (take_bracket(tokens), take_bracket(tokens));
        let ([_var, counter, _equals, first @ ..], condition, [_counter, operator, step @ ..]) =
            (take_until(&mut header, ";"), take_until(&mut header, ";"), header)
        else {
            self.fail(start, "needs `for (var i = FIRST; CONDITION; i += STEP)`")
        };
        let step = if step.is_empty() { Constant::Number(1) } else { self.constant(step) };
        let mut value = self.constant(first);
        loop {
            let named = (counter.text, Meaning::Constant(value));
            self.names.push(named.clone());
            let goes_on = self.constant(condition) == Constant::Flag(true);
            self.names.pop();
            if !goes_on {
                return;
            }
            self.mark(start);
            let braces = if body[0].text == "case" { ["", ""] } else { [" {", " }"] };
            self.put(braces[0]);
            self.scoped(body, Some(named));
            self.put(braces[1]);
            value = value.combined(&operator.text[..1], step).unwrap_or_else(|| self.fail(operator, "overflows"));
        }
    }

    fn unrolled_array(&mut self, declaration: &'static [Token]) {
        let [start, _var, name, _colon, ty @ ..] = declaration else { self.fail(&declaration[0], "needs a variable") };
        let (mut ty, mut names, mut indices) = (ty, vec![name.text.to_owned()], 0);
        while let Some((element, len)) = array_parts(ty) {
            let len = self.number(len);
            names = names.iter().flat_map(|name| (0..len).map(move |index| format!("{name}_{index}"))).collect();
            (ty, indices) = (element, indices + 1);
        }
        let ty = self.text_of(ty);
        self.put(start.space);
        names.iter().for_each(|name| self.put(format_args!("var {name}: {ty}; ")));
        self.names.push((name.text, Meaning::Unrolled(indices)));
    }

    /// A `const` or an `alias` is replaced wherever it is used. naga would give an alias of an array a type of its own.
    fn definition(&mut self, declaration: &'static [Token]) {
        let [_keyword, name, _equals, value @ ..] = declaration else { self.fail(&declaration[0], "needs a value") };
        let meaning =
            self.try_constant(value).map_or_else(|| Meaning::Text(self.text_of(value).into()), Meaning::Constant);
        self.names.push((name.text, meaning));
    }

    fn workgroup_variable(&mut self, declaration: &'static [Token]) {
        let [_var, _, _, _, name, _colon, ty @ ..] = declaration else { self.fail(&declaration[0], "needs a type") };
        let len = array_parts(ty).map(|(_, len)| self.number(len));
        if self.shader.workgroup.insert(name.text, len).is_none() {
            let ty = match array_parts(ty).zip(len) {
                Some(((element, _), len)) => format!("array<{}, {len}>", self.text_of(element)),
                None => self.text_of(ty),
            };
            self.put(format_args!("\nvar<workgroup> {}: {ty};", name.text));
        }
    }

    fn entry_point(&mut self, function: &'static [Token]) {
        self.is_in_main = true;
        self.write(function);
        self.is_in_main = false;
        if self.shader.is_guarded {
            self.shader.text.insert_str(self.shader.text.len() - 1, "    report();\n");
        }
    }
}

/// The element and the length of the type `array<ELEMENT, LENGTH>`.
fn array_parts(ty: &[Token]) -> Option<(&[Token], &[Token])> {
    let [Token { text: "array", .. }, _open, inside @ .., _close] = ty else { return None };
    let (mut rest, mut len) = (inside, inside);
    while !rest.is_empty() {
        len = take_until(&mut rest, ",");
    }
    Some((&inside[..inside.len() - len.len() - 1], len))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What `source` comes to, without its marks and its layout.
    fn specialized(module: Module, source: &'static str) -> (String, Rc<Module>) {
        let (mut shader, file) = (Specializer::default(), Box::leak(Box::new(File::new("test", source))));
        let module = shader.add_files(module, [&*file].into_iter());
        let unmarked = String::from_iter(shader.text.split("/*").map(|piece| piece.split("*/").last().unwrap()));
        (Vec::from_iter(unmarked.split_whitespace()).join(" "), module)
    }

    #[test]
    fn conditions_and_loops_are_resolved_and_names_get_their_prefix() {
        let source = "const LAST = COUNT - 1u;
            fn sum() -> f32 {
                @unroll var terms: array<f32, COUNT>;
                @unroll for (var i = 0u; i < COUNT; i++) { terms[i] = fused::load(size::first + i); }
                @if(LAST == 0u) return terms[0]; @else @if(ADDS) return terms[0] + terms[LAST]; @else return 0.0;
            }";
        let module = Module::new("a").numbers([("COUNT", 2)]).flags([("ADDS", true)]).sizes([("first", "n")]);
        let (text, module) = specialized(module, source);
        let loads = "{ terms_0 = a_load(n + 0u); } { terms_1 = a_load(n + 1u); }";
        assert_eq!(
            text,
            format!("fn a_sum() -> f32 {{ var terms_0: f32; var terms_1: f32; {loads} return terms_0 + terms_1; }}")
        );
        let user = Module::new("b").import("other", &[module]);
        assert_eq!(specialized(user, "fn f() { other::sum()[other[0]::LAST]; }").0, "fn b_f() { a_sum()[1u]; }");
    }

    #[test]
    #[should_panic = "shaders/test.wgsl:2: `MISSING` does not start a constant"]
    fn a_mistake_in_a_file_is_located() {
        specialized(Module::new("a"), "fn f() {\n@if(MISSING) return; }");
    }
}
