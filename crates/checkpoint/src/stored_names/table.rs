//! How each architecture's stored tensors differ from those of its `state_dict()`.
//!
//! `tests/checkpoint/test_stored_names.py` compares every row with the installed transformers.

use self::Rule::{Also, Cut, Experts, Join, Legacy, Move, Rename, Turned};

/// In each rule the stored side comes first. Names match as whole dotted components.
#[derive(Clone, Copy, Debug)]
pub(super) enum Rule {
    /// Replaces the start of a name. Only the longest match counts, and a name that already starts
    /// with the second side stays as it is.
    Move(&'static str, &'static str),
    /// A [`Move`] that is read, but never written.
    Also(&'static str, &'static str),
    /// Replaces components anywhere in a name. Renames apply in order, after the move.
    Rename(&'static str, &'static str),
    /// A [`Rename`] that is read, but never written.
    Legacy(&'static str, &'static str),
    /// The matrices `experts.N.PART.weight` are joined by rows, and stacked as `experts.WHOLE`.
    Experts(&'static [&'static str], &'static str),
    /// The tensors of several modules are joined by rows.
    Join(&'static [&'static str], &'static str),
    /// The tensors of one module are cut by rows into equal parts.
    Cut(&'static str, &'static [&'static str]),
    /// Stacked matrices that are stored transposed, unless this axis already has the hidden size.
    Turned(&'static str, usize),
}

/// The model types, and their rules in groups.
type Row = (&'static str, &'static [&'static [Rule]]);

const EXPERTS: &[Rule] =
    &[Experts(&["gate_proj", "up_proj"], "gate_up_proj"), Experts(&["down_proj"], "down_proj")];
const NUMBERED_EXPERTS: &[Rule] =
    &[Experts(&["w1", "w3"], "gate_up_proj"), Experts(&["w2"], "down_proj")];
const SPARSE_BLOCK: &[Rule] = &[Rename("block_sparse_moe", "mlp")];
/// A text model that is loaded from the folder of its vision-language model.
const TEXT_OF_VISION: &[Rule] = &[Also("model.language_model", "model")];
const LANGUAGE_MODEL: &[Rule] = &[
    Move("language_model.lm_head", "lm_head"),
    Move("language_model.model", "model.language_model"),
    Also("language_model", "model.language_model"),
    Also("language_model.model.model", "model.language_model"),
    Also("model.language_model.model", "model.language_model"),
];
const PROJECTOR: &[Rule] = &[Move("multi_modal_projector", "model.multi_modal_projector")];
const VISION_TOWER: &[Rule] = &[
    Move("vision_tower", "model.vision_tower"),
    Also("vision_tower.vision_model", "model.vision_tower"),
    Also("model.vision_tower.vision_model", "model.vision_tower"),
];
const DELTA_ATTENTION: &[Rule] = &[
    Rename("self_attn.f_a_proj", "self_attn.forget_gate.f_a_proj"),
    Rename("self_attn.f_b_proj", "self_attn.forget_gate.f_b_proj"),
    Rename("self_attn.dt_bias", "self_attn.forget_gate.dt_bias"),
    Rename("self_attn.A_log", "self_attn.forget_gate.A_log"),
    Join(&["self_attn.q_conv1d", "self_attn.k_conv1d", "self_attn.v_conv1d"], "self_attn.conv1d"),
];
const HYPER_CONNECTIONS: &[Rule] = &[
    Rename("hc_attn_fn", "attn_hc.fn"),
    Rename("hc_attn_base", "attn_hc.base"),
    Rename("hc_attn_scale", "attn_hc.scale"),
    Rename("hc_ffn_fn", "ffn_hc.fn"),
    Rename("hc_ffn_base", "ffn_hc.base"),
    Rename("hc_ffn_scale", "ffn_hc.scale"),
];
const QKV: &[&str] = &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"];
const FLASH_BERT: &[Rule] = &[
    Rename("encoder.layers", "layers"),
    Rename("emb_ln", "embeddings.LayerNorm"),
    Rename("norm1", "post_attention_layernorm"),
    Rename("norm2", "post_mlp_layernorm"),
];
const ROUTER_BIAS: &str = "mlp.gate.e_score_correction_bias";

#[rustfmt::skip]
pub(super) const TABLE: &[Row] = &[
    // Mixtures of experts.
    (
        "afmoe beam cohere2_moe deepseek_v2 deepseek_v3 deepseek_v32 dots1 flex_olmo glm4_moe \
         glm4_moe_lite glm4v_moe glm_moe_dsa hunyuan_v1_moe jamba longcat_flash mellum olmoe \
         qwen2_moe qwen3_moe qwen3_next solar_open",
        &[EXPERTS],
    ),
    ("qwen3_5_moe_text qwen4_moe_text", &[TEXT_OF_VISION, EXPERTS]),
    ("minimax minimax_m2 mixtral", &[SPARSE_BLOCK, NUMBERED_EXPERTS]),
    ("lfm2_moe", &[NUMBERED_EXPERTS]),
    ("phimoe", &[SPARSE_BLOCK, NUMBERED_EXPERTS, &[Rename("gate.weight", "router.weight")]]),
    ("kimi_linear", &[SPARSE_BLOCK, NUMBERED_EXPERTS, DELTA_ATTENTION]),
    ("glm5_next", &[EXPERTS, DELTA_ATTENTION, HYPER_CONNECTIONS]),
    ("axk1", &[EXPERTS, &[Rename("post_mlp_layernorm", "mlp.post_mlp_layernorm")]]),
    ("axk2", &[EXPERTS, &[
        Rename("W_down", "mlp.fc1"),
        Rename("W_up", "mlp.fc2"),
        Rename("self_attn.q_b_proj", "self_attn.q_gate_proj"),
    ]]),
    ("deepseek_v4", &[NUMBERED_EXPERTS, HYPER_CONNECTIONS, &[
        Move("head", "lm_head"),
        Also("embed", "model.embed_tokens"),
        Also("layers", "model.layers"),
        Also("norm", "model.norm"),
        Also("hc_head_fn", "model.hc_head.hc_fn"),
        Also("hc_head_base", "model.hc_head.hc_base"),
        Also("hc_head_scale", "model.hc_head.hc_scale"),
        Rename("attn", "self_attn"),
        Rename("ffn", "mlp"),
        Rename("attn_norm", "input_layernorm"),
        Rename("ffn_norm", "post_attention_layernorm"),
        Rename("attn_sink", "sinks"),
        Rename("indexer.compressor", "compressor.indexer"),
        Rename("indexer.weights_proj", "compressor.indexer.scorer.weights_proj"),
        Rename("indexer.wq_b", "compressor.indexer.q_b_proj"),
        Rename("self_attn.norm", "self_attn.kv_norm"),
        Rename("compressor.norm", "compressor.kv_norm"),
        Rename("indexer.norm", "indexer.kv_norm"),
        Rename("ape", "position_bias"),
        Rename("wq_a", "q_a_proj"),
        Rename("self_attn.wq_b", "self_attn.q_b_proj"),
        Rename("wkv", "kv_proj"),
        Rename("wgate", "gate_proj"),
        Rename("wo_a", "o_a_proj"),
        Rename("wo_b", "o_b_proj"),
        Rename("q_norm", "q_a_norm"),
        Rename("gate.bias", "gate.e_score_correction_bias"),
        Rename("shared_experts.w1", "shared_experts.gate_proj"),
        Rename("shared_experts.w2", "shared_experts.down_proj"),
        Rename("shared_experts.w3", "shared_experts.up_proj"),
    ]]),
    ("ernie4_5_moe", &[EXPERTS, &[Rename("mlp.moe_statics", "mlp.gate.moe_statics")]]),
    ("exaone_moe", &[EXPERTS, &[Rename("mlp.e_score_correction_bias", ROUTER_BIAS)]]),
    ("flint", &[EXPERTS, &[Rename("self_attn.softmax_offset", "self_attn.sinks")]]),
    ("granitemoe granitemoehybrid granitemoeshared", &[&[
        Rename("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        Rename("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
        Rename("block_sparse_moe.router.layer", "block_sparse_moe.router"),
    ]]),
    ("aria_text", &[&[
        Rename("experts.fc1.weight", "experts.gate_up_proj"),
        Rename("experts.fc2.weight", "experts.down_proj"),
    ]]),
    ("hy_v3", &[EXPERTS, &[
        Rename("mlp.router.gate", "mlp.gate"),
        Rename("mlp.expert_bias", "mlp.e_score_correction_bias"),
        Rename("mlp.shared_mlp", "mlp.shared_experts"),
    ]]),
    ("kolibri1 kolibri1_1", &[EXPERTS, &[
        Rename("moe.router.expert_bias", ROUTER_BIAS),
        Rename("post_attn_norm", "post_self_attn_layernorm"),
        Rename("post_ffn_norm", "post_mlp_layernorm"),
    ]]),
    ("laguna", &[EXPERTS, &[
        Rename("mlp.experts.e_score_correction_bias", ROUTER_BIAS),
        Rename("mlp.shared_expert", "mlp.shared_experts"),
    ]]),
    ("mimo_v2_flash", &[EXPERTS, &[Rename("self_attn.attention_sink_bias", "self_attn.sinks")]]),
    ("minicpm5_moe", &[EXPERTS, &[Rename("self_attn.q_proj", "self_attn.q_gate_proj")]]),
    ("nemotron_h", &[&[
        Move("backbone", "model"),
        Experts(&["up_proj"], "up_proj"),
        Experts(&["down_proj"], "down_proj"),
    ]]),

    // Dense language models and encoders.
    ("apertus1p5_text gemma3n_text qwen3_5_text qwen4_text", &[TEXT_OF_VISION]),
    ("bert megatron-bert", &[&[
        Legacy("LayerNorm.gamma", "LayerNorm.weight"),
        Legacy("LayerNorm.beta", "LayerNorm.bias"),
    ]]),
    ("gpt_neox", &[&[Move("embed_out", "lm_head")]]),
    ("hrm_text", &[&[
        Rename("attn.o_proj", "self_attn.o_proj"),
        Cut("mlp.gate_up_proj", &["mlp.gate_proj", "mlp.up_proj"]),
        Cut(
            "attn.gqkv_proj",
            &["self_attn.gate_proj", "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        ),
    ]]),
    ("jina_embeddings_v3", &[FLASH_BERT, &[
        Rename("mixer.out_proj", "self_attn.o_proj"),
        Cut("mixer.Wqkv", QKV),
    ]]),
    ("lfm3", &[&[Rename("self_attn.gate_proj", "self_attn.g_proj")]]),
    ("nomic_bert", &[FLASH_BERT, &[
        Rename("attn.out_proj", "self_attn.o_proj"),
        Rename("fc11", "up_proj"),
        Rename("fc12", "gate_proj"),
        Rename("fc2", "down_proj"),
        Cut("attn.Wqkv", QKV),
    ]]),
    ("olmo_hybrid", &[&[
        Rename("attention_layer_norm", "input_layernorm"),
        Rename("feedforward_layer_norm", "post_attention_layernorm"),
        Join(&["q_conv1d", "k_conv1d", "v_conv1d"], "conv1d"),
    ]]),

    // Models that see or hear. Their language model also follows the row of its own type.
    (
        "aria aya_vision gemma3 got_ocr2 internvl llava mistral3 paligemma vipllava",
        &[LANGUAGE_MODEL, PROJECTOR, VISION_TOWER],
    ),
    ("llava_next llava_next_video llava_onevision", &[LANGUAGE_MODEL, PROJECTOR, VISION_TOWER, &[
        Move("image_newline", "model.image_newline"),
    ]]),
    ("audioflamingo3 glmasr musicflamingo qwen2_audio voxtral voxtral_realtime", &[
        LANGUAGE_MODEL, PROJECTOR, &[Move("audio_tower", "model.audio_tower")],
    ]),
    ("fuyu", &[LANGUAGE_MODEL, &[Move("vision_embed_tokens", "model.vision_embed_tokens")]]),
    ("gemma4_unified", &[&[
        Rename("vision_embedder.patch_ln1", "embed_vision.patch_ln1"),
        Rename("vision_embedder.patch_dense", "embed_vision.patch_dense"),
        Rename("vision_embedder.patch_ln2", "embed_vision.patch_ln2"),
        Rename("vision_embedder.pos_embedding", "embed_vision.pos_embedding"),
        Rename("vision_embedder.pos_norm", "embed_vision.pos_norm"),
        Rename(
            "embed_vision.embedding_projection",
            "embed_vision.multimodal_embedder.embedding_projection",
        ),
    ]]),
    ("granite_speech granite_speech_plus", &[LANGUAGE_MODEL, &[
        Move("encoder", "model.encoder"),
        Move("projector", "model.projector"),
    ]]),
    ("mllama", &[LANGUAGE_MODEL, PROJECTOR, &[Move("vision_model", "model.vision_model")]]),
    ("paddleocr_vl", &[&[
        Move("mlp_AR", "model.projector"),
        Move("visual", "model.visual"),
        Move("model", "model.language_model"),
    ]]),
    ("qwen2_5_vl qwen2_vl", &[&[
        Move("visual", "model.visual"),
        Move("model", "model.language_model"),
    ]]),
    ("qwen3_vl_moe", &[&[Turned("experts.gate_up_proj", 2), Turned("experts.down_proj", 1)]]),
    ("video_llava", &[LANGUAGE_MODEL, PROJECTOR, &[
        Move("image_tower", "model.image_tower"),
        Move("video_tower", "model.video_tower"),
        Also("image_tower.vision_model", "model.image_tower"),
        Also("video_tower.vision_model", "model.video_tower"),
    ]]),
];
