//! The language tower: embeddings, layers and output heads.

use crate::positions::Scheme;
use crate::rule::{Numbering, Role, Rules, Split};
use crate::spec::Stack;

/// The start of its keys in a model that also has a vision tower.
pub(crate) const ROOT: &str = "language_model.";

/// The usual Hugging Face names of the modules that other code looks for.
pub(crate) const EMBEDDING: &str = "model.embed_tokens";
pub(crate) const HEAD: &str = "lm_head";
/// An encoder's pooler, the first layer of its masked-token head, and its next-sentence head.
pub(crate) const ENCODER_HEADS: [&str; 3] = ["pooler", "head.dense", "next_sentence_head"];

pub(super) fn add(rules: &mut Rules<'_>) {
    let spec = rules.spec;
    let (hidden, is_post_norm) = (spec.hidden_size, spec.stack == Stack::PostNormEncoder);
    let matrix = |rules: &mut Rules<'_>, source, stem, rows, has_bias| {
        rules.module(&[(source, rows)], &[stem], &[hidden], has_bias);
    };
    (rules.module(
        &[(EMBEDDING, spec.vocab_size)],
        &["embedding.word_embeddings."],
        &[hidden],
        false,
    ))
    .role(Role::Vocabulary)
    .split(Split::Rows)
    .beside_stateful(&["output_layer."]);
    if spec.positions.position_embedding_type == Scheme::LearnedAbsolute {
        let stem = "embedding.position_embeddings.";
        matrix(rules, "model.embed_positions", stem, spec.seq_length, false);
    }
    add_token_types(rules);
    if is_post_norm {
        rules.norm("model.embed_norm", &["encoder.initial_layernorm."], hidden);
    }
    let (layers, final_norm) = match (spec.stack, rules.conventions.numbering) {
        (Stack::Decoder, Numbering::Blocks) => ("decoder.layers.", "decoder.final_norm."),
        (Stack::Decoder, _) => ("decoder.layers.", "decoder.final_layernorm."),
        _ => ("encoder.layers.", "encoder.final_layernorm."),
    };
    super::add_layers(rules, layers, "model.layers.");
    if !is_post_norm {
        rules.norm("model.norm", &[final_norm], hidden);
    }
    let [pooler, head_dense, next_sentence] = ENCODER_HEADS;
    if spec.add_pooler {
        matrix(rules, pooler, "pooler.dense.", hidden, true);
    }
    if spec.add_lm_head {
        matrix(rules, head_dense, "lm_head.dense.", hidden, true);
        rules.norm("head.norm", &["lm_head.layer_norm."], hidden);
    }
    if spec.bert_binary_head {
        matrix(rules, next_sentence, "binary_head.", 2, true);
    }
    if !spec.share_embeddings_and_output_weights {
        (rules.module(&[(HEAD, spec.vocab_size)], &["output_layer."], &[hidden], false))
            .role(Role::Vocabulary)
            .split(Split::Rows);
    }
    if spec.add_lm_head {
        add_head_bias(rules);
    }
}

pub(crate) fn add_token_types(rules: &mut Rules<'_>) {
    let (hidden, count) = (rules.spec.hidden_size, rules.spec.num_tokentypes);
    if count > 0 {
        let source = [("model.embed_token_types", count)];
        rules.module(&source, &["embedding.tokentype_embeddings."], &[hidden], false);
    }
}

/// Adds the bias of an encoder's masked-token head, whose weight is tied to the embedding.
pub(crate) fn add_head_bias(rules: &mut Rules<'_>) {
    (rules.tensor("lm_head.bias", "output_layer.bias", &[rules.spec.vocab_size]))
        .role(Role::Vocabulary)
        .split(Split::Rows);
}
