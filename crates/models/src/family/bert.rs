//! BERT, which normalises after each residual, and Megatron's BERT, which does so before.

use super::Family;
use super::Field::{self, Always, Only, Same};
use super::llama::PLAIN;
use crate::megatron::class::ModelClass;
use crate::nemo::NemoClass;
use crate::rule::{Naming, Renames};
use crate::settings::object;

const CONFIG: &[Field] = &[
    Same("hidden_act", "activation", "gelu"),
    Same("max_position_embeddings", "seq_length", "512"),
    Same("type_vocab_size", "num_tokentypes", "2"),
    Same("layer_norm_eps", "layernorm_epsilon", "1e-12"),
    Same("initializer_range", "init_method_std", "0.02"),
    Same("hidden_dropout_prob", "hidden_dropout", "0.1"),
    Same("attention_probs_dropout_prob", "attention_dropout", "0.1"),
    Only("position_embedding_type", "absolute"),
    Only("tie_word_embeddings", "true"),
    Only("is_decoder", "false"),
    Only("add_cross_attention", "false"),
];

const NAMES: Renames = &[
    ("^model.embed_tokens", "bert.embeddings.word_embeddings"),
    ("^model.embed_positions", "bert.embeddings.position_embeddings"),
    ("^model.embed_token_types", "bert.embeddings.token_type_embeddings"),
    ("^model.embed_norm", "bert.embeddings.LayerNorm"),
    ("^model.norm", "bert.encoder.ln"),
    ("^model.layers", "bert.encoder.layer"),
    ("self_attn.q_proj", "attention.self.query"),
    ("self_attn.k_proj", "attention.self.key"),
    ("self_attn.v_proj", "attention.self.value"),
    ("self_attn.o_proj", "attention.output.dense"),
    ("mlp.up_proj", "intermediate.dense"),
    ("mlp.down_proj", "output.dense"),
    ("^pooler", "bert.pooler.dense"),
    ("^head.dense", "cls.predictions.transform.dense"),
    ("^head.norm", "cls.predictions.transform.LayerNorm"),
    ("^lm_head.weight", "cls.predictions.decoder.weight"),
    ("^lm_head.bias", "cls.predictions.bias"),
    ("^next_sentence_head", "cls.seq_relationship"),
];

const PROVIDER: ModelClass = ModelClass {
    name: "bert.bert_provider.BertModelProvider",
    write: |spec, fields| {
        fields
            .retain(|key, _| !["seq_length", "rotary_base", "hf_model_id"].contains(&key.as_str()));
        fields.extend(object(serde_json::json!({
            "max_position_embeddings": spec.seq_length,
            "num_tokentypes": spec.num_tokentypes,
            "add_binary_head": spec.bert_binary_head,
        })));
        Ok(())
    },
    ..ModelClass::GPT_PROVIDER
};

pub(super) const BERT: Family = Family {
    name: "bert",
    architecture: "Bert",
    config: &[
        CONFIG,
        &[
            Always("stack", "post_norm_encoder"),
            Same("vocab_size", "vocab_size", "30522"),
            Same("hidden_size", "hidden_size", "768"),
            Same("num_hidden_layers", "num_layers", "12"),
            Same("num_attention_heads", "num_attention_heads", "12"),
            Same("intermediate_size", "ffn_hidden_size", "3072"),
        ],
    ],
    tensors: Naming {
        renames: &[
            NAMES,
            &[
                ("input_layernorm", "attention.output.LayerNorm"),
                ("post_attention_layernorm", "output.LayerNorm"),
            ],
        ],
        ..Naming::USUAL
    },
    base_prefix: "bert.",
    buffers: &[".embeddings.position_ids"],
    copies: &[("cls.predictions.decoder.bias", "cls.predictions.bias")],
    bridge: &PROVIDER,
    nemo: Some(NemoClass::new("bert.model.bert", "HuggingFaceBertModel", "HuggingFaceBertConfig")),
    ..PLAIN
};

pub(super) const MEGATRON_BERT: Family = Family {
    name: "megatron-bert",
    architecture: "MegatronBert",
    config: &[
        CONFIG,
        &[
            Always("stack", "pre_norm_encoder"),
            Same("vocab_size", "vocab_size", "29056"),
            Same("hidden_size", "hidden_size", "1024"),
            Same("num_hidden_layers", "num_layers", "24"),
            Same("num_attention_heads", "num_attention_heads", "16"),
            Same("intermediate_size", "ffn_hidden_size", "4096"),
        ],
    ],
    tensors: Naming {
        renames: &[
            NAMES,
            &[("input_layernorm", "attention.ln"), ("post_attention_layernorm", "ln")],
        ],
        ..Naming::USUAL
    },
    nemo: Some(NemoClass::new("bert.model.base", "BertModel", "BertConfig")),
    ..BERT
};
