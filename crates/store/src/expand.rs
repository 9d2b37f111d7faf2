//! Expands the names, folders and globs that a user gives into a list of files.

use std::path::{Path, PathBuf};

use glob::{MatchOptions, Pattern};
use trainio_core::{Error, ErrorKind, Result};

use crate::entry::Kind;
use crate::local::found;
use crate::{Entry, Location, remote};

/// The files that `pattern` stands for, sorted by name.
///
/// An existing name is never taken for a glob, so `data[1].jsonl` means that file. A folder stands
/// for all files below it, and `is_wanted` chooses among those. Hidden entries count only where
/// the pattern names them.
pub fn expand(
    pattern: &str,
    is_wanted: &mut dyn FnMut(&Location) -> bool,
) -> Result<Vec<Location>> {
    expand_location(&Location::parse(pattern)?, is_wanted)
}

/// [`expand`] for a pattern that is parsed already.
pub fn expand_location(
    pattern: &Location,
    is_wanted: &mut dyn FnMut(&Location) -> bool,
) -> Result<Vec<Location>> {
    let mut matches = match pattern.kind()? {
        Some(kind) => vec![(pattern.clone(), kind)],
        None if pattern.is_local() => local_matches(pattern)?,
        None => remote_matches(pattern)?,
    };
    if matches.is_empty() {
        let is_glob = pattern.to_string().contains(['*', '?']);
        let cause = if is_glob { "matches no file" } else { "does not exist" };
        return Err(Error::new(ErrorKind::NotFound, format!("`{pattern}` {cause}")));
    }
    matches.sort();
    let mut files = Vec::new();
    for (location, kind) in matches {
        if kind == Kind::Folder {
            walk(&location, &mut Vec::new(), is_wanted, &mut files)?;
        } else {
            files.push(location);
        }
    }
    Ok(files)
}

/// The folder that holds all matches of `pattern`: `data` for `data/*/a.jsonl` and for `data`.
pub fn glob_root(pattern: &Location) -> Result<Location> {
    let is_glob = |location: &Location| location.to_string().contains(WILD);
    let mut root = pattern.clone();
    while is_glob(&root) && root.parent() != root && !root.try_is_folder()? {
        root = root.parent();
    }
    Ok(root)
}

/// Resolves `path` against `base_folder`, whose own name is never treated as a glob. `exists` says
/// whether a name that looks like a glob is really a file's name.
pub fn within_folder(
    base_folder: &Location,
    path: &str,
    exists: impl Fn(&Location) -> bool,
) -> Result<String> {
    if !Location::parse(path)?.is_local() {
        return Ok(path.to_owned());
    }
    let literal = base_folder.join(path);
    if !path.contains(['*', '?', '[']) || exists(&literal) {
        return Ok(literal.spelled());
    }
    Ok(Location::parse(&Pattern::escape(&base_folder.spelled()))?.join(path).spelled())
}

const GLOB: MatchOptions = MatchOptions {
    case_sensitive: true,
    require_literal_separator: false,
    require_literal_leading_dot: true,
};
const WILD: [char; 3] = ['*', '?', '['];

/// Matches a glob on the local disk. The `glob` crate's own walk would treat a failed `stat` as a
/// missing file, and would miss a file that a killed job had moved aside.
fn local_matches(pattern: &Location) -> Result<Vec<(Location, Kind)>> {
    let text = pattern.path().to_string_lossy();
    // A name that is not a valid glob is a missing file like any other.
    if !text.contains(WILD) || Pattern::new(&text).is_err() {
        return Ok(Vec::new());
    }
    let parts: Vec<_> = text.split('/').filter(|part| !matches!(*part, "" | ".")).collect();
    let mut paths = vec![PathBuf::from(if text.starts_with('/') { "/" } else { "" })];
    for (number, &part) in parts.iter().enumerate() {
        let Ok(glob) = Pattern::new(part) else { return Ok(Vec::new()) };
        for folder in std::mem::take(&mut paths) {
            if part == "**" {
                // `**` matches zero folders only if more of the pattern follows.
                paths.extend((number + 1 < parts.len()).then(|| folder.clone()));
                folders_below(&folder, &mut Vec::new(), &mut paths)?;
            } else if part.contains(WILD) {
                let is_match = |it: &PathBuf| glob.matches_with(&file_name(it), GLOB);
                paths.extend(children(&folder)?.into_iter().filter(is_match));
            } else {
                paths.push(folder.join(part));
            }
        }
    }
    paths.sort();
    paths.dedup();
    let mut matches = Vec::new();
    for location in paths.into_iter().map(Location::from) {
        // A dangling link counts as a match, so that reading it fails instead of data being skipped
        // silently.
        let kind = location.kind()?.or_else(|| location.path().is_symlink().then_some(Kind::File));
        let kind = kind.filter(|kind| *kind == Kind::Folder || !text.ends_with('/'));
        matches.extend(kind.map(|kind| (location, kind)));
    }
    Ok(matches)
}

fn file_name(path: &Path) -> std::borrow::Cow<'_, str> {
    path.file_name().unwrap_or_default().to_string_lossy()
}

/// The empty path stands for the working folder, whose entries are named without `./`.
fn as_folder(path: &Path) -> Location {
    if path.as_os_str().is_empty() { Path::new(".") } else { path }.into()
}

/// The entries of `folder`. A file has none.
fn children(folder: &Path) -> Result<Vec<PathBuf>> {
    let location = as_folder(folder);
    let entries = if location.try_is_folder()? { location.list()? } else { Vec::new() };
    Ok(entries.iter().filter_map(|it| Some(folder.join(it.path().file_name()?))).collect())
}

fn folders_below(
    folder: &Path,
    ancestors: &mut Vec<PathBuf>,
    all: &mut Vec<PathBuf>,
) -> Result<()> {
    let resolve = |path: &Path| {
        found(as_folder(path).path().canonicalize())
            .map_err(|it| Error::io("list", path.display(), it))
    };
    let Some(resolved) = resolve(folder)? else { return Ok(()) };
    ancestors.push(resolved);
    for child in children(folder)?.into_iter().filter(|it| !file_name(it).starts_with('.')) {
        // A link back to an enclosing folder would list its files again and again.
        if as_folder(&child).try_is_folder()?
            && resolve(&child)?.is_some_and(|it| !ancestors.contains(&it))
        {
            folders_below(&child, ancestors, all)?;
            all.push(child);
        }
    }
    ancestors.pop();
    Ok(())
}

/// Matches a glob in an object store. It lists only the folders that the pattern can reach, and in
/// those only the names that start with the pattern's literal prefix.
fn remote_matches(pattern: &Location) -> Result<Vec<(Location, Kind)>> {
    let Some((_, key)) = pattern.remote().filter(|(it, _)| !it.is_web()) else {
        return Ok(Vec::new());
    };
    let key = key.to_string_lossy();
    let parts: Vec<_> = key.split('/').filter(|part| !part.is_empty()).collect();
    let Some(first) = parts.iter().position(|part| part.contains(WILD)) else {
        return Ok(Vec::new());
    };
    let mut matches = vec![(pattern.with_path(parts[..first].iter().collect()), Kind::Folder)];
    for (number, &part) in parts.iter().enumerate().skip(first) {
        let Ok(glob) = Pattern::new(part) else { return Ok(Vec::new()) };
        let start = &part[..part.find(WILD).unwrap_or(part.len())];
        let mut folders = std::mem::take(&mut matches);
        while let Some((folder, kind)) = folders.pop() {
            if kind == Kind::File {
                continue;
            }
            let (entries, exists) =
                remote::listing(&folder, start, |name| glob.matches_with(name, GLOB))?;
            let entries =
                entries.into_iter().filter(|it| glob.matches_with(&it.location.file_name(), GLOB));
            let entries = entries.map(|it| (it.location, Kind::of(it.is_folder)));
            if part == "**" {
                // As on disk, `**` matches zero folders only if more of the pattern follows.
                let inner: Vec<_> = entries.filter(|(_, kind)| *kind == Kind::Folder).collect();
                match number + 1 == parts.len() {
                    true => matches.extend(inner.clone()),
                    false => matches.extend(exists.then_some((folder, kind))),
                }
                folders.extend(inner);
            } else {
                matches.extend(entries);
            }
        }
    }
    matches.retain(|(_, kind)| *kind == Kind::Folder || !key.ends_with('/'));
    Ok(matches)
}

fn walk(
    folder: &Location,
    ancestors: &mut Vec<Location>,
    is_wanted: &mut dyn FnMut(&Location) -> bool,
    files: &mut Vec<Location>,
) -> Result<()> {
    // A link back to an enclosing folder would list its files again and again.
    if ancestors.iter().any(|ancestor| ancestor.is_same_file(folder)) {
        return Ok(());
    }
    ancestors.push(folder.clone());
    for Entry { location: entry, is_folder, .. } in folder.entries()? {
        if entry.file_name().starts_with('.') {
            continue;
        } else if is_folder {
            walk(&entry, ancestors, is_wanted, files)?;
        } else if is_wanted(&entry) {
            files.push(entry);
        }
    }
    ancestors.pop();
    Ok(())
}
