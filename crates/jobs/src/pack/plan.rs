//! What is known of a job before any row is encoded. It is enough to write the packs and the
//! report, so shards are merged without their input and their tokenizer.

use serde::{Deserialize, Serialize};
use serde_json::json;
use trainio_core::display::redacted;
use trainio_core::options::Table;
use trainio_core::{Result, VERSION};
use trainio_rows::Input;
use trainio_store::{Fingerprint, Location};
use trainio_token_files::packed::InputNames;
use trainio_tokenizer::Tokenizer;

use super::PackOptions;
use super::settings::Settings;
use crate::InputHash;
use crate::account::input_names;
use crate::leaks::TestQuestions;
use crate::tokenizer_name::findable_anywhere;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct JobPlan {
    pub settings: Settings,
    /// The settings as the packed files record them, with the version of trainio.
    pub options: Table,
    pub inputs: Vec<InputRecord>,
    /// For a shard, the hash of all parts of the files that it has hashed. `merge` compares these
    /// with the parts that were encoded, to see that no file changed between two shards.
    pub hashed_parts: InputHash,
    pub files: Vec<Location>,
    pub names: InputNames,
    pub input_notes: Vec<String>,
    pub tokenizer: TokenizerFacts,
    /// Where the chat template came from, if it is not the tokenizer's own.
    pub chat_template_name: Option<String>,
}

/// One input file, as a packed file records it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct InputRecord {
    pub num_bytes: Option<u64>,
    /// It is missing if any input is a stream. A shard has it only for the files that begin in it.
    pub fingerprint: Option<Fingerprint>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct TokenizerFacts {
    /// As the user gave it.
    pub name: String,
    /// A name that also works from another folder.
    pub findable_name: String,
    pub engine: String,
    pub fingerprint: Fingerprint,
    pub vocab_size: u32,
    pub pad_id: Option<u32>,
    /// The text and id of the EOS token.
    pub eos: Option<(String, u32)>,
}

impl JobPlan {
    /// The plan without the hashes of the input files.
    pub(super) fn new(
        given: &PackOptions,
        settings: Settings,
        input: &Input,
        questions: Option<&TestQuestions>,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let mix: Vec<_> = settings.mix.iter().map(|source| source.name.clone()).collect();
        let names = input_names(input, if mix.is_empty() { &given.inputs } else { &mix })?;
        let mut options = settings.record();
        if settings.draws() {
            // The draws depend on the order of the sources, and on which files each has.
            let groups = names.files.chunk_by(|a, b| a.0 == b.0).map(|it| [it[0].0, it.len()]);
            let layout = json!([Vec::from_iter(groups), mix]);
            options.insert("source_files".into(), json!(Fingerprint::of_json(&layout)));
        }
        options.extend(questions.map(|it| ("decontaminate".to_owned(), json!(it.fingerprint()))));
        // This covers what the tokenizer's files say besides ids: special tokens and chat templates.
        let config = json!([
            tokenizer.template_variables(),
            tokenizer.chat_templates(),
            tokenizer.wrapping()
        ]);
        options.insert("tokenizer_config".to_owned(), json!(Fingerprint::of_json(&config)));
        options.insert("trainio_version".to_owned(), VERSION.into());
        let special = tokenizer.special_tokens();
        let pad = [&special.eos, &special.pad, &special.sep].into_iter().flatten().next();
        let sizes = input.files().iter().map(|file| file.num_bytes);
        Ok(Self {
            settings,
            options,
            inputs: sizes.map(|num_bytes| InputRecord { num_bytes, fingerprint: None }).collect(),
            hashed_parts: InputHash::EMPTY,
            files: input.locations(),
            names,
            input_notes: input.notes(),
            tokenizer: TokenizerFacts {
                name: tokenizer.name().to_owned(),
                findable_name: findable_anywhere(tokenizer.name())?,
                engine: tokenizer.engine().to_owned(),
                fingerprint: tokenizer.fingerprint(),
                vocab_size: tokenizer.vocab_size(),
                pad_id: pad.map(|token| token.id),
                eos: special.eos.as_ref().map(|eos| (eos.text.clone(), eos.id)),
            },
            chat_template_name: given
                .samples
                .chat_template
                .as_deref()
                .map(|it| redacted(it).into()),
        })
    }

    /// The hash of every input file, if all are known.
    pub(super) fn input_fingerprints(&self) -> Option<Vec<Fingerprint>> {
        self.inputs.iter().map(|input| input.fingerprint).collect()
    }

    /// The identity of one packed file: equal for two jobs only if they write the same packs.
    /// A job that reads a stream has none.
    pub(super) fn job(&self, is_valid: bool) -> Option<Fingerprint> {
        let inputs = self.input_fingerprints()?;
        Some(Fingerprint::of_json(&json!([
            inputs,
            self.tokenizer.fingerprint,
            self.options,
            is_valid
        ])))
    }

    /// All that decides the samples, apart from the input.
    pub(super) fn recipe(&self) -> Table {
        let mut recipe = self.options.clone();
        recipe.insert("tokenizer".into(), json!(self.tokenizer.fingerprint));
        // JSON objects are equal in any order of their keys, but a template prints them in order.
        let printed = ["tools", "template_kwargs", "dataset_kwargs", "sources"]
            .map(|key| self.options.get(key));
        recipe.insert("tools_and_kwargs".into(), json!(Fingerprint::of_json(&json!(printed))));
        recipe
    }
}
