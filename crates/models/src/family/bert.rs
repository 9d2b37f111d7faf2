//! BERT, which normalises after each residual, and Megatron's BERT, which does so before.

use super::Field::{self, Always, Only, Same};
use super::{Family, Names};
use crate::parts::Part::*;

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

const TENSORS: Names = &[
    (Embedding, &["bert.embeddings.word_embeddings"]),
    (Positions, &["bert.embeddings.position_embeddings"]),
    (TokenTypes, &["bert.embeddings.token_type_embeddings"]),
    (
        Qkv,
        &[
            "bert.encoder.layer.{L}.attention.self.query",
            "bert.encoder.layer.{L}.attention.self.key",
            "bert.encoder.layer.{L}.attention.self.value",
        ],
    ),
    (AttentionOutput, &["bert.encoder.layer.{L}.attention.output.dense"]),
    (Up, &["bert.encoder.layer.{L}.intermediate.dense"]),
    (Down, &["bert.encoder.layer.{L}.output.dense"]),
    (Pooler, &["bert.pooler.dense"]),
    (HeadDense, &["cls.predictions.transform.dense"]),
    (HeadNorm, &["cls.predictions.transform.LayerNorm"]),
    (Head, &["cls.predictions"]),
    (BinaryHead, &["cls.seq_relationship"]),
];

pub(super) const BERT: Family = Family {
    name: "bert",
    class: "Bert",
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
    tensors: &[
        TENSORS,
        &[
            (EmbeddingNorm, &["bert.embeddings.LayerNorm"]),
            (AttentionNorm, &["bert.encoder.layer.{L}.attention.output.LayerNorm"]),
            (MlpNorm, &["bert.encoder.layer.{L}.output.LayerNorm"]),
        ],
    ],
    base_prefix: "bert.",
    is_transposed: false,
    nemo: ["bert.model.bert", "HuggingFaceBertModel", "HuggingFaceBertConfig"],
};

pub(super) const MEGATRON_BERT: Family = Family {
    name: "megatron-bert",
    class: "MegatronBert",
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
    tensors: &[
        TENSORS,
        &[
            (AttentionNorm, &["bert.encoder.layer.{L}.attention.ln"]),
            (MlpNorm, &["bert.encoder.layer.{L}.ln"]),
            (FinalNorm, &["bert.encoder.ln"]),
        ],
    ],
    nemo: ["bert.model.base", "BertModel", "BertConfig"],
    ..BERT
};
