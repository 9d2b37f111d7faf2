//! The types that a `.bin` may store, and runs of such values.

use std::fmt;
use std::ops::Range;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, display};

/// How one token is stored. The discriminants are the codes in the `.idx`; the names are NumPy's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
#[expect(missing_docs, reason = "the names are those of the types")]
pub enum TokenType {
    U8 = 1,
    I8 = 2,
    I16 = 3,
    I32 = 4,
    I64 = 5,
    F64 = 6,
    F32 = 7,
    U16 = 8,
}

/// Evaluates `$body` with `$Value` as the Rust type of a [`TokenType`].
macro_rules! with_value_type {
    ($token_type:expr, $Value:ident => $body:expr) => {
        with_value_type!($token_type, $Value => $body;
            U8 u8, I8 i8, I16 i16, I32 i32, I64 i64, F64 f64, F32 f32, U16 u16)
    };
    ($token_type:expr, $Value:ident => $body:expr; $($variant:ident $rust:ty),+) => {
        match $token_type {
            $(TokenType::$variant => {
                type $Value = $rust;
                $body
            })+
        }
    };
}

impl TokenType {
    /// Every type, in the order of their codes.
    pub const ALL: [Self; 8] =
        [Self::U8, Self::I8, Self::I16, Self::I32, Self::I64, Self::F64, Self::F32, Self::U16];

    /// Megatron's choice for ids below `vocab_size`, which must be the largest id plus one.
    pub fn for_vocab_size(vocab_size: u64) -> Self {
        match vocab_size {
            ..65_500 => Self::U16,
            65_500..=0x8000_0000 => Self::I32,
            _ => Self::I64,
        }
    }

    /// NumPy's name for the type.
    pub fn name(self) -> &'static str {
        ["uint8", "int8", "int16", "int32", "int64", "float64", "float32", "uint16"]
            [self as usize - 1]
    }

    /// The size of one token.
    #[inline]
    pub fn num_bytes(self) -> usize {
        with_value_type!(self, Value => size_of::<Value>())
    }

    /// The largest id up to which this type represents every id exactly.
    pub fn max_id(self) -> u32 {
        match self {
            Self::U8 => u8::MAX.into(),
            Self::I8 => i8::MAX as u32,
            Self::I16 => i16::MAX as u32,
            Self::U16 => u16::MAX.into(),
            Self::I32 => i32::MAX as u32,
            Self::F32 => 1 << f32::MANTISSA_DIGITS,
            Self::I64 | Self::F64 => u32::MAX,
        }
    }

    /// Appends `ids` to `bytes` as this type, unless one of them does not fit.
    pub(super) fn encode(self, ids: &[u32], bytes: &mut Vec<u8>) -> Result<()> {
        // An OR is the cheapest upper bound in SIMD, and is exact for all limits but `float32`'s.
        let bound = ids.iter().fold(0, |bits, id| bits | id);
        if bound > self.max_id()
            && let Some(id) = ids.iter().find(|&&id| id > self.max_id())
        {
            return Err(Error::bad_input(format!("token id {id} does not fit in `{self}`"))
                .with_hint("store the tokens in a wider type"));
        }
        with_value_type!(self, Value => {
            bytes.extend(ids.iter().flat_map(|&id| (id as Value).to_le_bytes()));
        });
        Ok(())
    }
}

impl fmt::Display for TokenType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for TokenType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|choice| choice.name() == name).ok_or_else(|| {
            Error::usage(format!("`{name}` is not a token type"))
                .with_hint(format!("choose from {}", display::names(Self::ALL)))
        })
    }
}

impl From<TokenType> for String {
    fn from(token_type: TokenType) -> Self {
        token_type.name().to_owned()
    }
}

impl TryFrom<String> for TokenType {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        name.parse()
    }
}

/// A run of tokens as they are stored: little-endian, of any [`TokenType`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tokens<'a> {
    token_type: TokenType,
    bytes: &'a [u8],
}

#[allow(clippy::unnecessary_cast, reason = "each cast is written once for all eight types")]
impl<'a> Tokens<'a> {
    /// The whole tokens in `bytes`.
    #[inline]
    pub fn new(token_type: TokenType, bytes: &'a [u8]) -> Self {
        Self { token_type, bytes: &bytes[..bytes.len() & !(token_type.num_bytes() - 1)] }
    }

    /// How each token is stored.
    pub fn token_type(&self) -> TokenType {
        self.token_type
    }

    /// The stored bytes.
    pub fn as_bytes(&self) -> &'a [u8] {
        self.bytes
    }

    /// The number of tokens.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() >> self.token_type.num_bytes().trailing_zeros()
    }

    /// Whether there are no tokens.
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    /// The tokens in `range`, if it lies within these.
    #[inline]
    pub fn get(&self, range: Range<usize>) -> Option<Self> {
        let size = self.token_type.num_bytes();
        let bytes = self.bytes.get(range.start.checked_mul(size)?..range.end.checked_mul(size)?)?;
        Some(Self { bytes, ..*self })
    }

    /// Calls `each` with every value. Floats lose their fraction, as in NumPy's `astype`.
    #[inline]
    pub fn for_each(&self, mut each: impl FnMut(i64)) {
        with_value_type!(self.token_type, Value => {
            let values = self.bytes.as_chunks().0.iter();
            values.for_each(|bytes| each(Value::from_le_bytes(*bytes) as i64));
        });
    }

    /// Appends every value to `values`, converted as by [`Tokens::for_each`].
    #[inline]
    pub fn append_to(&self, values: &mut Vec<i64>) {
        with_value_type!(self.token_type, Value => {
            let stored = self.bytes.as_chunks().0.iter();
            trainio_cpu::vectorized(|| values.extend(stored.map(|bytes| Value::from_le_bytes(*bytes) as i64)));
        });
    }

    /// Appends every value to `ids`. One that does not fit in 32 bits becomes `u32::MAX`.
    #[inline]
    pub fn append_ids(&self, ids: &mut Vec<u32>) {
        with_value_type!(self.token_type, Value => {
            let stored = self.bytes.as_chunks().0.iter();
            let id = |bytes: &_| (Value::from_le_bytes(*bytes) as i64).try_into().unwrap_or(u32::MAX);
            trainio_cpu::vectorized(|| ids.extend(stored.map(id)));
        });
    }

    /// Prefetches the first tokens into the CPU cache. The hardware prefetcher loads the rest.
    #[inline]
    pub fn warm(&self) {
        const LINE_BYTES: usize = 64;
        const MAX_LINES: usize = 64;
        self.bytes
            .chunks(LINE_BYTES)
            .take(MAX_LINES)
            .for_each(|line| trainio_cpu::prefetch(line.as_ptr()));
    }

    /// The values as ids for a tokenizer.
    pub fn to_ids(&self) -> Result<Vec<u32>> {
        let mut values = Vec::new();
        self.append_to(&mut values);
        let not_an_id = |value| Error::bad_input(format!("{value} is not a token id"));
        values.into_iter().map(|value| u32::try_from(value).map_err(|_| not_an_id(value))).collect()
    }
}
