//! JAX's random streams.

use crate::Reference;
use crate::common::*;
use lazuli::random::Key;
use lazuli::{Array, stack};

#[test]
fn keys_on_the_host_and_on_the_gpu_give_jax_streams() {
    let file = Reference::open("random_jax");
    let numbers = |name| file.get(name).to_vec::<u32>().unwrap();
    let on_host: Vec<Key> = numbers("seeds").into_iter().map(|seed| Key::new(gpu(), seed.into())).collect();
    let on_gpu = Key::from_data(&file.get("key"));
    let check = |name: &str, tolerance: f64, draw: &dyn Fn(&Key) -> Array| {
        file.absolute(name, &stack(&on_host.iter().map(draw).collect::<Vec<_>>(), 0), tolerance);
        file.absolute(name, &draw(&on_gpu), tolerance);
    };

    check("key", 0.0, &Key::data);
    check("split2", 0.0, &|key| stack(&key.split::<2>().map(|key| key.data()), -2));
    check("split5", 0.0, &|key| key.split_n(5).data());
    check("fold_in", 0.0, &|key| key.fold_in(file.get("fold_data")).data());
    check("fold_in", 0.0, &|key| {
        stack(&numbers("fold_data").into_iter().map(|data| key.fold_in(data).data()).collect::<Vec<_>>(), -2)
    });
    for size in ["1", "7", "3x4", "long"] {
        let shape = file.get(&format!("bits.{size}")).shape()[1..].to_vec();
        check(&format!("bits.{size}"), 0.0, &|key| key.bits(&shape));
        check(&format!("uniform.{size}"), 0.0, &|key| key.uniform(&shape));
        check(&format!("normal.{size}"), 2e-4, &|key| key.normal(&shape));
    }
}
