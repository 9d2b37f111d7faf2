//! Building a result once, although many processes may want it at the same time.

use trainio_core::Result;

/// What came of looking for a result.
pub enum Once<T, Claim> {
    /// It is there. The claim comes with it if it had to be taken in order to see that.
    Found(T, Option<Claim>),
    /// It is missing, and the caller holds the sole right to build it.
    Claimed(Claim),
}

/// Looks for a result, and waits for the right to build it if it is missing.
///
/// `find` is first called without the claim, so that readers of a finished result neither queue nor
/// need the right to write. It is called again with the claim, because the process that held it
/// may have built the result meanwhile.
pub fn find_or_claim<T, Claim>(
    claim: impl FnOnce() -> Result<Claim>,
    mut find: impl FnMut(Option<&mut Claim>) -> Result<Option<T>>,
) -> Result<Once<T, Claim>> {
    if let Some(found) = find(None)? {
        return Ok(Once::Found(found, None));
    }
    let mut claim = claim()?;
    Ok(match find(Some(&mut claim))? {
        Some(found) => Once::Found(found, Some(claim)),
        None => Once::Claimed(claim),
    })
}
