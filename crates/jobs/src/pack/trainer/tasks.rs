//! The settings for preference pairs, labelled replies and prompts.

use serde_json::json;
use trainio_core::Task;
use trainio_samples::SampleOptions;

use super::python::{literal, string};
use super::{TrainerFiles, TrainerSettings};

impl TrainerSettings {
    /// No stock trainer reads packs of pairs or of labelled replies, so these go to ours.
    pub(super) fn add_own_trainer(&mut self, task: Task, files: TrainerFiles<'_>) {
        let trainer = if task == Task::Preference { "DPOTrainer" } else { "KTOTrainer" };
        self.trainer = "trainio.trl".into();
        self.import("trainio", "PackedDataset");
        self.import("trainio.trl", trainer);
        let open = |file| format!("PackedDataset({})", string(file));
        self.line(&format!(r#"trainer_data = {{"train_dataset": {}}}"#, open(files.train)));
        if let Some(valid) = files.valid {
            self.line(&format!(r#"trainer_data["eval_dataset"] = {}"#, open(valid)));
        }
        self.comment(&format!("Train with {trainer}(model, args=args, **trainer_data)."));
        self.comment("The batch sizes in its arguments count packs.");
        if task == Task::Preference {
            self.comment("trainio.trl.RewardTrainer takes the same data.");
        }
    }

    pub(super) fn add_prompts(&mut self, files: TrainerFiles<'_>) {
        self.trainer = "trl".into();
        self.add_dataset(files);
        self.comment(r#"Give GRPOTrainer train_dataset=data["train"]. Its reward functions get"#);
        self.comment("the other columns. In verl, give the file as `data.train_files`.");
    }

    /// An RL trainer applies the chat template itself, so it needs what the lengths were taken with.
    pub(crate) fn add_template_settings(
        &mut self,
        options: &SampleOptions,
        has_own_template: bool,
    ) {
        let variables = &options.chat.template_kwargs;
        if !variables.is_empty() {
            self.comment("Pass these on, as in GRPOConfig(chat_template_kwargs=template_kwargs).");
            self.line(&format!("template_kwargs = {}", literal(&json!(variables))));
        }
        if has_own_template {
            self.comment(
                "Set the tokenizer's `chat_template` to the template that was given here.",
            );
        }
        if options.tools.is_some() {
            self.comment("Give the trainer the tools that were given here.");
        }
    }
}
