//! The flags of Megatron's `preprocess_data.py` that are not among `trainio tokenize`'s own.

use trainio_jobs::tokenize::{TokenizeOptions, TokenizerType};

#[derive(clap::Args)]
// As in argparse, the last of a repeated flag counts.
#[command(next_help_heading = "Megatron's flags", args_override_self = true)]
pub(super) struct Flags {
    /// The same as INPUT
    #[arg(long, num_args = 1..)]
    pub input: Vec<String>,

    /// A Hub name or folder, a SentencePiece model or a tiktoken file
    #[arg(long, value_name = "TOKENIZER", conflicts_with = "tokenizer")]
    tokenizer_model: Option<String>,

    /// BERT's vocab.txt, or GPT-2's vocab.json
    #[arg(long, alias = "vocab", value_name = "FILE", conflicts_with = "tokenizer")]
    vocab_file: Option<String>,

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
    /// The tokenizer's name, from the flag that its type reads.
    pub(super) fn tokenizer(&self, kind: Option<TokenizerType>) -> Option<&String> {
        use TokenizerType::{BertWordPieceCase, BertWordPieceLowerCase, GPT2BPETokenizer};
        match kind {
            Some(BertWordPieceCase | BertWordPieceLowerCase | GPT2BPETokenizer) => {
                self.vocab_file.as_ref().or(self.tokenizer_model.as_ref())
            }
            _ => self.tokenizer_model.as_ref().or(self.vocab_file.as_ref()),
        }
    }

    /// Notes on where Megatron's script would give different output for this command line.
    pub(super) fn notes(&self, options: &TokenizeOptions) -> impl Iterator<Item = String> {
        let is_dealt = self.partitions.is_some_and(|n| n > 1) && !self.keep_sequential_samples;
        let is_unstated = options.tokenizer_options.tokenizer_type
            == Some(TokenizerType::HuggingFaceTokenizer)
            && !options.documents.add_special_tokens
            && !self.tokenizer_hf_no_include_special_tokens;
        let notes = [
            (
                options.documents.split_sentences && !self.input.is_empty(),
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
