//! Element types, and their names in each format.

use std::fmt;
use std::str::FromStr;

use serde::{Serialize, Serializer};
use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

/// The type of a tensor's elements. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dtype(u8);

/// Torch's name, the bytes of an element, torch's storage class, and the name in safetensors.
type Row = (&'static str, u8, Option<&'static str>, Option<&'static str>);

const TABLE: [Row; 29] = [
    ("float64", 8, Some("DoubleStorage"), Some("F64")),
    ("float32", 4, Some("FloatStorage"), Some("F32")),
    ("float16", 2, Some("HalfStorage"), Some("F16")),
    ("bfloat16", 2, Some("BFloat16Storage"), Some("BF16")),
    ("uint8", 1, Some("ByteStorage"), Some("U8")),
    ("float4_e2m1fn_x2", 1, None, Some("F4")),
    ("int64", 8, Some("LongStorage"), Some("I64")),
    ("int32", 4, Some("IntStorage"), Some("I32")),
    ("int16", 2, Some("ShortStorage"), Some("I16")),
    ("int8", 1, Some("CharStorage"), Some("I8")),
    ("uint64", 8, None, Some("U64")),
    ("uint32", 4, None, Some("U32")),
    ("uint16", 2, None, Some("U16")),
    ("bool", 1, Some("BoolStorage"), Some("BOOL")),
    ("complex128", 16, Some("ComplexDoubleStorage"), None),
    ("complex64", 8, Some("ComplexFloatStorage"), Some("C64")),
    ("complex32", 4, None, None),
    ("bcomplex32", 4, None, None),
    ("float8_e4m3fn", 1, None, Some("F8_E4M3")),
    ("float8_e5m2", 1, None, Some("F8_E5M2")),
    ("float8_e4m3fnuz", 1, None, Some("F8_E4M3FNUZ")),
    ("float8_e5m2fnuz", 1, None, Some("F8_E5M2FNUZ")),
    ("float8_e8m0fnu", 1, None, Some("F8_E8M0")),
    ("float8_e5m3fnu", 1, None, None),
    ("bits8", 1, None, None),
    ("bits16", 2, None, None),
    ("bits1x8", 1, None, None),
    ("bits2x4", 1, None, None),
    ("bits4x2", 1, None, None),
];

impl Dtype {
    /// `float64`.
    pub const F64: Self = Self(0);
    /// `float32`.
    pub const F32: Self = Self(1);
    /// `float16`.
    pub const F16: Self = Self(2);
    /// `bfloat16`.
    pub const BF16: Self = Self(3);
    /// `uint8`.
    pub const U8: Self = Self(4);
    /// Two 4-bit floats in a byte.
    pub const F4_PAIR: Self = Self(5);
    pub(crate) const I32: Self = Self(7);
    pub(crate) const I8: Self = Self(9);
    pub(crate) const E4M3: Self = Self(18);
    pub(crate) const E8M0: Self = Self(22);

    /// Torch's name, such as `bfloat16`.
    pub fn name(self) -> &'static str {
        self.row().0
    }

    /// The bytes of one element.
    pub fn size(self) -> u64 {
        self.row().1.into()
    }

    /// Whether this is a float of 16 bits or more. Narrower ones mean nothing without a scale.
    pub fn is_wide_float(self) -> bool {
        self <= Self::BF16
    }

    pub(crate) fn storage_class(self) -> Option<&'static str> {
        self.row().2
    }

    pub(crate) fn safetensors_name(self) -> Option<&'static str> {
        self.row().3
    }

    pub(crate) fn all() -> impl Iterator<Item = Self> {
        (0..TABLE.len() as u8).map(Self)
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        Self::all().find(|dtype| dtype.name() == name)
    }

    /// The type of a NumPy code such as `f4`.
    pub(crate) fn of_numpy(code: &str) -> Option<Self> {
        let bits = 8 * u32::from(code.get(1..)?.parse::<u8>().ok()?);
        match code.as_bytes()[0] {
            b'b' => Self::named("bool"),
            b'i' => Self::named(&format!("int{bits}")),
            b'u' => Self::named(&format!("uint{bits}")),
            b'f' => Self::named(&format!("float{bits}")),
            b'c' => Self::named(&format!("complex{bits}")),
            _ => None,
        }
    }

    fn row(self) -> &'static Row {
        &TABLE[usize::from(self.0)]
    }
}

impl FromStr for Dtype {
    type Err = Error;

    /// Reads torch's name, or a short one such as `bf16` or `fp32`.
    fn from_str(name: &str) -> Result<Self> {
        let name = name.strip_prefix("torch.").unwrap_or(name);
        let short = name.to_uppercase().replace("FP", "F");
        let by_short = || Self::all().find(|it| it.safetensors_name() == Some(&short));
        Self::named(name).or_else(by_short).ok_or_else(|| {
            Error::usage(format!("`{}` is not a dtype", excerpt(name)))
                .with_hint("use a name such as bf16, fp16 or float32")
        })
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl Serialize for Dtype {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self.name())
    }
}
