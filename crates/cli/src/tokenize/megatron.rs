//! The flags of Megatron's `preprocess_data.py` that `trainio tokenize` has no name for itself.

use trainio_prepare::tokenize::{TokenizeOptions, TokenizerOptions, TokenizerType};
use trainio_store::Location;

use crate::choice::choice;

#[derive(clap::Args)]
// As in argparse, the last of a repeated flag counts.
#[command(next_help_heading = "Megatron's flags", args_override_self = true)]
pub struct Flags {
    /// The same as INPUT
    #[arg(long, num_args = 1..)]
    pub input: Vec<String>,

    /// The kind of tokenizer [default: detected]
    #[arg(long, value_parser = choice::<TokenizerType>(), value_name = "TYPE")]
    tokenizer_type: Option<TokenizerType>,

    /// A Hub name or folder, a SentencePiece model or a tiktoken file
    #[arg(long, value_name = "TOKENIZER")]
    tokenizer_model: Option<String>,

    /// BERT's vocab.txt, or GPT-2's vocab.json
    #[arg(long, alias = "vocab", value_name = "FILE")]
    vocab_file: Option<String>,

    /// GPT-2's merges.txt
    #[arg(long, value_name = "FILE")]
    merge_file: Option<Location>,

    /// The number of ids of a TikTokenizer, or of a NullTokenizer less its EOD
    #[arg(long, value_name = "N")]
    vocab_size: Option<u32>,

    /// How a TikTokenizer splits text: v1, v2 or a regular expression
    #[arg(long, value_name = "PATTERN")]
    tiktoken_pattern: Option<String>,

    /// The number of ids that a TikTokenizer reserves
    #[arg(long, value_name = "N")]
    tiktoken_num_special_tokens: Option<u32>,

    /// The first special tokens of a TikTokenizer
    #[arg(long, alias = "tiktoken-special-tokens", num_args = 1.., value_name = "TOKEN")]
    tokenizer_special_tokens: Option<Vec<String>>,

    /// Has no effect: one process uses every core, and documents keep their order
    #[arg(long, value_name = "N")]
    partitions: Option<u32>,

    #[arg(long, hide = true)]
    keep_sequential_samples: bool,

    #[arg(long, hide = true, conflicts_with = "add_special_tokens")]
    tokenizer_hf_no_include_special_tokens: bool,

    #[arg(long, hide = true)]
    legacy_tokenizer: bool,

    #[arg(long, hide = true)]
    tokenizer_metadata: Option<String>,

    /// Switches that change no token here.
    #[arg(
        long = "keep-newlines",
        aliases = [
            "tokenizer-hf-use-fast",
            "tokenizer-hf-no-use-fast",
            "tokenizer-sentencepiece-legacy",
            "trust-remote-code",
            "no-pad-vocab-size",
        ],
        hide = true,
        action = clap::ArgAction::Count
    )]
    _idle_switches: u8,

    /// Settings that change no token here.
    #[arg(
        long = "log-interval",
        aliases = [
            "chunk-size",
            "dataset-impl",
            "make-vocab-size-divisible-by",
            "null-tokenizer-pad-id",
            "padded-vocab-size",
            "vocab-extra-ids",
        ],
        hide = true
    )]
    _idle_settings: Vec<String>,
}

impl Flags {
    /// The tokenizer's name, from the flag that its type reads, and how to load it.
    pub fn tokenizer(&self) -> (Option<String>, TokenizerOptions) {
        use TokenizerType::{BertWordPieceCase, BertWordPieceLowerCase, GPT2BPETokenizer};
        let name = match self.tokenizer_type {
            Some(BertWordPieceCase | BertWordPieceLowerCase | GPT2BPETokenizer) => {
                self.vocab_file.as_ref().or(self.tokenizer_model.as_ref())
            }
            _ => self.tokenizer_model.as_ref().or(self.vocab_file.as_ref()),
        };
        let options = TokenizerOptions {
            tokenizer_type: self.tokenizer_type,
            merge_file: self.merge_file.clone(),
            vocab_size: self.vocab_size,
            tiktoken_pattern: self.tiktoken_pattern.clone(),
            tiktoken_num_special_tokens: self.tiktoken_num_special_tokens,
            tokenizer_special_tokens: self.tokenizer_special_tokens.clone(),
        };
        (name.cloned(), options)
    }

    /// Where Megatron's script would have written something else for this command line.
    pub fn notes(&self, options: &TokenizeOptions) -> impl Iterator<Item = String> {
        let is_dealt = self.partitions.is_some_and(|n| n > 1) && !self.keep_sequential_samples;
        let is_unstated = self.tokenizer_type == Some(TokenizerType::HuggingFaceTokenizer)
            && !options.add_special_tokens
            && !self.tokenizer_hf_no_include_special_tokens;
        let notes = [
            (
                options.split_sentences && !self.input.is_empty(),
                "sentences are found by rules, not by Punkt, so some differ from Megatron's",
            ),
            (self.tokenizer_metadata.is_some(), "--tokenizer-metadata is not read"),
            (is_dealt, "documents keep their order; Megatron would deal them over its partitions"),
            (
                is_unstated,
                "no BOS or CLS was added, as in Megatron 0.16; other versions add them, as \
                 `--add-special-tokens` does",
            ),
            (
                self.legacy_tokenizer,
                "`--legacy-tokenizer` is not followed: the ids are those of Megatron's present \
                 tokenizers, whose EOD and BOS may differ",
            ),
        ];
        notes.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned())
    }
}
