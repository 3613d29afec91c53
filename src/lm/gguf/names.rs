//! GGUF's names for tensors, and a folder's for the same.

use crate::lm::Config;

/// Names of modules or of whole tensors, outside and inside a layer.
type Names = &'static [(&'static str, &'static str)];

const COMMON: Names = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_sinks.weight", "self_attn.sinks"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_gate_up_exps", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
];

const GEMMA: Names = &[
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_exps", "experts.gate_proj"),
    ("ffn_up_exps", "experts.up_proj"),
    ("ffn_gate_up_exps", "experts.gate_up_proj"),
    ("ffn_down_exps", "experts.down_proj"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("layer_output_scale.weight", "layer_scalar"),
];

const QWEN3_5: Names = &[
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_dt.bias", "linear_attn.dt_bias"),
    ("ssm_a", "linear_attn.A_log"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

const GPT2: Names = &[
    ("position_embd", "model.wpe"),
    ("output_norm", "model.ln_f"),
    ("attn_norm", "ln_1"),
    ("attn_qkv", "attn.c_attn"),
    ("attn_output", "attn.c_proj"),
    ("ffn_norm", "ln_2"),
    ("ffn_up", "mlp.c_fc"),
    ("ffn_down", "mlp.c_proj"),
];

const POWERINFER: Names = &[
    ("fc1", "mlp.predictor_in"),
    ("fc2", "mlp.predictor_out"),
    ("ffn_gate", "mlp.gate"),
    ("ffn_up", "mlp.up"),
    ("ffn_down_t", "mlp.down"),
];

/// The name of the tensor `name` in a folder, unless it has become a setting or is not needed.
pub fn in_folder(config: &Config, name: &str) -> Option<String> {
    let (layers, own): (_, Names) = match config.family.model_type {
        "gemma3_text" | "gemma4_text" => ("model.layers", GEMMA),
        "qwen3_5_text" | "qwen3_5_moe_text" => ("model.layers", QWEN3_5),
        "gpt2" => ("model.h", GPT2),
        "gpt_oss" => ("model.layers", &[("ffn_gate_inp", "mlp.router")]),
        "phi3" => ("model.layers", &[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")]),
        "powerinfer" => ("model.layers", POWERINFER),
        _ => ("model.layers", &[]),
    };
    let (layer, rest) = match name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')) {
        // Qwen3.5's further blocks guess further tokens.
        Some((number, _)) if own == QWEN3_5 && number.parse().ok() >= config.layers().ok() => return None,
        Some((number, rest)) => (format!("{layers}.{number}."), rest),
        None if name.starts_with("rope_freqs.") || name.starts_with("rope_factors_") => return None,
        None => (String::new(), name),
    };
    let renamed = own.iter().chain(COMMON).find_map(|(theirs, ours)| {
        let part = rest.strip_prefix(theirs).filter(|part| part.is_empty() || part.starts_with('.'))?;
        Some(format!("{layer}{ours}{part}"))
    });
    Some(renamed.unwrap_or_else(|| name.to_owned()))
}
