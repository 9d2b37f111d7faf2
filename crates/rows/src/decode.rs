//! Turns stored bytes into UTF-8, by decompressing them and then decoding the text.

use std::io::{self, BufRead, BufReader, Read};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use encoding_rs::{DecoderResult, Encoding, UTF_8};
use trainio_core::{Error, Result};
use trainio_store::Location;

use crate::limits::cut_off;
use crate::lines::UNDECODABLE;
use crate::signatures::{self, Compression, binary_format};
use crate::window::Window;

/// How much of a file's start decides its format.
pub(crate) const SAMPLE_BYTES: usize = 16 << 10;
const BUFFER_BYTES: usize = 32 << 10;
/// The window size of `zstd --long=31`, which the library refuses by default.
const MAX_ZSTD_WINDOW_LOG: u32 = 31;

/// The text of a file, and how it was stored.
pub(crate) struct Decoded {
    pub window: Window,
    pub compression: Option<Compression>,
    pub encoding: &'static Encoding,
    /// Whether a byte-order mark gave the encoding.
    pub has_bom: bool,
    num_stored_bytes: Arc<AtomicU64>,
}

impl Decoded {
    /// Stored bytes that are known to need no decoding.
    pub(crate) fn plain(location: &Location, stored: impl Read + Send + 'static) -> Self {
        let num_stored_bytes = Arc::default();
        let window = Window::new(location, Counted(stored, Arc::clone(&num_stored_bytes)));
        Self { window, compression: None, encoding: UTF_8, has_bom: false, num_stored_bytes }
    }

    /// Text that was converted from a file of `num_stored_bytes`.
    pub(crate) fn converted(location: &Location, text: Vec<u8>, num_stored_bytes: u64) -> Self {
        let window = Window::new(location, io::Cursor::new(text));
        let num_stored_bytes = Arc::new(num_stored_bytes.into());
        Self { window, compression: None, encoding: UTF_8, has_bom: false, num_stored_bytes }
    }

    /// Decompresses and decodes `stored`, and reads a sample of its start into the window.
    /// `default_encoding` is used for text that has no byte-order mark.
    pub(crate) fn open(
        location: &Location,
        stored: impl Read + Send + 'static,
        default_encoding: &'static Encoding,
    ) -> Result<Self> {
        let Self { mut window, num_stored_bytes, .. } = Self::plain(location, stored);
        window.fill(SAMPLE_BYTES);
        let compression = Compression::of(window.view());
        if let Some(compression) = compression {
            window = decompress(location, window, compression)?;
            window.fill(SAMPLE_BYTES);
        }
        let sample = window.view();
        let is_text =
            signatures::foreign_format(sample).is_none() && binary_format(sample, None).is_none();
        let marked = Encoding::for_bom(sample).map(|(encoding, _)| encoding);
        let encoding = if is_text { marked.unwrap_or(default_encoding) } else { UTF_8 };
        if encoding != UTF_8 {
            let transcoder = Transcoder {
                location: location.clone(),
                stored: BufReader::with_capacity(BUFFER_BYTES, window),
                decoder: encoding.new_decoder_without_bom_handling(),
                decoded: io::Cursor::default(),
                is_finished: false,
            };
            window = Window::new(location, transcoder);
            window.fill(SAMPLE_BYTES);
        }
        Ok(Self { window, compression, encoding, has_bom: marked.is_some(), num_stored_bytes })
    }

    /// The stored bytes read since the last call.
    pub(crate) fn take_num_stored_bytes(&self) -> u64 {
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
    Ok(Window::new(location, Decompressor { location: location.clone(), name, decoder }))
}

/// Wraps a decompressor, and turns its errors into trainio's messages.
struct Decompressor {
    location: Location,
    name: &'static str,
    decoder: Box<dyn Read + Send>,
}

impl Read for Decompressor {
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

/// Reads text in another encoding as UTF-8.
struct Transcoder {
    location: Location,
    stored: BufReader<Window>,
    decoder: encoding_rs::Decoder,
    decoded: io::Cursor<Vec<u8>>,
    is_finished: bool,
}

impl Read for Transcoder {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while !self.is_finished && self.decoded.fill_buf()?.is_empty() {
            let stored = self.stored.fill_buf()?;
            self.is_finished = stored.is_empty();
            let decoded = self.decoded.get_mut();
            decoded.resize(3 * stored.len() + 16, 0);
            let (mut num_read, mut num_written) = (0, 0);
            loop {
                let (from, to) = (&stored[num_read..], &mut decoded[num_written..]);
                let (result, read, written) =
                    self.decoder.decode_to_utf8_without_replacement(from, to, self.is_finished);
                (num_read, num_written) = (num_read + read, num_written + written);
                let DecoderResult::Malformed(..) = result else { break };
                if self.is_finished {
                    decoded.clear();
                    return Err(cut_off("a character").at(&self.location).into());
                }
                decoded[num_written] = UNDECODABLE;
                num_written += 1;
            }
            decoded.truncate(num_written);
            self.stored.consume(num_read);
            self.decoded.set_position(0);
        }
        self.decoded.read(buffer)
    }
}
