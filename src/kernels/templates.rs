//! The files of `shaders/`, built into the library.

use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, UndefinedBehavior, Value};
use std::sync::LazyLock;

/// The functions that every kernel may call.
pub const LIBRARY: &str = concat!(
    include_str!("../../shaders/dtypes.wgsl"),
    include_str!("../../shaders/arithmetic.wgsl"),
    include_str!("../../shaders/maths.wgsl"),
    include_str!("../../shaders/random.wgsl"),
);

macro_rules! sources {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../../shaders/", $name)))),*] };
}

static TEMPLATES: LazyLock<Environment> = LazyLock::new(|| {
    let mut templates = Environment::new();
    templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
    templates.set_syntax(SyntaxConfig::builder().trim_blocks(true).build().expect("the delimiters are the defaults"));
    let sources = sources![
        "attention_merge.wgsl",
        "attention_split.wgsl",
        "attention_teams.wgsl",
        "attention_tiled.wgsl",
        "bindings.wgsl",
        "bytes.wgsl",
        "decode.wgsl",
        "gemm.wgsl",
        "gemm_scaling.wgsl",
        "lanes.wgsl",
        "map.wgsl",
        "matvec.wgsl",
        "matvec_few.wgsl",
        "matvec_one.wgsl",
        "merge.wgsl",
        "quantize.wgsl",
        "ranks.wgsl",
        "reduce.wgsl",
        "snippets.wgsl",
        "staging.wgsl",
        "tiles.wgsl",
        "vecmat.wgsl"
    ];
    for (name, source) in sources {
        templates.add_template(name, source).unwrap_or_else(|error| panic!("{error:#}"));
    }
    templates
});

pub fn render(name: &str, variables: Value) -> String {
    let rendered = TEMPLATES.get_template(name).and_then(|template| template.render(variables));
    rendered.unwrap_or_else(|error| panic!("{error:#}"))
}
