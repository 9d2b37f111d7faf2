//! Data pages of integer lists, encoded here rather than by the Parquet library.
//!
//! The library walks two levels for every value, and cannot write a page's checksum. Our lists
//! have no nulls, so their levels are a few runs for each list. Values are delta-encoded, which
//! stores an id in about as many bits as the vocabulary needs and a long run of one value in
//! almost none. That leaves little for a compressor.

use std::mem::take;

use trainio_core::{Error, Result};

use super::positions::put_positions;
use crate::packed::Pack;

pub const BLOCK: usize = 128;
pub const MINIBLOCK: usize = 32;
/// The definition level of a value in an optional list of optional elements.
const DEFINED: u8 = 3;

/// The lists of one page.
#[derive(Default)]
pub struct Page {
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
pub struct Chunk {
    pub bytes: Vec<u8>,
    pub num_values: usize,
    pub num_uncompressed_bytes: usize,
}

impl Page {
    /// A page for [`Page::push_positions`], in a column that is declared as Snappy.
    pub fn of_positions() -> Self {
        Self { compressor: Some((snap::raw::Encoder::new(), Vec::new())), ..Self::default() }
    }

    /// Adds a list, which must not be empty.
    pub fn push(&mut self, list: impl Iterator<Item = i32>) {
        let start = self.values.len();
        self.values.extend(list);
        self.end_list(self.values.len() - start);
    }

    /// Adds the list of a pack's positions.
    pub fn push_positions(&mut self, pack: &Pack) {
        self.values.extend(pack.sample_lengths().map(u32::cast_signed));
        self.end_list(pack.ids().len());
    }

    fn end_list(&mut self, length: usize) {
        put_run(&mut self.repetitions, 0, 1);
        put_run(&mut self.repetitions, 1, length - 1);
        self.num_values += length;
        self.num_lists += 1;
    }

    /// Moves the lists to `chunk` as a version 2 data page.
    pub fn flush(&mut self, chunk: &mut Chunk) -> Result<()> {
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

        // `PageHeader` in Thrift's compact protocol, where a field starts with the step from the
        // last field's number, then its type.
        const NEXT_INTEGER: u8 = 0x15;
        const NEXT_TRUE: u8 = 0x11;
        const NEXT_FALSE: u8 = 0x12;
        const FIELD_8_STRUCT: u8 = 0x4c;
        const STOP: u8 = 0;
        const DATA_PAGE_V2: usize = 3;
        const DELTA_BINARY_PACKED: usize = 5;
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

/// A run of one level, in Parquet's run-length encoding.
fn put_run(to: &mut Vec<u8>, level: u8, length: usize) {
    if length > 0 {
        put_unsigned(to, (length as u64) << 1);
        to.push(level);
    }
}

/// `DELTA_BINARY_PACKED`. Differences wrap, as the format says.
fn put_deltas(to: &mut Vec<u8>, values: &[i32]) {
    put_delta_header(to, values.len(), values[0]);
    to.reserve(values.len() * 3);
    for (block, before) in values[1..].chunks(BLOCK).zip(values.chunks(BLOCK)) {
        let mut deltas = [0; BLOCK];
        for ((delta, value), before) in deltas.iter_mut().zip(block).zip(before) {
            *delta = value.wrapping_sub(*before);
        }
        let least = deltas[..block.len()].iter().copied().fold(i32::MAX, i32::min);
        deltas[block.len()..].fill(least);
        put_signed(to, least);
        let widths_start = to.len();
        to.extend([0; BLOCK / MINIBLOCK]);
        for (number, miniblock) in deltas.as_chunks::<MINIBLOCK>().0.iter().enumerate() {
            let offsets = miniblock.map(|delta| delta.wrapping_sub(least).cast_unsigned());
            let width = u32::BITS - offsets.iter().fold(0, |bits, of| bits | of).leading_zeros();
            to[widths_start + number] = width as u8;
            let join = |&[low, high]: &[u32; 2]| u64::from(low) | u64::from(high) << width;
            match width {
                0 => {}
                1..=28 => put_bits(to, offsets.as_chunks().0.iter().map(join), 2 * width),
                _ => put_bits(to, offsets.iter().copied().map(u64::from), width),
            }
        }
    }
}

pub fn put_delta_header(to: &mut Vec<u8>, num_values: usize, first_value: i32) {
    for count in [BLOCK, BLOCK / MINIBLOCK, num_values] {
        put_unsigned(to, count as u64);
    }
    put_signed(to, first_value);
}

/// One miniblock, as values of up to 56 bits. Each step stores a whole word, to need no branch.
#[inline(always)]
fn put_bits(to: &mut Vec<u8>, values: impl Iterator<Item = u64>, width: u32) {
    let mut bytes = [0; 4 * MINIBLOCK + 8];
    let (mut word, mut num_bits, mut end) = (0u64, 0, 0);
    for value in values {
        word |= value << num_bits;
        num_bits += width;
        bytes[end..end + 8].copy_from_slice(&word.to_le_bytes());
        end += num_bits as usize / 8;
        word >>= num_bits & !7;
        num_bits &= 7;
    }
    to.extend_from_slice(&bytes[..end]);
}

pub fn put_signed(to: &mut Vec<u8>, value: i32) {
    put_unsigned(to, ((value << 1) ^ (value >> 31)).cast_unsigned().into());
}

fn put_unsigned(to: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        to.push(value as u8 | 0x80);
        value >>= 7;
    }
    to.push(value as u8);
}
