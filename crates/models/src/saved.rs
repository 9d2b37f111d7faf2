//! One step that NeMo, Bridge or Megatron saved: its tensors, its config and its tokenizer.

use serde_json::{Value, json};
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::assets::Assets;
use crate::family::Family;
use crate::files::{first_folder, if_exists, if_folder, read_object};
use crate::megatron::config::{Config, fill_in};
use crate::megatron::run_config::{RUN_CONFIG, RunConfig};
use crate::megatron::stored::Stored;
use crate::megatron::{args, reader};
use crate::nemo::Context;
use crate::report::{Layout, Remarks};
use crate::settings::given;
use crate::steps::{find_step, is_hugging_face, is_unfinished};

pub(crate) struct Saved {
    /// The folder of the one step.
    pub folder: Location,
    /// The folder that holds the tensors.
    pub weights: Location,
    pub layout: Layout,
    pub stored: Stored,
    /// The config saved in the checkpoint, with megatron-core's field names.
    pub config: Option<Config>,
    pub context: Option<Context>,
    run: RunConfig,
}

impl Saved {
    pub(crate) fn open(
        source: &Location,
        step: Option<u64>,
        remarks: &mut Remarks,
    ) -> Result<Self> {
        let (folder, named_step) = find_step(source, step, remarks)?;
        Self::open_step(&folder, named_step, step, remarks).map_err(|error| {
            let is_placed = error.message().contains(&folder.to_string());
            if is_placed { error } else { error.at(format!("`{folder}`")) }
        })
    }

    fn open_step(
        folder: &Location,
        named_step: Option<u64>,
        wanted: Option<u64>,
        remarks: &mut Remarks,
    ) -> Result<Self> {
        if is_unfinished(folder)? {
            return Err(Error::bad_input(
                "it is an unfinished save: NeMo's `-unfinished` marker is beside it",
            )
            .with_hint("wait for the save to end, or use an earlier one"));
        } else if is_hugging_face(folder)? {
            return Err(Error::bad_input("it is a Hugging Face model already")
                .with_hint("`trainio import` converts it for NeMo, Bridge or Megatron"));
        }
        let inner = |name| if_folder(folder.join(name)).map(|it| it.unwrap_or(folder.clone()));
        let (weights, context) = (inner("weights")?, Context::read(&inner("context")?)?);
        let run = if_exists(folder.join(RUN_CONFIG))?;
        let run = RunConfig::new(&run.as_ref().map(read_object).transpose()?.unwrap_or_default())?;
        let of_run = run.model_config()?;
        let mut stored = reader::open(&weights, remarks)?;
        stored.step = named_step.and_then(|step| step.try_into().ok()).or(stored.step);
        if let Some(wanted) = wanted.filter(|it| stored.step != (*it).try_into().ok()) {
            let found =
                stored.step.map_or("does not say its step".into(), |it| format!("is step {it}"));
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("it {found}, and step {wanted} is asked for"),
            )
            .with_hint("give the folder that holds all steps"));
        }
        let of_args = || stored.args.as_ref().map(args::as_config).transpose();
        let megatron = if stored.is_legacy { Layout::MegatronLegacy } else { Layout::Megatron };
        let (layout, config) = match (&context, of_run) {
            (Some(context), _) => (Layout::Nemo, Some(Config::plain(context.config.clone()))),
            // Megatron-LM saves `args` as well, and builds its model from the run config.
            (None, Some(mut config)) if run.is_from_megatron_lm() => {
                // YaRN's settings are not fields of its config class, so only `args` has them.
                if config.fields.get("position_embedding_type").is_some_and(|it| it == "yarn") {
                    fill_in(&mut config.fields, &of_args()?.unwrap_or_default(), "yarn_");
                }
                (megatron, Some(config))
            }
            (None, Some(config)) => (Layout::Bridge, Some(config)),
            _ if weights != *folder && !stored.is_legacy => (Layout::Nemo, None),
            _ => (megatron, of_args()?.map(Config::plain)),
        };
        Ok(Self { folder: folder.clone(), weights, layout, stored, config, context, run })
    }

    /// The family that an import recorded in the run's config.
    pub(crate) fn recorded_family(&self) -> Option<&'static Family> {
        Family::named(self.run.recorded_family()?)
    }

    /// The families of the class that the config names.
    pub(crate) fn families(&self) -> Vec<&'static Family> {
        self.context.as_ref().map_or_else(|| self.run.families(), Context::families)
    }

    /// The tokenizer and configs that are kept inside the checkpoint.
    pub(crate) fn own_assets(&self) -> Result<Assets> {
        let named = self.context.as_ref().and_then(Context::tokenizer_name);
        let named = named.filter(|name| !name.contains('/') && !name.starts_with('.'));
        let in_context =
            named.into_iter().chain(["nemo_tokenizer"]).map(|name| format!("context/{name}"));
        let folders = in_context.chain(["tokenizer".into()]).map(|name| self.folder.join(name));
        let mut assets =
            first_folder(folders)?.map_or(Ok(Assets::default()), |it| Assets::in_folder(&it))?;
        if assets.has_tokenizer {
            self.set_tokenizer_class(&mut assets);
        }
        Ok(assets)
    }

    /// The Hub name, folder or file of the tokenizer that the run was given.
    pub(crate) fn tokenizer_name(&self) -> Option<String> {
        let context = self.context.as_ref();
        let in_context = |name| self.folder.join("context").join(name).spelled();
        let file = context.and_then(|it| given(&it.tokenizer, "model_path")?.as_str());
        let named = (context.and_then(Context::tokenizer_name))
            .or_else(|| self.tokenizer_text("tokenizer_model"))
            .or_else(|| self.tokenizer_text("vocab_file"))
            .or_else(|| self.run.source_model());
        file.map(in_context).or(named.map(String::from))
    }

    /// Fetches the tokenizer `name`, and sets it up as the run did.
    pub(crate) fn use_named_tokenizer(&self, name: &str, assets: &mut Assets) -> Result<()> {
        assets.use_tokenizer(name).map_err(|error| {
            error.at("the tokenizer that the checkpoint names").with_hint("pass `--tokenizer`")
        })?;
        self.set_tokenizer_class(assets);
        if let Some(template) = self.tokenizer_text("chat_template") {
            assets.set_chat_template(template);
        }
        Ok(())
    }

    /// The Hub models or folders that may hold the configs of the model from which training
    /// started.
    pub(crate) fn origins(&self) -> impl Iterator<Item = String> {
        self.tokenizer_name().into_iter().chain(self.run.source_model().map(String::from))
    }

    /// The special tokens that the run's settings add to its tokenizer. The tokenizer may have some
    /// of them already.
    pub(crate) fn special_tokens(&self) -> impl Iterator<Item = &str> {
        let keys = ["special_tokens", "tokenizer_special_tokens"];
        let listed = keys.into_iter().find_map(|key| self.tokenizer_setting(key)?.as_array());
        listed.into_iter().flatten().filter_map(Value::as_str)
    }

    /// Sets the tokenizer's class from Megatron's `tokenizer_type`, because a vocabulary file alone
    /// does not say which tokenizer it is for.
    fn set_tokenizer_class(&self, assets: &mut Assets) {
        match self.tokenizer_text("tokenizer_type") {
            Some(kind @ ("BertWordPieceLowerCase" | "BertWordPieceCase")) => assets.configure_tokenizer(
                json!({"tokenizer_class": "BertTokenizer", "do_lower_case": kind.ends_with("LowerCase")}),
            ),
            Some("GPT2BPETokenizer") => assets.configure_tokenizer(json!({"tokenizer_class": "GPT2Tokenizer"})),
            _ => {}
        }
    }

    fn tokenizer_setting(&self, key: &str) -> Option<&Value> {
        [&self.run.tokenizer, &self.stored.args].into_iter().flatten().find_map(|it| given(it, key))
    }

    fn tokenizer_text(&self, key: &str) -> Option<&str> {
        self.tokenizer_setting(key)?.as_str()
    }

    /// The value of an integer setting in the saved config.
    pub(crate) fn number(&self, key: &str) -> Option<u64> {
        given(&self.config.as_ref()?.fields, key)?.as_u64()
    }
}
