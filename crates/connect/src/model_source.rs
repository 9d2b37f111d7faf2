//! A Hugging Face model that is on the Hub or in a folder.

use serde_json::{Value, json};
use trainio_cache::Cache;
use trainio_core::{Error, ErrorKind, Progress, Result};
use trainio_store::{Location, hub};

use crate::assets::{Assets, CONFIG};
use crate::family::Family;
use crate::files::read_object;
use crate::spec::Object;

const ADAPTER_CONFIG: &str = "adapter_config.json";

pub(crate) enum ModelSource {
    Hub(String, hub::Revision),
    Folder(Location),
}

impl ModelSource {
    pub fn find(source: &str, progress: &dyn Progress) -> Result<Self> {
        if let Some(model) = hub::Model::from_uri(source)? {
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

    /// What the cache lists it as.
    pub fn name(&self) -> Result<String> {
        Ok(match self {
            Self::Hub(id, _) => id.clone(),
            Self::Folder(folder) => folder.absolute()?.file_name(),
        })
    }

    /// A hash of every file that an import reads, with the commit standing for a Hub model's weights.
    pub fn identity(&self, progress: &dyn Progress) -> Result<Value> {
        // A model that will be refused is not worth hashing.
        let name = self.name()?;
        Family::of(&self.config(progress)?).map_err(|it| it.at(format!("`{name}`")))?;
        // Offline, a commit's snapshot may lack files that it has later.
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

    /// A note, if the Hub may have a later commit than the one that was taken.
    pub fn staleness(&self) -> Option<String> {
        let Self::Hub(_, revision) = self else { return None };
        revision.staleness()
    }

    /// `from_pretrained` applies an adapter that lies beside a model, so the weights are not all.
    pub fn check_no_adapter(&self) -> Result<()> {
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

    pub fn config(&self, progress: &dyn Progress) -> Result<Object> {
        let (name, folder) = (self.name()?, self.fetch(|name| name == CONFIG, progress)?);
        if folder.join(CONFIG).try_exists()? {
            return read_object(&folder.join(CONFIG));
        }
        self.check_no_adapter()?;
        Err(Error::bad_input(format!("`{name}` has no `{CONFIG}`"))
            .with_hint("`import` takes a Hugging Face model, and `export` makes one"))
    }

    /// A folder with the config and the tokenizer.
    pub fn fetch_assets(&self, progress: &dyn Progress) -> Result<Location> {
        self.fetch(hub::is_asset, progress)
    }

    /// A folder with those and the weights, in one format only.
    pub fn fetch_all(&self, progress: &dyn Progress) -> Result<Location> {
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

    fn fetch(&self, is_wanted: impl Fn(&str) -> bool, progress: &dyn Progress) -> Result<Location> {
        match self {
            Self::Folder(folder) => Ok(folder.clone()),
            Self::Hub(_, revision) => revision.download_if(is_wanted, progress),
        }
    }
}
