//! The tensors that transformers holds in float32 when it loads a model in a 16-bit type.
//!
//! A model lists them in `_keep_in_fp32_modules_strict`, or in `_keep_in_fp32_modules` if only
//! float16 needs the exception, or it simply creates them as float32.
//! `tests/checkpoint/test_cast.py` compares the table with the installed transformers, and names
//! each tensor on which they disagree.

use regex::RegexSet;
use serde_json::Value;

use super::StoredNames;
use crate::{Dtype, Tensor};

/// A row has three columns: the model types (a trailing `*` matches any suffix), a regex for the
/// tensors that always stay in float32, and a regex for those that stay only in a cast to float16.
///
/// As in transformers, a regex may match anywhere in a name. It lists the modules' names first, and
/// then the stored names of the same tensors, unless [`StoredNames`] knows those.
type Row = (&'static str, &'static str, &'static str);

const TABLE: &[Row] = &[
    (
        "axk1 deepseek_ocr2 deepseek_ocr2_text deepseek_v2 deepseek_v3 dots1 ernie4_5_moe \
         ernie4_5_vl_moe* exaone_moe glm4_moe glm4_moe_lite glm4v_moe* hy_v3 minicpm5_moe \
         nemotron_h solar_open unlimited_ocr unlimited_ocr_text",
        "gate.weight",
        "",
    ),
    ("axk2 deepseek_v32 glm_moe_dsa", "gate.weight", "indexer.weights_proj"),
    ("beam mimo_v2_flash", "mlp.gate.weight", ""),
    ("kolibri1 kolibri1_1 lfm2_moe", "", ""),
    ("afmoe", "", "norm"),
    ("apertus1p5", "audio_tokenizer|vision_tokenizer", ""),
    ("bailing_hybrid", "A_log|conv1d|dt_bias|gate.weight", ""),
    ("blip-2", "", "qformer|query_tokens"),
    ("clvp clvp_encoder", "rotary_pos_emb.inv_freq", ""),
    ("cohere_asr_v2", "alignment_head|aux_ctc", ""),
    (
        "deepseek_v4",
        "attn_hc|ffn_hc|hc_head|norm|position_bias|sinks",
        "compressor.(indexer.)?(gate_proj|kv_proj)|indexer.scorer.weights_proj",
    ),
    ("dots3_note dots3_note_text dots3_note_vision_encoder", "gate.weight|router_bias", ""),
    (
        "ergo",
        "residual_gate|embed_tokens|mlp.gate.linear.weight|norm|tok_embeddings|residual.scale|\
         router_bias|gate_kernel",
        "",
    ),
    (
        "esmfold2",
        "boundaries|distogram_head|fourier|norm.(bias|weight|mix|single|start)|parcae.log_delta",
        "",
    ),
    ("evolla EvollaModel", "protein_encoder.*inv_freq", ""),
    ("flint", "gate.weight|sinks", ""),
    (
        "glm5_next*",
        "A_log|conv1d|dt_bias|gate.weight|((attn|ffn)_hc|hc_(attn|ffn)).(base|scale)",
        "",
    ),
    ("gpt_oss", "", "norm"),
    ("gradium_phonon_tts pocket_tts", "freqs|(latent|emb)_(mean|std)", ""),
    ("granite_speech5*", "conv.norm", ""),
    ("hunyuan_v1_moe", "gate.wg.weight", ""),
    (
        "hy_v4 hy_v4_vl*",
        r"base|fn|\.gate.weight|k_norm|lm_head|scale|sinks|weights_proj|learnable_sink_param",
        "",
    ),
    ("inkling_*", "(attn|mlp|k|v)_sconv|gate.global_scale|mlp.gate.bias", ""),
    (
        "inkling2*",
        "(attention|final|message|mlp)_input|(forget|message)_gate_proj|mlp.gate.(weight|bias)|\
         post_(attention|mlp)_convolution|sconv.(conv1d|weight$)|attn_res|\
         (forget|gain)_weight|cross_pass.*queries",
        "message_gate.down_proj|controllers.*down_weight",
    ),
    ("instructblip instructblipvideo", "", "query_tokens"),
    ("kimi_linear", "dt_bias|gate.weight", ""),
    ("kyutai_speech_to_text", "codec_model", ""),
    ("longcat_flash", "", "classifier.weight"),
    ("mimi", "codebook.initialized", ""),
    ("mistral_large4*", r"(mlp|\d).gate.weight|rotary_emb|lerope", "indexer.weights_proj"),
    ("mt5 pop2piano t5 udop umt5", "", "wo"),
    ("muse_spark*", "mlp.gate.weight|post_(attention|feedforward)_residual_gate", ""),
    ("nemo_speechlm", "audio_tower|multi_modal_projector|perception", ""),
    ("olmo_hybrid zamba", "A_log", ""),
    ("openai_privacy_filter", "sinks", ""),
    ("qwen2_5_omni", "token2wav", ""),
    ("reformer", "position_embeddings.weights", ""),
    ("rt_detr_v2", "n_points_scale", ""),
    ("rwkv", "", "time_decay|time_first"),
    ("slanet slanext*", "structure_attention_cell|structure_generator", ""),
    ("videoprism_text_model", r"(^|text_model\.)embeddings.position_embedding", ""),
    ("voxtral voxtral_encoder", "embed_positions", ""),
    ("weathernext2", "geometry.*features", ""),
    ("xlnet", r"mask_emb|rel_attn\.([qkvor]|r_[rsw]_bias|seg_embed)$", ""),
    ("zaya", "balancing_biases", ""),
];

/// A router's bias decides which experts a token goes to, and its trained values lie closer
/// together than 16 bits can tell apart. It is kept in every model.
const ROUTER_BIAS: &str = "e_score_correction_bias|expert_bias";
const ROUTER: &str = r"(^|\.)(gate|router)\.((linear|wg|classifier)\.)?weight$";
/// The row for a checkpoint with no config. It has the names from the table that are distinctive
/// enough to match without knowing the model type.
const UNKNOWN_MODEL: Row = (
    "",
    r"(^|\.)(sinks|attn_sink|A_log|dt_bias|router_bias|balancing_biases)$",
    r"DenseReluDense\.wo\.|time_decay|time_first|query_tokens|qformer\.|indexer\.weights_proj",
);

/// For each tensor, whether the model keeps it in float32 when it is loaded as `to`.
pub(crate) fn find(to: Dtype, config: &Value, tensors: &[(String, Tensor)]) -> Vec<bool> {
    let is_kept = runs_in_float32(to, config, tensors);
    tensors.iter().map(|(name, _)| is_kept(name)).collect()
}

/// Returns a test for whether the model of `tensors`, loaded as `to`, keeps a name in float32.
pub(crate) fn runs_in_float32(
    to: Dtype,
    config: &Value,
    tensors: &[(String, Tensor)],
) -> impl Fn(&str) -> bool + use<> {
    let types = model_types(config);
    let is_listed = |pattern: &str| match pattern.strip_suffix('*') {
        Some(start) => types.iter().any(|it| it.starts_with(start)),
        None => types.contains(&pattern),
    };
    let mut rows: Vec<_> = TABLE.iter().filter(|row| row.0.split(' ').any(is_listed)).collect();
    let has = |word: &str| tensors.iter().any(|(name, _)| name.contains(word));
    // Models with their own code, such as Kimi K2, have types that the table does not know.
    let has_router = types.is_empty() && has("experts") || ROUTER_BIAS.split('|').any(has);
    let mut patterns = vec![ROUTER_BIAS];
    patterns.extend((rows.is_empty() && has_router).then_some(ROUTER));
    rows.extend(types.is_empty().then_some(&UNKNOWN_MODEL));
    for (_, always, for_float16) in rows {
        patterns.push(always);
        patterns.extend((to == Dtype::F16).then_some(for_float16));
    }
    let patterns = RegexSet::new(patterns.into_iter().filter(|it| !it.is_empty()));
    let patterns = patterns.expect("the table holds valid patterns");
    let names = StoredNames::of(config);
    move |name| {
        to.size() < Dtype::F32.size()
            && (patterns.is_match(name) || patterns.is_match(&names.memory_name(name)))
    }
}

/// The `model_type` of the config and of each nested config. Transformers combines the float32
/// lists of all these submodels.
fn model_types(config: &Value) -> Vec<&str> {
    let parts = config.as_object().into_iter().flat_map(|it| it.values()).flat_map(model_types);
    config["model_type"].as_str().filter(|it| !it.is_empty()).into_iter().chain(parts).collect()
}
