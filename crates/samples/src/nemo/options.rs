//! The keyword arguments of NeMo's fine-tuning datasets.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use trainio_core::{Error, Result};

/// Arguments that NeMo takes, but that shape only batches or the reading of lines.
const WITHOUT_EFFECT_ON_SAMPLES: [&str; 13] = [
    "ceil_to_power_2",
    "get_attention_mask_from_fusion",
    "global_sample_mapping",
    "hf_dataset",
    "index_mapping_dir",
    "memmap_workers",
    "min_seq_length",
    "pack_metadata_file_path",
    "pad_cu_seqlens",
    "pad_seq_length_to_mult",
    "pad_to_max_length",
    "return_cu_seqlen",
    "sanity_check_dist_workers",
];

/// NeMo's `dataset_kwargs`, with its names and defaults.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DatasetOptions {
    /// The template that joins the columns. It must end with the label.
    pub prompt_template: Option<String>,
    /// The column that is the answer.
    pub label_key: Option<String>,
    /// The columns to shorten first, separated by commas; null for none.
    pub truncation_field: Option<String>,
    /// The side at which text is cut.
    pub truncation_method: Side,
    /// Whether the sample starts with BOS.
    pub add_bos: bool,
    /// Whether the sample ends with EOS.
    pub add_eos: bool,
    /// Whether `sep_id` stands between context and answer.
    pub add_sep: bool,
    /// The separator's id.
    pub sep_id: Option<u32>,
    /// Whether only the answer is trained.
    pub answer_only_loss: bool,
    /// EOS placeholders at the start, for prompt tuning.
    pub virtual_tokens: u16,
    /// The number of tokens reserved for generating an answer.
    pub tokens_to_generate: u32,
    /// Whether a missing label is an empty one.
    pub is_test: bool,
    /// Whether a sample's metadata keeps the text that it was made from.
    pub output_original_text: bool,
    /// Whether rows are chats. If unset, a row is a chat when it has a column of messages.
    pub chat: Option<bool>,
    /// With `chat`, whether the chat template is used instead of NeMo's own format.
    pub use_hf_tokenizer_chat_template: bool,
    /// The source of a chat template to use instead of the tokenizer's.
    pub chat_template: Option<String>,
    /// Tools for chats that define none, as a value or as JSON text.
    pub tool_schemas: Option<Value>,
    /// The markers of NeMo's own chat format.
    pub special_tokens: Option<Markers>,
    /// How many samples training draws. It applies when packs are read, not when they are made.
    pub max_num_samples: Option<u64>,
}

impl DatasetOptions {
    /// A warning if an argument is set that has no effect here, although it has one in NeMo.
    pub fn note(&self) -> Option<String> {
        let note =
            "`max_num_samples` is not applied: every row is used once; give it to `PackedDataset`";
        self.max_num_samples.map(|_| note.to_owned())
    }

    /// Reads the arguments. One that NeMo does not take is an error.
    pub fn parse(kwargs: &serde_json::Map<String, Value>) -> Result<Self> {
        let mut kwargs = kwargs.clone();
        kwargs.retain(|name, _| !WITHOUT_EFFECT_ON_SAMPLES.contains(&name.as_str()));
        serde_json::from_value(kwargs.into())
            .map_err(|cause| Error::usage(format!("wrong `dataset_kwargs`: {cause}")))
    }
}

impl Default for DatasetOptions {
    fn default() -> Self {
        Self {
            prompt_template: None,
            label_key: None,
            truncation_field: Some(DEFAULT_TRUNCATION_FIELD.to_owned()),
            truncation_method: Side::Right,
            add_bos: false,
            add_eos: true,
            add_sep: false,
            sep_id: None,
            answer_only_loss: true,
            virtual_tokens: 0,
            tokens_to_generate: 0,
            is_test: false,
            output_original_text: false,
            chat: None,
            use_hf_tokenizer_chat_template: false,
            chat_template: None,
            tool_schemas: None,
            special_tokens: None,
            max_num_samples: None,
        }
    }
}

pub(super) const DEFAULT_TRUNCATION_FIELD: &str = "input";

/// The side of a text that is cut off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Side {
    /// Keep the end.
    Left,
    /// Keep the start.
    Right,
}

/// The strings that frame turns in NeMo's own chat format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Markers {
    /// Opens the system turn.
    pub system_turn_start: String,
    /// Opens any other turn.
    pub turn_start: String,
    /// Opens a turn's label.
    pub label_start: String,
    /// Closes a turn.
    pub end_of_turn: String,
    /// Closes a speaker's name or a label.
    pub end_of_name: String,
}

impl Default for Markers {
    fn default() -> Self {
        Self {
            system_turn_start: "<extra_id_0>".to_owned(),
            turn_start: "<extra_id_1>".to_owned(),
            label_start: "<extra_id_2>".to_owned(),
            end_of_turn: "\n".to_owned(),
            end_of_name: "\n".to_owned(),
        }
    }
}
