//! Data pages of integer lists, encoded here rather than by the Parquet library.
//!
//! The library processes a repetition and a definition level for every value, and cannot write a
//! page's checksum. These lists have no nulls, so their levels are a few runs per list. Values are
//! delta-encoded, which stores an id in about as many bits as the vocabulary needs and a long run
//! of one value in almost none. That leaves little for a compressor.

use std::mem::take;

use trainio_core::{Error, Result};

use crate::packed::Pack;

const BLOCK: usize = 128;
const MINIBLOCK: usize = 32;
/// The definition level of a value in an optional list of optional elements.
const DEFINED: u8 = 3;

// `PageHeader` is in Thrift's compact protocol, where a field starts with the difference from the
// previous field's id, then its type.
const NEXT_INTEGER: u8 = 0x15;
const NEXT_TRUE: u8 = 0x11;
const NEXT_FALSE: u8 = 0x12;
const FIELD_8_STRUCT: u8 = 0x4c;
const STOP: u8 = 0;
const DATA_PAGE_V2: usize = 3;
const DELTA_BINARY_PACKED: usize = 5;

/// The lists of one page.
#[derive(Default)]
pub(in crate::packed) struct Page {
    /// The values, or for a page of positions, the length of each sample.
    values: Vec<i32>,
    /// Only a page of positions is compressed.
    compressor: Option<(snap::raw::Encoder, Vec<u8>)>,
    repetitions: Vec<u8>,
    num_values: usize,
    num_lists: usize,
    body: Vec<u8>,
}

/// The pages of one column in one row group.
#[derive(Default)]
pub(super) struct Chunk {
    pub bytes: Vec<u8>,
    pub num_values: usize,
    pub num_uncompressed_bytes: usize,
}

impl Page {
    /// A page for [`Page::push_positions`], in a column that is declared as Snappy.
    pub(super) fn of_positions() -> Self {
        Self { compressor: Some((snap::raw::Encoder::new(), Vec::new())), ..Self::default() }
    }

    /// Adds a list, which must not be empty.
    pub(in crate::packed) fn push(&mut self, list: impl Iterator<Item = i32>) {
        let start = self.values.len();
        self.values.extend(list);
        self.end_list(self.values.len() - start);
    }

    /// Adds the list of a pack's positions.
    pub(in crate::packed) fn push_positions(&mut self, pack: &Pack) {
        self.values.extend(pack.sequence_lengths().map(u32::cast_signed));
        self.end_list(pack.ids().len());
    }

    fn end_list(&mut self, length: usize) {
        put_run(&mut self.repetitions, 0, 1);
        put_run(&mut self.repetitions, 1, length - 1);
        self.num_values += length;
        self.num_lists += 1;
    }

    /// Moves the lists to `chunk` as a version 2 data page.
    pub(super) fn flush(&mut self, chunk: &mut Chunk) -> Result<()> {
        let too_large = || Error::unsupported("a pack is too large for a Parquet page");
        let (num_values, num_lists) = (take(&mut self.num_values), take(&mut self.num_lists));
        let body = &mut self.body;
        body.clear();
        body.append(&mut self.repetitions);
        let repetition_bytes = body.len();
        put_run(body, DEFINED, num_values);
        let level_bytes = body.len();
        let definition_bytes = level_bytes - repetition_bytes;
        let uncompressed_bytes = match &mut self.compressor {
            None => {
                put_deltas(body, &self.values);
                body.len()
            }
            Some((encoder, encoded)) => {
                encoded.clear();
                put_positions(encoded, &self.values);
                body.extend(encoder.compress_vec(encoded).map_err(|_| too_large())?);
                level_bytes + encoded.len()
            }
        };
        self.values.clear();
        if i32::try_from(body.len().max(uncompressed_bytes).max(num_values)).is_err() {
            return Err(too_large());
        }

        let put_fields = |chunk: &mut Vec<u8>, fields: &[usize]| {
            for &field in fields {
                chunk.push(NEXT_INTEGER);
                put_signed(chunk, field as i32);
            }
        };
        let (bytes, checksum) = (&mut chunk.bytes, crc32fast::hash(body) as usize);
        let start = bytes.len();
        put_fields(bytes, &[DATA_PAGE_V2, uncompressed_bytes, body.len(), checksum]);
        bytes.push(FIELD_8_STRUCT);
        let num_nulls = 0;
        put_fields(bytes, &[num_values, num_nulls, num_lists, DELTA_BINARY_PACKED]);
        put_fields(bytes, &[definition_bytes, repetition_bytes]);
        let is_compressed = if self.compressor.is_some() { NEXT_TRUE } else { NEXT_FALSE };
        bytes.extend([is_compressed, STOP, STOP]);
        chunk.num_uncompressed_bytes += bytes.len() - start + uncompressed_bytes;
        chunk.num_values += num_values;
        bytes.extend_from_slice(body);
        Ok(())
    }
}

/// The size of a page with its header, and its number of lists, if `bytes` start with a header as
/// [`Page::flush`] writes it. Both are above 0.
pub(super) fn read_header(bytes: &[u8]) -> Option<(i32, i32)> {
    let ([_, _, body_bytes, _], rest) = take_fields(bytes)?;
    let ([_, _, num_lists, ..], rest) = take_fields::<6>(rest.strip_prefix(&[FIELD_8_STRUCT])?)?;
    let [NEXT_TRUE | NEXT_FALSE, STOP, STOP, body @ ..] = rest else { return None };
    let page_bytes = body_bytes.checked_add((bytes.len() - body.len()) as i32)?;
    (body_bytes > 0 && num_lists > 0).then_some((page_bytes, num_lists))
}

/// Consecutive integer fields, and what follows them.
fn take_fields<const N: usize>(mut bytes: &[u8]) -> Option<([i32; N], &[u8])> {
    let mut fields = [0; N];
    for field in &mut fields {
        let encoded = bytes.strip_prefix(&[NEXT_INTEGER])?;
        let length = encoded.iter().take(5).position(|&byte| byte < 0x80)? + 1;
        let zigzag =
            encoded[..length].iter().rfold(0u32, |high, low| high << 7 | u32::from(low & 0x7f));
        *field = (zigzag >> 1).cast_signed() ^ -(zigzag & 1).cast_signed();
        bytes = &encoded[length..];
    }
    Some((fields, bytes))
}

/// A run of one level, in Parquet's run-length encoding.
fn put_run(to: &mut Vec<u8>, level: u8, length: usize) {
    if length > 0 {
        put_unsigned(to, (length as u64) << 1);
        to.push(level);
    }
}

/// Appends `0..length` for each of `lengths`, as `DELTA_BINARY_PACKED`.
///
/// Positions rise by one, except where a sample starts. So every block declares a minimum delta of
/// 1, and a miniblock with no sample start takes no bytes. One with a start takes 32 bits per
/// value, so the negative delta can wrap around. Its other values are zeros, which Snappy removes.
/// Time and size therefore grow with the number of samples, and hardly with the tokens.
fn put_positions(to: &mut Vec<u8>, lengths: &[i32]) {
    let num_values: usize = lengths.iter().map(|&length| length as usize).sum();
    put_delta_header(to, num_values, 0);
    // For each sample but the last: the index of the delta after it, and that delta minus 1.
    let steps_back = lengths[..lengths.len() - 1].iter().scan(0, |end, &length| {
        *end += length as usize;
        Some((*end - 1, length.wrapping_neg()))
    });
    let mut steps_back = steps_back.peekable();
    for block_start in (0..num_values - 1).step_by(BLOCK) {
        put_signed(to, 1);
        let widths_start = to.len();
        to.extend([0; BLOCK / MINIBLOCK]);
        while let Some((at, offset)) = steps_back.next_if(|(at, _)| *at < block_start + BLOCK) {
            let width = &mut to[widths_start + (at - block_start) / MINIBLOCK];
            if std::mem::replace(width, 32) == 0 {
                to.extend([0; 4 * MINIBLOCK]);
            }
            let start = to.len() - 4 * (MINIBLOCK - at % MINIBLOCK);
            to[start..start + 4].copy_from_slice(&offset.to_le_bytes());
        }
    }
}

/// Appends `values` as `DELTA_BINARY_PACKED`. Differences wrap, as the format specifies.
fn put_deltas(to: &mut Vec<u8>, values: &[i32]) {
    trainio_cpu::vectorized(
        #[inline(always)]
        || put_blocks(to, values),
    );
}

/// This is always inlined, so that it is compiled for the CPU features of each caller.
#[inline(always)]
fn put_blocks(to: &mut Vec<u8>, values: &[i32]) {
    put_delta_header(to, values.len(), values[0]);
    to.reserve(values.len() * 3);
    let mut deltas = [0; BLOCK];
    // The bytes of one block, with room for the word that `put_bits` stores past their end.
    let mut bytes = [0; 4 * BLOCK + 16];
    for (block, before) in values[1..].chunks(BLOCK).zip(values.chunks(BLOCK)) {
        let mut least = i32::MAX;
        for ((delta, value), before) in deltas.iter_mut().zip(block).zip(before) {
            *delta = value.wrapping_sub(*before);
            least = least.min(*delta);
        }
        deltas[block.len()..].fill(least);
        put_signed(to, least);
        let mut end = BLOCK / MINIBLOCK;
        for (number, miniblock) in deltas.as_chunks::<MINIBLOCK>().0.iter().enumerate() {
            let (mut offsets, mut bits) = ([0; MINIBLOCK], 0);
            for (offset, delta) in offsets.iter_mut().zip(miniblock) {
                *offset = delta.wrapping_sub(least).cast_unsigned();
                bits |= *offset;
            }
            let width = u32::BITS - bits.leading_zeros();
            bytes[number] = width as u8;
            let (room, mut pairs) = (&mut bytes[end..], [0; MINIBLOCK / 2]);
            match width {
                0 => {}
                1..=28 => {
                    for (pair, &[low, high]) in pairs.iter_mut().zip(offsets.as_chunks().0) {
                        *pair = u64::from(low) | u64::from(high) << width;
                    }
                    put_bits(room, pairs, 2 * width);
                }
                _ => put_bits(room, offsets.map(u64::from), width),
            }
            end += width as usize * MINIBLOCK / 8;
        }
        to.extend_from_slice(&bytes[..end]);
    }
}

fn put_delta_header(to: &mut Vec<u8>, num_values: usize, first_value: i32) {
    for count in [BLOCK, BLOCK / MINIBLOCK, num_values] {
        put_unsigned(to, count as u64);
    }
    put_signed(to, first_value);
}

/// Bit-packs one miniblock of values of up to 56 bits. Storing whole words avoids a branch.
#[inline(always)]
fn put_bits<const N: usize>(to: &mut [u8], values: [u64; N], width: u32) {
    let (mut word, mut num_bits, mut end) = (0u64, 0, 0);
    for value in values {
        word |= value << num_bits;
        num_bits += width;
        to[end..end + 8].copy_from_slice(&word.to_le_bytes());
        end += num_bits as usize / 8;
        word >>= num_bits & !7;
        num_bits &= 7;
    }
}

fn put_signed(to: &mut Vec<u8>, value: i32) {
    put_unsigned(to, ((value << 1) ^ (value >> 31)).cast_unsigned().into());
}

fn put_unsigned(to: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        to.push(value as u8 | 0x80);
        value >>= 7;
    }
    to.push(value as u8);
}
