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
}

impl ModelSource {
    pub(crate) fn find(source: &str, progress: &dyn Progress) -> Result<Self> {
        if let Some(model) = hub::Repository::from_uri(source)? {
            return Ok(Self::Hub(model.id().into(), model.resolve_with_progress(progress)?));
        }
        let folder = Location::parse(source)?;
        trainio_cache::recover(&folder)?;
        if folder.try_is_folder()? {
            return Ok(Self::Folder(folder));
        }
        let (kind, fault) = match folder.try_exists()? {
            true => (ErrorKind::BadInput, "is a file"),
            false => (ErrorKind::NotFound, "does not exist"),
        };
        Err(Error::new(kind, format!("`{folder}` {fault}"))
            .with_hint("give a model's folder, or a Hub model as hf://org/name"))
    }

    /// The name under which the cache lists the model.
    pub(crate) fn name(&self) -> Result<String> {
        Ok(match self {
            Self::Hub(id, _) => id.clone(),
            Self::Folder(folder) => folder.absolute()?.file_name(),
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
            Self::Folder(folder) => {
                let files = trainio_checkpoint::open(folder)?.files;
                let weights = Cache::standard()?.fingerprint_files(folder, &files, progress)?;
                json!({"weights": weights, "config_and_tokenizer": assets})
            }
        })
    }

    /// A note for the user, if the Hub may have a newer commit than the one used.
    pub(crate) fn staleness(&self) -> Option<String> {
        let Self::Hub(_, revision) = self else { return None };
        revision.staleness()
    }

    /// Fails if there is an adapter beside the model. `from_pretrained` would apply it, so
    /// converting only the base weights would give a different model.
    pub(crate) fn check_no_adapter(&self) -> Result<()> {
        let has_adapter = match self {
            Self::Hub(_, revision) => revision.files().iter().any(|it| it == ADAPTER_CONFIG),
            Self::Folder(folder) => folder.join(ADAPTER_CONFIG).try_exists()?,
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
            .with_hint("`import` takes a Hugging Face model, and `export` makes one"))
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
            Self::Folder(folder) => Ok(folder.clone()),
            Self::Hub(_, revision) => revision.download_if(is_wanted, progress),
        }
    }
}
