//! The layout of an `.idx`. It is little-endian and unpadded, so the arrays are misaligned.
//!
//! | Offset | Content |
//! |---|---|
//! | 0 | `MMIDIDX` and two zero bytes |
//! | 9 | `u64` version, 1 |
//! | 17 | `u8` token type |
//! | 18 | `u64` N, the number of sequences |
//! | 26 | `u64` D, the number of documents plus one |
//! | 34 | `i32[N]` lengths, `i64[N]` byte offsets, `i64[D]` first sequences, any `i8[N]` modes |

use serde::{Deserialize, Serialize};
use trainio_core::display::grouped;
use trainio_core::{Error, Result};
use trainio_store::{Fingerprint, Location, Mark};

use super::TokenType;

const MAGIC: &[u8] = b"MMIDIDX\0\0";
const VERSION: u64 = 1;
pub(super) const HEADER_BYTES: usize = 34;

/// How much a token file holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// Documents, empty ones included.
    pub num_documents: u64,
    /// Sequences: whole texts, or sentences.
    pub num_sequences: u64,
    /// Tokens.
    pub num_tokens: u64,
}

/// What the header and the size of an `.idx` say.
#[derive(Clone, Copy, Debug)]
pub(super) struct Header {
    pub token_type: TokenType,
    pub num_sequences: u64,
    pub num_documents: u64,
    pub has_modes: bool,
}

impl Header {
    pub(super) fn to_bytes(self) -> Vec<u8> {
        let Self { token_type, num_sequences, num_documents, .. } = self;
        let counts = [num_sequences, num_documents + 1].map(u64::to_le_bytes);
        [MAGIC, &VERSION.to_le_bytes(), &[token_type as u8], counts.as_flattened()].concat()
    }

    /// Reads the start of an `.idx` of `file_bytes` bytes, and checks that the arrays fill it.
    pub(super) fn parse(start: &[u8], file_bytes: u64) -> Result<Self> {
        trainio_core::text::refuse_lfs_pointer(start)?;
        if !start.starts_with(MAGIC) && !MAGIC.starts_with(start) {
            return Err(Error::bad_input("not a Megatron index: it does not start with `MMIDIDX`"));
        }
        let Some(header) = start.first_chunk::<HEADER_BYTES>() else {
            return Err(damaged(format!("it has {file_bytes} bytes, too few for a header")));
        };
        let number = |at: usize| u64::from_le_bytes(std::array::from_fn(|i| header[at + i]));
        let (version, code, num_sequences, num_starts) =
            (number(9), header[17], number(18), number(26));
        if version != VERSION {
            return Err(Error::unsupported(format!("it has version {version}, not {VERSION}")));
        }
        let token_type = TokenType::ALL.into_iter().find(|&choice| choice as u8 == code);
        let token_type = token_type.ok_or_else(|| damaged(format!("{code} is no token type")))?;
        let num_documents = num_starts.checked_sub(1);
        let num_documents = num_documents.ok_or_else(|| damaged("it has no document list"))?;

        let needed = HEADER_BYTES as u128 + 12 * num_sequences as u128 + 8 * num_starts as u128;
        let has_modes = needed != file_bytes.into();
        if has_modes && needed + num_sequences as u128 != file_bytes.into() {
            let [found, sequences, documents] =
                [file_bytes, num_sequences, num_documents].map(grouped);
            return Err(damaged(format!(
                "it has {found} bytes, but its {sequences} sequences and {documents} documents \
                 need {needed}"
            )));
        }
        Ok(Self { token_type, num_sequences, num_documents, has_modes })
    }
}

pub(super) fn damaged(cause: impl Into<String>) -> Error {
    Error::bad_input(cause).with_hint("the file is cut off or damaged; copy or write it again")
}

pub(super) fn check_checksum(file: &Location, found: Fingerprint, recorded: Mark) -> Result<()> {
    if found == recorded.checksum {
        return Ok(());
    }
    let recorded = recorded.checksum;
    Err(damaged(format!("`{file}` has checksum {found}, but was written with {recorded}")))
}
