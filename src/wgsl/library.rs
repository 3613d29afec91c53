//! The functions that every kernel may call. These are plain WGSL.
//!
//! A shader gets only those that it needs. Most need a few, and would otherwise be mostly library, which takes time to
//! compile and which wgpu keeps in memory with the pipeline.

use super::tokens::{File, is_word, take_item};
use rustc_hash::FxHashMap;
use std::collections::BTreeSet;
use std::sync::LazyLock;

const SOURCE: &str = concat!(
    include_str!("../../shaders/dtypes.wgsl"),
    include_str!("../../shaders/codes.wgsl"),
    include_str!("../../shaders/arithmetic.wgsl"),
    include_str!("../../shaders/maths.wgsl"),
    include_str!("../../shaders/special.wgsl"),
    include_str!("../../shaders/random.wgsl"),
    include_str!("../../shaders/recurrence.wgsl"),
);

/// A function, a constant or a struct.
struct Declaration {
    /// Its place in the source.
    number: usize,
    text: String,
}

static DECLARATIONS: LazyLock<FxHashMap<&str, Declaration>> = LazyLock::new(|| {
    let file = File::new("library", SOURCE);
    let (mut tokens, mut declarations) = (&file.tokens[..], FxHashMap::default());
    while !tokens.is_empty() {
        let item = take_item(&mut tokens);
        let text = item.iter().flat_map(|token| [token.space, token.text]).collect();
        // Its name comes after `fn`, `const` or `struct`.
        declarations.insert(item[1].text, Declaration { number: declarations.len(), text });
    }
    declarations
});

/// `shader`, followed by all that it needs of the library, however indirectly.
pub fn with_library(shader: &str) -> String {
    let (mut needed, mut unread) = (BTreeSet::new(), vec![shader]);
    while let Some(text) = unread.pop() {
        for Declaration { number, text } in text.split(|c| !is_word(c)).filter_map(|word| DECLARATIONS.get(word)) {
            if needed.insert((number, text.as_str())) {
                unread.push(text);
            }
        }
    }
    [shader].into_iter().chain(needed.into_iter().map(|(_, text)| text)).chain(["\n"]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shader_gets_what_it_names_and_what_that_needs_and_no_more() {
        let text = with_library("fn main() { _ = opaque(1.0); _ = not_infinity(); }");
        let declares = |name: &str| text.matches(&format!("fn {name}(")).count();
        assert_eq!(["opaque", "from_bits", "hidden_zero", "infinity"].map(declares), [1, 1, 1, 0], "{text}");
    }

    #[test]
    fn the_whole_library_is_valid_when_it_is_put_together_again() {
        let names = Vec::from_iter(DECLARATIONS.keys().copied()).join(" ");
        let start = "enable f16; struct Params { w0: vec4u } var<private> params: Params;";
        let text = with_library(&format!("{start} /* {names} */"));
        let module = naga::front::wgsl::parse_str(&text).unwrap();
        assert_eq!(module.functions.len(), SOURCE.matches("\nfn ").count());
    }
}
