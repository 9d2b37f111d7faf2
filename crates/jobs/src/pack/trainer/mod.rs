//! The settings with which a trainer reads a packed file as it was meant.

mod base_model;
mod python;
mod tasks;

use std::path::Path;

use glob::Pattern;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use trainio_core::Task;
use trainio_store::Location;
use trainio_token_files::packed::{BatchStyle, Layout};

/// The files of one packing job, as the trainer should name them.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct TrainerFiles<'a> {
    /// The training packs.
    pub train: &'a str,
    /// The validation packs.
    pub valid: Option<&'a str>,
    /// NeMo's metadata file.
    pub metadata: Option<&'a str>,
}

/// What to tell the trainer.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TrainerSettings {
    /// `trl`, `nemo` or `megatron-bridge`.
    pub trainer: String,
    /// For each class or function of the trainer, the keyword arguments that it needs.
    pub arguments: Map<String, Value>,
    /// The same as Python to paste, with the reasons as comments.
    pub text: String,
}

/// The settings of the trainer that reads `layout`.
pub(super) fn trainer_settings(
    layout: Layout,
    pack_size: u32,
    pad_multiple: u32,
    files: TrainerFiles<'_>,
) -> TrainerSettings {
    let mut specs = json!({
        "packed_sequence_size": pack_size,
        "packed_train_data_path": files.train,
    });
    for (key, path) in
        [("packed_val_data_path", files.valid), ("packed_metadata_path", files.metadata)]
    {
        if let Some(path) = path {
            specs[key] = json!(path);
        }
    }
    let root = Location::from(Path::new(files.train)).parent().to_string();
    let mut settings = TrainerSettings::default();
    match layout.style() {
        _ if layout == Layout::Prompts => settings.add_prompts(files),
        _ if layout.task() != Task::Sft => settings.add_own_trainer(layout.task(), files),
        _ if layout == Layout::Unpacked => {
            settings.trainer = "trl".into();
            settings.import("trl", "SFTConfig");
            settings.add_dataset(files);
            settings.comment("Left at its defaults, TRL cuts every sample to 1,024 tokens.");
            let config =
                json!({"max_length": null, "dataset_kwargs": {"skip_prepare_dataset": true}});
            settings.call("args", "SFTConfig", config, None);
            settings.comment("With transformers' Trainer, pad with DataCollatorForSeq2Seq.");
            settings.comment("In Axolotl, give the file as a dataset with an empty `type:`.");
        }
        BatchStyle::Hf => {
            settings.trainer = "trl".into();
            settings
                .comment("The trainers in trainio.transformers and trainio.trl need no settings:");
            settings.comment("give them a PackedDataset. The stock trainers need the following.");
            settings.add_trl(pad_multiple, files);
            settings.add_transformers_trainer(files);
        }
        BatchStyle::Nemo => {
            settings.trainer = "nemo".into();
            settings.import("nemo.collections.llm.gpt.data.fine_tuning", "FineTuningDataModule");
            settings.import("nemo.collections.llm.gpt.data.packed_sequence", "PackedSequenceSpecs");
            settings.call("specs", "PackedSequenceSpecs", specs, None);
            if files.valid.is_none() {
                settings.comment("NeMo needs validation data too: pack with --valid-fraction,");
                settings.comment("or put a `validation.jsonl` in `dataset_root` for NeMo to pack.");
            }
            let module =
                json!({ "dataset_root": root, "seq_length": pack_size, "micro_batch_size": 1 });
            settings.call("data", "FineTuningDataModule", module, Some("packed_sequence_specs"));
        }
        BatchStyle::Bridge => {
            settings.trainer = "megatron-bridge".into();
            settings.import("megatron.bridge.data.builders.gpt_sft", "GPTSFTDatasetConfig");
            settings.import("megatron.bridge.data.packing", "PackedSequenceSpecs");
            specs["pad_seq_to_mult"] = json!(pad_multiple);
            settings.call("specs", "PackedSequenceSpecs", specs, None);
            settings.comment(&format!(
                "Also set `train.micro_batch_size = 1` and `model.seq_length = {pack_size}`."
            ));
            let config = json!({
                "dataset_root": root,
                "seq_length": pack_size,
                "do_validation": files.valid.is_some(),
                "do_test": false,
                "enable_offline_packing": true,
            });
            settings.call("dataset", "GPTSFTDatasetConfig", config, Some("offline_packing_specs"));
        }
    }
    settings
}

impl TrainerSettings {
    fn add_dataset(&mut self, files: TrainerFiles<'_>) {
        self.import("datasets", "load_dataset");
        // `datasets` takes every name as a glob, so `a[1].parquet` would mean `a1.parquet`.
        let mut data_files = json!({ "train": Pattern::escape(files.train) });
        if let Some(valid) = files.valid {
            data_files["validation"] = json!(Pattern::escape(valid));
        }
        let loading = json!({ "path": "parquet", "data_files": data_files });
        self.call("data", "load_dataset", loading, None);
    }

    fn add_trl(&mut self, pad_multiple: u32, files: TrainerFiles<'_>) {
        self.import("trl", "SFTConfig");
        self.add_dataset(files);
        self.comment("Left at its defaults, TRL cuts every pack to 1,024 tokens.");
        self.comment("A batch becomes one row: without flash attention, keep it small.");
        if pad_multiple > 1 {
            self.comment("With `cp_size` above 1, TRL lets packed samples see each other.");
        }
        let config = json!({
            "max_length": null,
            "packing": false,
            // Without it, older releases ignore `seq_lengths`, and the kernels of recurrent
            // layers cannot take the batch.
            "padding_free": true,
            "dataset_kwargs": { "skip_prepare_dataset": true },
        });
        self.call("args", "SFTConfig", config, None);
    }

    /// Our collator takes any batch size, turns the cache off, and tells recurrent layers where
    /// samples start. None of transformers' own does.
    fn add_transformers_trainer(&mut self, files: TrainerFiles<'_>) {
        let open = |file| format!("PackedDataset({}, return_tensors=\"pt\")", python::string(file));
        self.line("");
        self.comment("Or without TRL: transformers.Trainer(model, trainer_args, **trainer_data).");
        self.comment(
            "Keep this collator. Packed samples see each other with DataCollatorWithPadding",
        );
        self.comment("(the default if Trainer has a tokenizer), DataCollatorForSeq2Seq,");
        self.comment("DataCollatorForLanguageModeling and DataCollatorWithFlattening.");
        self.import("trainio", "PackedDataset");
        self.import("transformers", "TrainingArguments");
        self.line(&format!("packs = {}", open(files.train)));
        self.line(r#"trainer_data = {"train_dataset": packs, "data_collator": packs.collate_fn}"#);
        if let Some(valid) = files.valid {
            self.line(&format!(r#"trainer_data["eval_dataset"] = {}"#, open(valid)));
        }
        let arguments = json!({
            "remove_unused_columns": false,
            "per_device_train_batch_size": 1,
            "per_device_eval_batch_size": 1,
        });
        self.call("trainer_args", "TrainingArguments", arguments, None);
        self.comment(
            "In either trainer, Bloom, MPT, Mamba, Jamba, RWKV, RecurrentGemma and MiniMax-01",
        );
        self.comment("cannot keep packed samples apart. Other recurrent hybrids (Qwen3.5, LFM2,");
        self.comment("Nemotron-H) need the causal_conv1d kernels. See trainio's docs/trainers.md.");
    }

    fn line(&mut self, code: &str) {
        self.text.extend([code, "\n"]);
    }

    fn import(&mut self, module: &str, name: &str) {
        self.line(&format!("from {module} import {name}"));
    }

    fn comment(&mut self, text: &str) {
        self.line(&format!("# {text}"));
    }

    /// Adds `variable = callee(arguments)`, with the variable `specs` under `specs_key` if given.
    fn call(&mut self, variable: &str, callee: &str, arguments: Value, specs_key: Option<&str>) {
        self.text += &format!("{variable} = {callee}(\n");
        for (key, value) in arguments.as_object().into_iter().flatten() {
            self.text += &format!("    {key}={},\n", python::literal(value));
        }
        if let Some(key) = specs_key {
            self.text += &format!("    {key}=specs,\n");
        }
        self.text += ")\n";
        self.arguments.insert(callee.into(), arguments);
    }
}
