//! From the names, folders and globs that a user gives to a list of files.

use trainio_core::{Error, ErrorKind, Result};

use crate::Location;

/// The files that `pattern` stands for, sorted by name.
///
/// An existing name is never taken for a glob, so `data[1].jsonl` means that file. A folder stands
/// for all files below it, and `is_wanted` chooses among those. Hidden entries count only where
/// the pattern names them.
pub fn expand(
    pattern: &str,
    is_wanted: &mut dyn FnMut(&Location) -> bool,
) -> Result<Vec<Location>> {
    let literal = Location::parse(pattern)?;
    let matches = if literal.exists() { vec![literal] } else { glob_matches(pattern)? };
    let mut files = Vec::new();
    for location in matches {
        if location.is_folder() {
            walk(&location, &mut Vec::new(), is_wanted, &mut files)?;
        } else {
            files.push(location);
        }
    }
    Ok(files)
}

fn glob_matches(pattern: &str) -> Result<Vec<Location>> {
    let options =
        glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let mut matches = Vec::new();
    // A name that is not a valid glob is a missing file like any other.
    for path in glob::glob_with(pattern, options).into_iter().flatten() {
        let path = path.map_err(|cause| Error::io("list", pattern, cause.into()))?;
        matches.push(Location::from(path));
    }
    if matches.is_empty() {
        let cause = if pattern.contains(['*', '?']) { "matches no file" } else { "does not exist" };
        return Err(Error::new(ErrorKind::NotFound, format!("`{pattern}` {cause}")));
    }
    matches.sort();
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
    for entry in folder.list()?.into_iter().filter(|entry| !entry.file_name().starts_with('.')) {
        if entry.is_folder() {
            walk(&entry, ancestors, is_wanted, files)?;
        } else if is_wanted(&entry) {
            files.push(entry);
        }
    }
    ancestors.pop();
    Ok(())
}
