//! The URL schemes that trainio supports.

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Scheme {
    S3,
    Google,
    Azure,
    Http,
    Https,
}

impl Scheme {
    pub(crate) const ALL: [Self; 5] =
        [Self::S3, Self::Google, Self::Azure, Self::Http, Self::Https];

    pub(crate) fn name(self) -> &'static str {
        ["s3", "gs", "az", "http", "https"][self as usize]
    }

    pub(crate) fn is_web(self) -> bool {
        matches!(self, Self::Http | Self::Https)
    }
}
