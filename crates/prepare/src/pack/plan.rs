//! The first step: check the options, find the input, and fix the job's identity.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use trainio_core::display::redacted;
use trainio_core::{Error, Progress, Result, Unit, VERSION};
use trainio_rows::Input;
use trainio_store::Fingerprint;
use trainio_tokenizer::Tokenizer;

use super::outputs::Outputs;
use super::{Options, Settings};
use crate::tokenizer_name::findable_anywhere;

/// All that a worker needs to do any part of a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    /// The rows. Its parts are what shards divide.
    pub input: Input,
    pub(super) settings: Settings,
    pub(super) outputs: Outputs,
    /// None for a stream, which can be read only once.
    pub(super) input_fingerprints: Option<Vec<Fingerprint>>,
    pub(super) tokenizer_name: String,
    /// Where the chat template came from, if it is not the tokenizer's own.
    pub(super) chat_template_name: Option<String>,
    pub(super) tokenizer_fingerprint: Fingerprint,
    /// Covers what the tokenizer's files say besides ids: special tokens and chat templates.
    tokenizer_config: Fingerprint,
}

/// Plans the job of `options`, and gives the tokenizer that the other steps take.
pub fn plan(options: &Options, progress: &dyn Progress) -> Result<(Plan, Tokenizer)> {
    let (outputs, format) = Outputs::new(options)?;
    let settings = Settings::new(options, format)?;
    if options.inputs.is_empty() {
        return Err(Error::usage("no input is given"));
    }
    let input = Input::open(&options.inputs, &settings.reading)?;
    outputs.check_distinct(&input)?;
    let tokenizer = Tokenizer::load(&options.tokenizer)?;

    progress.begin("hashing", input.num_bytes(), Unit::Bytes);
    let input_fingerprints =
        input.is_repeatable().then(|| input.fingerprints(progress)).transpose()?;
    let config =
        json!([tokenizer.template_variables(), tokenizer.chat_templates(), tokenizer.wrapping()]);
    let plan = Plan {
        input,
        settings,
        outputs,
        input_fingerprints,
        tokenizer_name: findable_anywhere(tokenizer.name())?,
        chat_template_name: options.chat_template.as_deref().map(|it| redacted(it).into_owned()),
        tokenizer_fingerprint: tokenizer.fingerprint(),
        tokenizer_config: Fingerprint::of_json(&config),
    };
    Ok((plan, tokenizer))
}

impl Plan {
    /// The identity of one packed file: equal for two jobs only if they write the same packs.
    /// A job that reads a stream has none.
    pub(super) fn job(&self, is_valid: bool) -> Option<Fingerprint> {
        let inputs = self.input_fingerprints.as_ref()?;
        let identity =
            json!([inputs, self.tokenizer_fingerprint, self.recorded_options(), is_valid]);
        Some(Fingerprint::of_json(&identity))
    }

    pub(super) fn recorded_options(&self) -> Map<String, Value> {
        let mut options = json!(self.settings).as_object().cloned().unwrap_or_default();
        options.insert("tokenizer_config".to_owned(), json!(self.tokenizer_config));
        options.insert("trainio_version".to_owned(), VERSION.into());
        options
    }

    pub(super) fn recorded_inputs(&self) -> Value {
        let describe = |(index, file): (usize, &trainio_rows::InputFile)| {
            let fingerprint = self.input_fingerprints.as_ref().map(|all| all[index]);
            json!({"num_bytes": file.num_bytes, "fingerprint": fingerprint})
        };
        self.input.files().iter().enumerate().map(describe).collect()
    }
}
