//! The names of a checkpoint's shards.

/// The number of a shard and how many there are, if `name` is like `model-00001-of-00002.safetensors`.
pub fn shard_number(name: &str) -> Option<(usize, usize)> {
    let (number, count) = name.strip_prefix("model-")?.strip_suffix(".safetensors")?.split_once("-of-")?;
    number.parse().ok().zip(count.parse().ok())
}

pub fn shard_name(number: usize, count: usize) -> String {
    if count == 1 { "model.safetensors".into() } else { format!("model-{number:05}-of-{count:05}.safetensors") }
}

pub fn is_shard(name: &str) -> bool {
    name == shard_name(1, 1) || shard_number(name).is_some()
}
