//! From stored bytes to UTF-8: decompression, then UTF-16. Both are found from content.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{DecoderResult, Encoding, UTF_16BE, UTF_16LE};
use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result};
use trainio_store::Location;

use crate::limits::cut_off;
use crate::signatures;
use crate::window::Window;

/// How much of a file's start decides its encoding and format.
pub(crate) const SAMPLE_BYTES: usize = 16 << 10;
const BUFFER_BYTES: usize = 32 << 10;
/// The window of `zstd --long=31`, which the library refuses unless asked.
const MAX_ZSTD_WINDOW_LOG: u32 = 31;

/// How a whole file is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Compression {
    /// gzip, with any number of members.
    Gzip,
    /// Zstandard, with any number of frames.
    Zstd,
}

impl Compression {
    pub(crate) fn of(start: &[u8]) -> Option<Self> {
        match start {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            // The second is a skippable frame, with which pzstd starts its files.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Some(Self::Zstd),
            _ => None,
        }
    }
}

/// The text of a file, and how it was stored.
pub(crate) struct Decoded {
    pub window: Window,
    pub compression: Option<Compression>,
    pub is_utf16: bool,
    num_stored_bytes: Arc<AtomicU64>,
}

impl Decoded {
    /// Stored bytes that are known to need no decoding.
    pub fn plain(location: &Location, stored: impl Read + Send + 'static) -> Self {
        let num_stored_bytes = Arc::default();
        let window = Window::new(location, Counted(stored, Arc::clone(&num_stored_bytes)));
        Self { window, compression: None, is_utf16: false, num_stored_bytes }
    }

    /// Decodes `stored` as its first bytes call for, and brings a sample into view.
    pub fn open(location: &Location, stored: impl Read + Send + 'static) -> Result<Self> {
        let Self { mut window, num_stored_bytes, .. } = Self::plain(location, stored);
        window.fill(SAMPLE_BYTES);
        let compression = Compression::of(window.view());
        if let Some(compression) = compression {
            window = decompress(location, window, compression)?;
            window.fill(SAMPLE_BYTES);
        }
        let utf16 = utf16_encoding(window.view());
        if let Some(encoding) = utf16 {
            let utf16 = Utf16 {
                location: location.clone(),
                stored: BufReader::with_capacity(BUFFER_BYTES, window),
                decoder: encoding.new_decoder_without_bom_handling(),
                decoded: io::Cursor::default(),
                is_finished: false,
            };
            window = Window::new(location, utf16);
            window.fill(SAMPLE_BYTES);
        }
        Ok(Self { window, compression, is_utf16: utf16.is_some(), num_stored_bytes })
    }

    /// The stored bytes read since the last call.
    pub fn take_num_stored_bytes(&self) -> u64 {
        self.num_stored_bytes.swap(0, Ordering::Relaxed)
    }
}

struct Counted<R>(R, Arc<AtomicU64>);

impl<R: Read> Read for Counted<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

fn decompress(location: &Location, stored: Window, compression: Compression) -> Result<Window> {
    let stored = BufReader::with_capacity(BUFFER_BYTES, stored);
    let (name, decoder): (_, Box<dyn Read + Send>) = match compression {
        Compression::Gzip => ("gzip", Box::new(flate2::bufread::MultiGzDecoder::new(stored))),
        Compression::Zstd => {
            let failed = |cause| Error::io("decompress", location, cause);
            let mut decoder = zstd::Decoder::with_buffer(stored).map_err(failed)?;
            decoder.window_log_max(MAX_ZSTD_WINDOW_LOG).map_err(failed)?;
            ("zstd", Box::new(decoder))
        }
    };
    Ok(Window::new(location, Archive { location: location.clone(), name, decoder }))
}

/// Puts a decompressor's errors into our words.
struct Archive {
    location: Location,
    name: &'static str,
    decoder: Box<dyn Read + Send>,
}

impl Read for Archive {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.decoder.read(buffer).map_err(|cause| {
            let is_ours = cause.get_ref().is_some_and(|inner| inner.is::<Error>());
            let error = match cause.kind() {
                _ if is_ours || cause.raw_os_error().is_some() => return cause,
                io::ErrorKind::UnexpectedEof => cut_off(&format!("its {} data", self.name)),
                _ => Error::bad_input(format!("the {} data is damaged: {cause}", self.name))
                    .with_hint("copy or download it again"),
            };
            error.at(&self.location).into()
        })
    }
}

fn utf16_encoding(sample: &[u8]) -> Option<&'static Encoding> {
    match sample {
        _ if signatures::foreign_format(sample).is_some() => return None,
        [b'P', b'A', b'R', b'1', ..] => return None,
        [0xff, 0xfe, ..] | [1..=0x7f, 0, 1..=0x7f, 0, ..] => return Some(UTF_16LE),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, 0, 1..=0x7f, ..] => return Some(UTF_16BE),
        _ if !signatures::is_binary(sample) => return None,
        _ => {}
    }
    // Text in another script, with no mark: its spaces and line ends give the byte order away.
    let orders = [(UTF_16LE, u16::from_le_bytes as fn(_) -> _), (UTF_16BE, u16::from_be_bytes)];
    let scored = orders.into_iter().filter_map(|(encoding, unit_of)| {
        let units = || sample.as_chunks().0.iter().map(|&pair| unit_of(pair));
        let is_odd = |c: char| c.is_control() && !c.is_whitespace();
        let num_odd = char::decode_utf16(units()).filter(|c| c.clone().map_or(true, is_odd));
        let num_spaces = units().filter(|unit| matches!(unit, 0x0a | 0x20)).count();
        (num_odd.count() <= sample.len() / 1000 && num_spaces > 0).then_some((num_spaces, encoding))
    });
    scored.max_by_key(|&(num_spaces, _)| num_spaces).map(|(_, encoding)| encoding)
}

/// Reads UTF-16 as UTF-8.
struct Utf16 {
    location: Location,
    stored: BufReader<Window>,
    decoder: encoding_rs::Decoder,
    decoded: io::Cursor<Vec<u8>>,
    is_finished: bool,
}

impl Read for Utf16 {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.is_finished && self.decoded.fill_buf()?.is_empty() {
            let stored = self.stored.fill_buf()?;
            self.is_finished = stored.is_empty();
            let decoded = self.decoded.get_mut();
            decoded.resize(2 * stored.len() + 16, 0);
            let (mut num_read, mut num_written) = (0, 0);
            loop {
                let (from, to) = (&stored[num_read..], &mut decoded[num_written..]);
                let (result, read, written) =
                    self.decoder.decode_to_utf8_without_replacement(from, to, self.is_finished);
                (num_read, num_written) = (num_read + read, num_written + written);
                let DecoderResult::Malformed(..) = result else { break };
                if self.is_finished {
                    decoded.clear();
                    return Err(cut_off("a UTF-16 character").at(&self.location).into());
                }
                // Never valid in UTF-8, so a lone surrogate spoils its own row and no other.
                decoded[num_written] = 0xff;
                num_written += 1;
            }
            decoded.truncate(num_written);
            self.stored.consume(num_read);
            self.decoded.set_position(0);
        }
        self.decoded.read(buffer)
    }
}
