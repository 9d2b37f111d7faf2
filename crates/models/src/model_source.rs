//! A Hugging Face model that is on the Hub or in a folder.

use serde_json::{Value, json};
use trainio_cache::Cache;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, hub};

use crate::assets::{Assets, CONFIG};
use crate::files::read_object;
use crate::own_code;
use crate::settings::Object;

const ADAPTER_CONFIG: &str = "adapter_config.json";

pub(crate) enum ModelSource {
    Hub(String, hub::Revision),
    Folder(Location),
    /// The newest step in a trainer's output folder, with notes on the steps that were passed over.
    Step(Location, Vec<String>),
}

impl ModelSource {
    pub(crate) fn find(source: &str, progress: &dyn Progress) -> Result<Self> {
        if let Some(model) = hub::Repository::from_uri(source)? {
            return Ok(Self::Hub(model.id().into(), model.resolve_with_progress(progress)?));
        }
        let folder = Location::parse(source)?;
        trainio_cache::recover(&folder)?;
        if folder.try_is_folder()? {
            return Ok(Self::newest_step(&folder)?.unwrap_or(Self::Folder(folder)));
        }
        let (kind, fault) = match folder.try_exists()? {
            true => (ErrorKind::BadInput, "is a file"),
            false => (ErrorKind::NotFound, "does not exist"),
        };
        Err(Error::new(kind, format!("`{folder}` {fault}"))
            .with_hint("give a model's folder, or a Hub model as hf://org/name"))
    }

    /// The step that a `Trainer`'s output folder stands for, if it has no final model of its own.
    fn newest_step(folder: &Location) -> Result<Option<Self>> {
        let is_step = |entry: &Location| {
            let name = entry.file_name();
            let number = name.strip_prefix("checkpoint-").or(name.strip_prefix("checkpoint_"));
            number.is_some_and(|it| it.parse::<u64>().is_ok())
        };
        let steps: Vec<_> = folder.list()?.into_iter().filter(is_step).collect();
        if steps.is_empty() {
            return Ok(None);
        }
        let opened = match trainio_checkpoint::open(folder) {
            // Some callers want only the config.
            Err(_) if folder.join(CONFIG).try_exists()? => return Ok(None),
            opened => opened?,
        };
        let holds_weights = |step: &Location| {
            let prefix = format!("{step}/");
            opened.files.iter().any(|file| file.to_string().starts_with(&prefix))
        };
        Ok(steps.into_iter().find(holds_weights).map(|step| Self::Step(step, opened.notes.clone())))
    }

    /// The name under which the cache lists the model.
    pub(crate) fn name(&self) -> Result<String> {
        Ok(match self {
            Self::Hub(id, _) => id.clone(),
            Self::Folder(folder) | Self::Step(folder, _) => folder.absolute()?.file_name(),
        })
    }

    /// Identifies the content of every file that an import reads. A Hub model's weights are
    /// identified by the commit instead of a hash.
    pub(crate) fn identity(&self, progress: &dyn Progress) -> Result<Value> {
        // These files are hashed even for a Hub model, because an offline snapshot of a commit may
        // lack files that are downloaded later.
        let assets = Assets::in_folder(&self.fetch_assets(progress)?)?.files.fingerprint();
        Ok(match self {
            Self::Hub(id, revision) => {
                json!({"hub": id, "commit": revision.commit(), "config_and_tokenizer": assets})
            }
            Self::Folder(folder) | Self::Step(folder, _) => {
                let files = trainio_checkpoint::open(folder)?.files;
                let weights = Cache::standard()?.fingerprint_files(folder, &files, progress)?;
                json!({"weights": weights, "config_and_tokenizer": assets})
            }
        })
    }

    /// A note for the user, if there may be a newer commit or step than the one used.
    pub(crate) fn staleness(&self) -> Option<String> {
        match self {
            Self::Hub(_, revision) => revision.staleness(),
            Self::Step(_, notes) if !notes.is_empty() => Some(notes.join("; ")),
            _ => None,
        }
    }

    /// Fails if there is an adapter beside the model. `from_pretrained` would apply it, so
    /// converting only the base weights would give a different model.
    pub(crate) fn check_no_adapter(&self) -> Result<()> {
        let has_adapter = match self {
            Self::Hub(_, revision) => revision.files().iter().any(|it| it == ADAPTER_CONFIG),
            Self::Folder(folder) | Self::Step(folder, _) => {
                folder.join(ADAPTER_CONFIG).try_exists()?
            }
        };
        if has_adapter {
            return Err(Error::bad_input(format!("`{}` holds an adapter", self.name()?))
                .with_hint("merge it first with `trainio convert --merge-adapter`"));
        }
        Ok(())
    }

    pub(crate) fn config(&self, progress: &dyn Progress) -> Result<Object> {
        let (name, folder) = (self.name()?, self.fetch(|name| name == CONFIG, progress)?);
        if folder.join(CONFIG).try_exists()? {
            return read_object(&folder.join(CONFIG));
        }
        self.check_no_adapter()?;
        Err(Error::bad_input(format!("`{name}` has no `{CONFIG}`"))
            .with_hint("`import` takes a Hugging Face model, which `convert` makes from a trainer's save and `export` from Megatron's"))
    }

    /// A folder with the config and the tokenizer.
    pub(crate) fn fetch_assets(&self, progress: &dyn Progress) -> Result<Location> {
        self.fetch(|name| hub::is_asset(name) || own_code::is_module(name), progress)
    }

    /// A folder with the config, the tokenizer and the weights. Only one format of weights is
    /// downloaded.
    pub(crate) fn fetch_all(&self, progress: &dyn Progress) -> Result<Location> {
        let folder = self.fetch_assets(progress)?;
        match self {
            Self::Hub(id, revision) if !revision.download_weights(&hub::WEIGHTS, progress)? => {
                Err(Error::unsupported(format!(
                    "`{id}` has no weights as safetensors or in torch's format"
                )))
            }
            _ => Ok(folder),
        }
    }

    pub(crate) fn fetch(
        &self,
        is_wanted: impl Fn(&str) -> bool,
        progress: &dyn Progress,
    ) -> Result<Location> {
        match self {
            Self::Folder(folder) | Self::Step(folder, _) => Ok(folder.clone()),
            Self::Hub(_, revision) => revision.download_if(is_wanted, progress),
        }
    }
}
