//! What a guarded device adds to a template: a check on each index into workgroup memory, and a report at each exit.
//!
//! `shaders/bindings.wgsl` has both functions, and guards the buffers.

pub fn guarded(source: &str) -> String {
    let declared = source.lines().filter_map(|line| {
        let (name, ty) = line.strip_prefix("var<workgroup> ")?.split_once(": array<")?;
        Some((name, ty.rsplit_once(", ")?.1.strip_suffix(">;")?))
    });
    let source = declared.fold(source.to_owned(), |source, (name, len)| with_checks(&source, name, len));
    let (before, main) = source.rsplit_once("fn main(").expect("the entry point comes last");
    let body = main.trim_end().strip_suffix('}').expect("it ends the template");
    format!("{before}fn main({}    report();\n}}\n", body.replace("return;", "report(); return;"))
}

/// Puts `guarded` around each index into the array `name`.
fn with_checks(source: &str, name: &str, len: &str) -> String {
    let (mut text, mut is_checked) = (String::new(), Vec::new());
    for piece in source.split_inclusive(['[', ']']) {
        if let Some(before) = piece.strip_suffix('[') {
            let is_ours = before.rsplit(|c: char| !c.is_alphanumeric() && c != '_').next() == Some(name);
            text.extend([piece, if is_ours { "guarded(" } else { "" }]);
            is_checked.push(is_ours);
        } else if piece.ends_with(']') && is_checked.pop() == Some(true) {
            text += &format!("{}, 0u, {len}u)]", &piece[..piece.len() - 1]);
        } else {
            text += piece;
        }
    }
    text
}

#[cfg(test)]
mod tests {
    #[test]
    fn indices_into_workgroup_arrays_and_exits_are_found() {
        let source = "var<workgroup> a: array<vec4<f16>, 8>;\nfn main() { if a[b[0]] { return; } aa[1] = a[a[2]]; }\n";
        let main = "fn main() { if a[guarded(b[0], 0u, 8u)] { report(); return; } \
            aa[1] = a[guarded(a[guarded(2, 0u, 8u)], 0u, 8u)];     report();\n}\n";
        assert_eq!(super::guarded(source).split_once('\n').unwrap().1, main);
    }
}
