//! The frequencies of rotary positions, from the settings of `config.json`.

use super::settings::{Parsed, first, number, require};
use serde_json::{Value, json};

/// The settings that count. As in transformers, the older `rope_scaling` replaces `rope_parameters` unless it is empty.
pub fn settings(config: &Value) -> &Value {
    let older = &config["rope_scaling"];
    if older.is_null() || *older == json!({}) { &config["rope_parameters"] } else { older }
}

/// Radians for each position, for each pair of features.
pub fn frequencies(config: &Value, head_dim: usize, context: usize) -> Parsed<Vec<f32>> {
    let rope = settings(config);
    // Nested settings are for different kinds of layer.
    if !rope.is_null() && rope.as_object().is_none_or(|rope| rope.values().any(Value::is_object)) {
        return Err(format!("the rope settings {rope} are not supported"));
    }
    for place in [config, rope] {
        require("partial_rotary_factor", &place["partial_rotary_factor"], &[json!(1)])?;
    }
    let base = number(rope, "rope_theta", Some(number(config, "rope_theta", Some(10_000.0))?))?;
    let plain = (0..head_dim / 2).map(|pair| base.powf(-2.0 * pair as f64 / head_dim as f64));
    let kind = first(rope, &["rope_type", "type"]);
    let slowing: Box<dyn Fn(f64) -> f64> = match kind.as_str().map_or_else(|| kind.to_string(), str::to_owned).as_str()
    {
        "null" | "default" | "none" => Box::new(|_| 1.0),
        "linear" => Box::new(number(rope, "factor", None).map(|factor| move |_| 1.0 / factor)?),
        "llama3" => {
            let [factor, low, high] =
                ["factor", "low_freq_factor", "high_freq_factor"].map(|key| number(rope, key, None));
            let (factor, low, high) = (factor?, low?, high?);
            let key = "original_max_position_embeddings";
            let original = number(config, key, Some(number(rope, key, Some(context as f64))?))?;
            // Pairs that turn seldom within the original context are slowed, and those that turn often are not.
            Box::new(move |frequency| {
                let turns = original * frequency / std::f64::consts::TAU;
                let kept = if turns <= low { 0.0 } else { ((turns - low) / (high - low).max(0.0)).min(1.0) };
                kept + (1.0 - kept) / factor
            })
        }
        other => return Err(format!("the rope type {other} is not supported")),
    };
    Ok(plain.map(|frequency| (frequency * slowing(frequency)) as f32).collect())
}
