//! The arguments of `build_datasets`, as a user gives them.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::choice;
use trainio_store::Location;

/// The training objective.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// The next token, in windows over joined documents.
    #[default]
    Gpt,
    /// Masked tokens and sentence order, in rows of sentences.
    Bert,
    /// Spans replaced by sentinels, in rows of sentences.
    T5,
}

choice!(Kind);

/// The order of the samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    /// A sample depends on the data, options and seed, never on the length of the run.
    #[default]
    Stable,
    /// megatron-core's samples, index for index.
    Megatron,
}

choice!(Order);

/// Whose keys and conventions samples have, if not megatron-core's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PretrainingStyle {
    /// Those of transformers: a batch is the keyword arguments of a model.
    Hf,
}

choice!(PretrainingStyle);

/// A blend that replaces the previous one from a given training sample on.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stage {
    /// The number of its first sample.
    pub start: u64,
    /// One source, a list, or a flat weighted list.
    pub paths: Value,
}

/// Ids that replace the tokenizer's, or stand in for a tokenizer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[expect(missing_docs, reason = "the manual explains each under its name")]
pub struct SpecialIds {
    pub eod: Option<u32>,
    pub pad: Option<u32>,
    pub cls: Option<u32>,
    pub sep: Option<u32>,
    pub mask: Option<u32>,
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub sentinels: Option<Vec<u32>>,
}

/// The options of a pretraining dataset. Objective options have megatron-core's names, and `None`
/// selects the default for the kind; `docs/datasets.md` lists those.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PretrainingOptions {
    /// The objective.
    pub kind: Kind,
    /// One source, a list, a flat weighted list, or those under `train`, `validation` and `test`.
    /// A source is a prefix, or a glob or folder of shards.
    pub paths: Value,
    /// A Hub name, folder or file. The default is the one recorded with the corpus.
    pub tokenizer: Option<String>,
    /// The number of positions in a sample.
    pub seq_length: u32,
    /// The shares of training, validation and test, as in `900,50,50`.
    pub split: Option<String>,
    /// The seed of all shuffles and masks.
    pub seed: u64,
    /// The length of each split. `None` is one epoch, and 0 leaves the split out.
    pub num_samples: [Option<u64>; 3],
    /// The order of the samples.
    pub order: Order,
    /// The keys of samples. It changes neither their tokens nor their order.
    pub style: Option<PretrainingStyle>,
    /// Later blends of the training split, in ascending order of `start`.
    pub stages: Vec<Stage>,
    /// Validation and test read every source once, whatever the weights and `num_samples` say.
    pub full_validation: bool,
    /// Where indexes are kept. The default is in trainio's cache folder.
    pub cache_dir: Option<String>,
    /// Ids that replace the tokenizer's.
    pub special_tokens: SpecialIds,

    /// GPT: positions restart after each end-of-document token.
    pub reset_position_ids: Option<bool>,
    /// GPT: attention does not reach back past an end-of-document token.
    pub reset_attention_mask: Option<bool>,
    /// GPT: no loss where the input is the end-of-document token.
    pub eod_mask_loss: Option<bool>,
    /// GPT: samples have a square `attention_mask`.
    pub create_attention_mask: Option<bool>,
    /// GPT: samples have `cu_seqlens` and `max_seqlen`, and positions restart with each document.
    pub inter_document_masking: Option<bool>,
    /// GPT: the last label is the next stored token, not padding.
    pub add_extra_token_to_sequence: Option<bool>,
    /// GPT: validation has no padded last window.
    pub drop_last_partial_validation_sequence: Option<bool>,

    /// BERT and T5: the share of tokens to mask.
    pub masking_probability: Option<f64>,
    /// BERT and T5: the share of rows that aim for a random shorter length.
    pub short_sequence_probability: Option<f64>,
    /// BERT and T5: the most words in a masked span.
    pub masking_max_ngram: Option<u16>,
    /// BERT and T5: the pieces of a word are masked together.
    pub masking_do_full_word: Option<bool>,
    /// BERT and T5: a second set of tokens, as large as the masked one, is permuted.
    pub masking_do_permutation: Option<bool>,
    /// BERT and T5: long spans are the likelier ones.
    pub masking_use_longer_ngrams: Option<bool>,
    /// BERT and T5: span lengths are geometric.
    pub masking_use_geometric_distribution: Option<bool>,
    /// BERT: samples have two segments, swapped half of the time.
    pub classification_head: Option<bool>,
    /// T5: the number of decoder positions.
    pub seq_length_decoder: Option<u32>,

    /// The base of relative paths. The default is the working directory.
    #[serde(skip)]
    pub base_folder: Option<Location>,
}

impl Default for PretrainingOptions {
    fn default() -> Self {
        Self {
            kind: Kind::default(),
            paths: Value::Null,
            tokenizer: None,
            seq_length: 0,
            split: None,
            seed: 1234,
            num_samples: [None; 3],
            order: Order::default(),
            style: None,
            stages: Vec::new(),
            full_validation: false,
            cache_dir: None,
            special_tokens: SpecialIds::default(),
            reset_position_ids: None,
            reset_attention_mask: None,
            eod_mask_loss: None,
            create_attention_mask: None,
            inter_document_masking: None,
            add_extra_token_to_sequence: None,
            drop_last_partial_validation_sequence: None,
            masking_probability: None,
            short_sequence_probability: None,
            masking_max_ngram: None,
            masking_do_full_word: None,
            masking_do_permutation: None,
            masking_use_longer_ngrams: None,
            masking_use_geometric_distribution: None,
            classification_head: None,
            seq_length_decoder: None,
            base_folder: None,
        }
    }
}
