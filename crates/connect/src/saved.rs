//! A checkpoint that NeMo, Bridge or Megatron saved: which step, and what lies beside its tensors.

use serde_json::{Value, json};
use trainio_core::display::{excerpt, names};
use trainio_core::{Error, ErrorKind, Result};
use trainio_store::Location;

use crate::assets::Assets;
use crate::bridge::{self, LATEST_STATE, RUN_CONFIG};
use crate::files::read_object;
use crate::megatron::stored::Stored;
use crate::megatron::{TRACKER, args};
use crate::nemo::Context;
use crate::report::{Layout, Remarks};
use crate::spec::{Object, given};

pub(crate) struct Saved {
    /// The folder of the one step.
    pub folder: Location,
    /// Where its tensors are.
    pub weights: Location,
    pub layout: Layout,
    pub stored: Stored,
    /// Its own config, under megatron-core's names.
    pub config: Option<Object>,
    pub context: Option<Context>,
    run_config: Option<Object>,
}

impl Saved {
    pub fn open(source: &Location, step: Option<u64>, remarks: &mut Remarks) -> Result<Self> {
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
        if is_unfinished(folder) {
            return Err(Error::bad_input(
                "it is an unfinished save: NeMo's `-unfinished` marker is beside it",
            )
            .with_hint("wait for the save to end, or use an earlier one"));
        } else if is_hugging_face(folder) {
            return Err(Error::bad_input("it is a Hugging Face model already")
                .with_hint("`trainio import` converts it for NeMo, Bridge or Megatron"));
        }
        let inner =
            |name| Some(folder.join(name)).filter(Location::is_folder).unwrap_or(folder.clone());
        let (weights, context) = (inner("weights"), Context::read(&inner("context"))?);
        let run_config = Some(folder.join(RUN_CONFIG)).filter(Location::exists);
        let run_config = run_config.as_ref().map(read_object).transpose()?;
        let of_bridge = run_config.as_ref().map(bridge::model_config).transpose()?.flatten();
        let mut stored = Stored::open(&weights, remarks)?;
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
        let (layout, config) = match (&context, of_bridge) {
            (Some(context), _) => (Layout::Nemo, Some(context.config.clone())),
            (None, Some(config)) => (Layout::Bridge, Some(config)),
            _ if stored.is_legacy => (Layout::MegatronLegacy, of_args()?),
            _ if weights != *folder => (Layout::Nemo, None),
            _ => (Layout::Megatron, of_args()?),
        };
        Ok(Self { folder: folder.clone(), weights, layout, stored, config, context, run_config })
    }

    /// The tokenizer and configs that are kept inside the checkpoint.
    pub fn own_assets(&self) -> Result<Assets> {
        let named = self.context.as_ref().and_then(Context::tokenizer_name);
        let named = named.filter(|name| !name.contains('/') && !name.starts_with('.'));
        let in_context =
            named.into_iter().chain(["nemo_tokenizer"]).map(|name| format!("context/{name}"));
        let mut folders = in_context.chain(["tokenizer".into()]).map(|name| self.folder.join(name));
        folders.find(Location::is_folder).map_or(Ok(Assets::default()), |it| Assets::in_folder(&it))
    }

    /// Fetches the tokenizer that the checkpoint only names. Gives that name, if there is one.
    pub fn add_named_tokenizer(&self, assets: &mut Assets) -> Result<Option<String>> {
        let args = self.stored.args.clone().unwrap_or_default();
        let of_nemo = self.context.as_ref().map(|it| it.tokenizer.clone()).unwrap_or_default();
        let text =
            |config: &Object, key| given(config, key).and_then(Value::as_str).map(String::from);
        let in_context = |name: String| self.folder.join("context").join(name).spelled();
        let named = (text(&of_nemo, "model_path").map(in_context))
            .or_else(|| Some(self.context.as_ref()?.tokenizer_name()?.into()))
            .or_else(|| bridge::tokenizer_name(self.run_config.as_ref()?))
            .or_else(|| text(&args, "tokenizer_model").or(text(&args, "vocab_file")));
        let Some(named) = named else { return Ok(None) };
        assets.use_tokenizer(&named).map_err(|error| {
            error.at("the tokenizer that the checkpoint names").with_hint("pass --tokenizer")
        })?;
        match text(&args, "tokenizer_type").as_deref() {
            Some(kind @ ("BertWordPieceLowerCase" | "BertWordPieceCase")) => assets.configure_tokenizer(
                json!({"tokenizer_class": "BertTokenizer", "do_lower_case": kind.ends_with("LowerCase")}),
            ),
            Some("GPT2BPETokenizer") => assets.configure_tokenizer(json!({"tokenizer_class": "GPT2Tokenizer"})),
            _ => {}
        }
        Ok(Some(named))
    }

    /// A whole number in its config.
    pub fn number(&self, key: &str) -> Option<u64> {
        given(self.config.as_ref()?, key)?.as_u64()
    }
}

fn is_hugging_face(folder: &Location) -> bool {
    folder.join("config.json").exists() && !folder.join(".metadata").exists()
}

fn is_unfinished(folder: &Location) -> bool {
    folder
        .absolute()
        .is_ok_and(|it| it.parent().join(format!("{}-unfinished", it.file_name())).exists())
}

/// The step in a name that Megatron or NeMo gave a folder.
fn step_in_name(name: &str) -> Option<u64> {
    if let Some(digits) = name.strip_prefix("iter_") {
        return digits.parse().ok();
    }
    let rest = name.rsplit_once("step=").filter(|_| !name.starts_with('.'))?.1;
    rest.split(|it: char| !it.is_ascii_digit()).next()?.parse().ok()
}

/// The folder of the wanted step, or else of the latest, and that step if its name says.
fn find_step(
    source: &Location,
    wanted: Option<u64>,
    remarks: &mut Remarks,
) -> Result<(Location, Option<u64>)> {
    // NeMo names its folders with a suffix that they do not have.
    let source = source.strip_suffix(".ckpt").filter(Location::is_folder).unwrap_or(source.clone());
    if !source.is_folder() {
        let (kind, fault) = match source.try_exists()? {
            true => (ErrorKind::Unsupported, "is a file, such as NeMo 1 saves"),
            false => (ErrorKind::NotFound, "does not exist"),
        };
        return Err(Error::new(kind, format!("`{source}` {fault}"))
            .with_hint("give a folder that NeMo 2, Megatron-Bridge or Megatron saved"));
    } else if source.file_name() == "weights" && source.parent().join("context").is_folder() {
        return Ok((source.parent(), None));
    }
    let listed = source.list()?.into_iter().filter(|it| it.is_folder());
    let mut steps: Vec<_> =
        listed.filter_map(|it| Some((step_in_name(&it.file_name())?, it))).collect();
    // An export is often named after its step, and put beside it.
    steps.retain(|(_, folder)| !is_hugging_face(folder));
    steps.sort();
    let has_tracker = [TRACKER, LATEST_STATE].iter().any(|name| source.join(name).exists());
    if steps.is_empty() && !has_tracker {
        return Ok((source, None));
    }
    let wanted = match wanted {
        Some(step) => Some(step),
        None if has_tracker => match tracked_step(&source)? {
            None => return Ok((source.join("release"), None)),
            step => step,
        },
        None => None,
    };
    let mut candidates = steps.iter().rev().filter(|(step, folder)| match wanted {
        Some(wanted) => *step == wanted,
        None => {
            let is_whole = !is_unfinished(folder);
            if !is_whole {
                remarks.note(format!("passed over `{}`, an unfinished save", folder.file_name()));
            }
            is_whole
        }
    });
    let (step, folder) = candidates.next().ok_or_else(|| {
        let what = wanted.map_or("finished step".into(), |step| format!("step {step}"));
        Error::new(ErrorKind::NotFound, format!("`{source}` has no {what}"))
            .with_hint(format!("its steps: {}", names(steps.iter().map(|(step, _)| step))))
    })?;
    // NeMo's names count from 0 and its files from 1; users know a checkpoint by its name.
    Ok((folder.clone(), Some(*step)))
}

/// The step that a run last finished saving. `None` stands for `release`.
fn tracked_step(root: &Location) -> Result<Option<u64>> {
    let tracker = root.join(TRACKER);
    let text = if tracker.exists() {
        tracker.read_text()?.trim().to_owned()
    } else {
        let state = trainio_checkpoint::open(&root.join(LATEST_STATE))?.root.tensors()?;
        let step = state.iter().find(|(name, it)| name == "step" && it.shape().is_empty());
        step.map(|(_, it)| it.values()).transpose()?.map(|it| it[0].to_string()).unwrap_or_default()
    };
    match text.parse() {
        Ok(step) => Ok(Some(step)),
        Err(_) if text == "release" => Ok(None),
        Err(_) => {
            Err(Error::bad_input(format!("`{root}` gives `{}` as its latest step", excerpt(&text)))
                .with_hint("choose one with --step"))
        }
    }
}
