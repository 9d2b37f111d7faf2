//! Special tokens and their roles, such as BOS and EOS.

use std::collections::BTreeMap;

use serde::Serialize;

/// A special token.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Special {
    /// How it is written.
    pub text: String,
    /// Its id.
    pub id: u32,
}

/// The special tokens that a tokenizer's files name, or that its class has by default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct SpecialTokens {
    /// Begins a text.
    pub bos: Option<Special>,
    /// Ends a text.
    pub eos: Option<Special>,
    /// Fills a batch.
    pub pad: Option<Special>,
    /// Stands for text that the vocabulary cannot represent.
    pub unk: Option<Special>,
    /// Separates two texts.
    pub sep: Option<Special>,
    /// Begins a text that is to be classified.
    pub cls: Option<Special>,
    /// Hides a token that is to be predicted.
    pub mask: Option<Special>,
    /// The special tokens without a role, such as T5's sentinels, in the order of the files.
    pub additional: Vec<Special>,
    /// The special tokens with a model-specific role, such as `image_token`.
    pub other: BTreeMap<String, Special>,
}

impl SpecialTokens {
    /// Each token that has a name, under the name that transformers gives it: `bos_token` ...
    pub fn named(&self) -> impl Iterator<Item = (&str, &Special)> {
        let usual = [&self.bos, &self.eos, &self.unk, &self.sep, &self.pad, &self.cls, &self.mask];
        let usual =
            ROLES.into_iter().zip(usual).filter_map(|(name, it)| Some((name, it.as_ref()?)));
        usual.chain(self.other.iter().map(|(name, special)| (name.as_str(), special)))
    }

    pub(crate) fn set(&mut self, name: &str, special: Special) {
        let Self { bos, eos, unk, sep, pad, cls, mask, other, .. } = self;
        let mut usual = ROLES.into_iter().zip([bos, eos, unk, sep, pad, cls, mask]);
        match usual.find(|(role, _)| *role == name) {
            Some((_, slot)) => *slot = Some(special),
            None => drop(other.insert(name.to_owned(), special)),
        }
    }
}

/// The names that every tokenizer has, in the order in which transformers adds missing tokens.
pub(crate) const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];

/// What a family of transformers' tokenizer classes assumes when the files do not say.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Family {
    Bert,
    Gemma,
    Gpt2,
    GptNeoX,
    Llama,
    MpNet,
    Qwen2,
    Roberta,
    T5,
    XlmRoberta,
}

impl Family {
    /// From a tokenizer class such as `GPT2TokenizerFast`, or a model type such as `gpt2`.
    pub(crate) fn named(name: &str) -> Option<Self> {
        let name = name.trim_end_matches("Fast").trim_end_matches("Tokenizer");
        Some(match name.to_lowercase().replace(['-', '_'], "").as_str() {
            "bert" | "distilbert" | "electra" | "megatronbert" | "mobilebert" => Self::Bert,
            "gemma" | "gemma2" | "gemma3" | "gemma3text" => Self::Gemma,
            "gpt2" | "gptj" | "gptneo" | "gptbigcode" | "codegen" => Self::Gpt2,
            "gptneox" => Self::GptNeoX,
            "llama" | "codellama" => Self::Llama,
            "mpnet" => Self::MpNet,
            "qwen2" | "qwen2moe" | "qwen3" | "qwen3moe" => Self::Qwen2,
            "roberta" | "bart" | "longformer" => Self::Roberta,
            "t5" | "mt5" => Self::T5,
            "xlmroberta" => Self::XlmRoberta,
            _ => return None,
        })
    }

    /// The token for each of [`ROLES`], or an empty string.
    pub(crate) fn tokens(self) -> [&'static str; 7] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Gemma => ["<bos>", "<eos>", "<unk>", "", "<pad>", "", "<mask>"],
            Self::Gpt2 => [END, END, END, "", "", "", ""],
            Self::GptNeoX => [END, END, END, "", "<|padding|>", "", ""],
            Self::Llama => ["<s>", "</s>", "<unk>", "", "", "", ""],
            Self::MpNet => ["<s>", "</s>", "[UNK]", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Qwen2 => ["", END, END, "", END, "", ""],
            Self::Roberta | Self::XlmRoberta => {
                ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"]
            }
            Self::T5 => ["", "</s>", "<unk>", "", "<pad>", "", ""],
        }
    }
}

/// The usual spellings for each of [`ROLES`], for a tokenizer that comes with no configuration.
pub(crate) const USUAL_SPELLINGS: [&[&str]; 7] = [
    &["<s>", "<bos>", "<|begin_of_text|>"],
    &["</s>", "<eos>", "<|end_of_text|>", "<|endoftext|>"],
    &["<unk>", "[UNK]"],
    &["<sep>", "[SEP]"],
    &["<pad>", "[PAD]"],
    &["<cls>", "[CLS]"],
    &["<mask>", "[MASK]"],
];
