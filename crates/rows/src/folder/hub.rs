//! Data sets on the Hugging Face Hub. Only the files of the chosen subset and split are downloaded.

use glob::{MatchOptions, Pattern};
use trainio_core::{Error, Progress, Result, display};
use trainio_store::hub::Repository;

use super::card::README;
use super::{Found, saved};
use crate::ReadOptions;
use crate::names::{self, Role};

/// Chooses and downloads the files of `name`, which is `hf://datasets/org/name[@revision][/path]`.
pub(super) fn download(
    name: &str,
    options: &ReadOptions,
    progress: &dyn Progress,
) -> Result<Found> {
    let (repository, path) = Repository::parse_dataset(name)?;
    let revision = repository.resolve_with_progress(progress)?;
    let describes_layout = |file: &str| {
        file == README
            || file.rsplit('/').next().is_some_and(|it| [saved::STATE, saved::SPLITS].contains(&it))
    };
    let root = revision.download_if(describes_layout, progress)?;
    if !revision.is_listed() {
        return Err(Error::bad_input(format!("the Hub's cache may hold only a part of `{name}`"))
            .with_hint(format!(
                "run once with access to the Hub, or give the folder `{root}` to use it as it is"
            )));
    }
    let is_file = revision.files().iter().any(|file| file == path);
    let glob = Pattern::new(path).ok().filter(|_| !is_file);
    let matching = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
    let is_below = |file: &str| {
        let mut ends = file.match_indices('/').map(|(at, _)| at).chain([file.len()]);
        path.is_empty()
            || glob
                .as_ref()
                .is_some_and(|it| ends.any(|end| it.matches_with(&file[..end], matching)))
    };
    let snapshot =
        Some((root.clone(), format!("hf://datasets/{}@{}", repository.id(), revision.commit())));
    let mut found = Found { snapshot, is_folder: !is_file, ..Found::default() };
    let is_hidden = |file: &str| file.split('/').any(|part| part.starts_with('.'));
    let is_wanted =
        |file: &&String| if is_file { *file == path } else { is_below(file) && !is_hidden(file) };
    for location in revision.files().iter().filter(is_wanted).map(|file| root.join(file)) {
        match names::role(&location) {
            _ if is_file => found.files.push((location, None)),
            Role::Description => {}
            role if role == Role::Data || options.input_format.is_some() => {
                found.files.push((location, None))
            }
            _ => found.passed_over.push(location),
        }
    }
    found.fall_back_on_workbooks();
    if found.files.is_empty() {
        let all = display::names(revision.files());
        let hint = match revision.files().iter().any(|file| file.ends_with(".py")) {
            true => "scripts are not run, so try the revision `refs/convert/parquet`",
            false => "name one of its files, or pass `--input-format`",
        };
        return Err(Error::bad_input(format!(
            "`{name}` holds no data file; the data set has {all}"
        ))
        .with_hint(hint));
    }
    found.files.sort_by(|a, b| a.0.cmp(&b.0));
    if found.is_folder {
        saved::keep_listed(&mut found, |file| {
            Ok(revision.files().contains(&file.path_below(&root)))
        })?;
        found.choose(name, (&root, path), options)?;
    }
    let chosen: Vec<_> = found.files.iter().map(|(file, _)| file.path_below(&root)).collect();
    revision.download(&chosen, progress)?;
    found.notes.extend(revision.staleness().map(|note| format!("`{name}`: {note}")));
    Ok(found)
}
