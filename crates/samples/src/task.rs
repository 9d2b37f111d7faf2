//! Chooses the encoder of a task, and refuses the options that the task cannot honour.

use std::sync::Arc;

use trainio_chat::{SpecialTokensInText, TrainOn, Turns};
use trainio_core::{Error, Result, Task};
use trainio_tokenizer::Tokenizer;

use crate::feedback::FeedbackEncoder;
use crate::preference::PreferenceEncoder;
use crate::prompts::PromptEncoder;
use crate::{RowEncoder, SampleOptions, SftEncoder};

/// The encoder for the task of `options`. With `gives_split_keys`, each sample comes with its
/// [`SPLIT_KEY`](crate::SPLIT_KEY).
pub fn encoder_for(
    tokenizer: &Tokenizer,
    options: &SampleOptions,
    gives_split_keys: bool,
) -> Result<Arc<dyn RowEncoder>> {
    check_options(options)?;
    let base = SftEncoder::new(tokenizer, options)?.with_split_keys(gives_split_keys);
    Ok(match options.task {
        Task::Sft => Arc::new(base),
        Task::Preference => Arc::new(PreferenceEncoder(base)),
        Task::Feedback => Arc::new(FeedbackEncoder(base)),
        Task::Prompts => Arc::new(PromptEncoder(base)),
    })
}

fn check_options(options: &SampleOptions) -> Result<()> {
    use Task::{Feedback, Preference, Sft};
    let SampleOptions { task, chat, .. } = options;
    let names = |part: &str| options.columns.iter().any(|(own, _)| own == part);
    let only_for: [(bool, &str, &[Task]); 12] = [
        (names("chosen"), "the part `chosen` in `--columns`", &[Preference, Feedback]),
        (names("rejected"), "the part `rejected` in `--columns`", &[Preference, Feedback]),
        (names("label"), "the part `label` in `--columns`", &[Feedback]),
        (names("assistant"), "the part `assistant` in `--columns`", &[Sft, Feedback]),
        (names("reasoning"), "the part `reasoning` in `--columns`", &[Sft, Feedback]),
        (options.shape.is_some(), "`--shape`", &[Sft, Feedback]),
        (options.prompt_template.is_some(), "`--prompt-template`", &[Sft, Feedback]),
        (options.label_key.is_some(), "`--label-key`", &[Sft, Feedback]),
        (chat.train_on == TrainOn::All, "`--train-on all`", &[Sft]),
        (chat.turns == Turns::Separate, "`--turns separate`", &[Sft]),
        (chat.append_stop_token, "`--append-stop-token`", &[Sft, Preference, Feedback]),
        // An RL trainer tokenizes the messages again, and would make them special tokens.
        (
            chat.special_tokens_in_text == SpecialTokensInText::Text,
            "`--special-tokens-in-text text`",
            &[Sft, Preference, Feedback],
        ),
    ];
    let mut refused = only_for.iter().filter(|(is_set, _, tasks)| *is_set && !tasks.contains(task));
    let Some((_, option, tasks)) = refused.next() else { return Ok(()) };
    let others = Vec::from_iter(tasks.iter().map(|task| format!("`--task {task}`"))).join(" or ");
    Err(Error::usage(format!("{option} does not go with `--task {task}`"))
        .with_hint(format!("it is for {others}")))
}
