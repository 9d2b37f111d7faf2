//! Decides which family a checkpoint is exported as.

use trainio_core::display::names;
use trainio_core::{Error, Result};

use crate::family::{FAMILIES, Family};
use crate::report::Remarks;
use crate::spec::Spec;

/// A family whose config expresses `spec` exactly.
///
/// `recorded` is the family that the model was imported as, and `of_class` are those of the class
/// that the checkpoint's config names. Another family is chosen only if none of these is exact.
pub(crate) fn choose_family(
    spec: &Spec,
    recorded: Option<&'static Family>,
    of_class: &[&'static Family],
    remarks: &mut Remarks,
) -> Result<&'static Family> {
    let holds = |family: &&Family| family.check_holds("", spec).is_ok();
    if let Some(family) = recorded.filter(holds) {
        return Ok(family);
    }
    let named = || recorded.into_iter().chain(of_class.iter().copied());
    let exact: Vec<_> = FAMILIES.into_iter().filter(holds).collect();
    let Some(family) = named().find(holds).or(exact.first().copied()) else {
        return Err(why_none_holds(spec, named().chain(FAMILIES)));
    };
    if let Some(Err(lack)) = recorded.map(|it| it.check_holds(&format!("`{}`", it.name), spec)) {
        remarks.note(format!("{}, so the export is a `{}` model", lack.message(), family.name));
    } else if named().next().is_none() && exact.len() > 1 {
        remarks.note(format!(
            "the checkpoint does not record its family, and {} all hold its model exactly; \
             `--config` chooses another than the first",
            names(exact.iter().map(|it| it.name))
        ));
    }
    Ok(family)
}

/// Names the settings that the nearest of these families lacks.
fn why_none_holds(spec: &Spec, families: impl Iterator<Item = &'static Family>) -> Error {
    let tried = families.filter_map(|family| Some((family, family.reread(spec).ok()?)));
    let nearest = tried.min_by_key(|(_, reread)| spec.differences(reread).len());
    let lack = nearest.and_then(|(family, reread)| {
        spec.check_round_trip(&format!("the nearest family, `{}`,", family.name), &reread).err()
    });
    let error = lack.unwrap_or_else(|| Error::unsupported("no known family is like this model"));
    match spec.mtp_num_layers {
        0 => error,
        _ => error.with_hint("`--mtp drop` exports the model without its MTP head"),
    }
}
