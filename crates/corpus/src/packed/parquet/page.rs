//! Data pages of integer lists, encoded here rather than by the Parquet library.
//!
//! The library walks two levels for every value, and cannot write a page's checksum. Our lists
//! have no nulls, so their levels are a few runs for each list. Values are delta-encoded, which
//! stores an id in about as many bits as the vocabulary needs and a long run of one value in
//! almost none. That leaves little for a compressor.

use trainio_core::{Error, Result};

const BLOCK: usize = 128;
const MINIBLOCK: usize = 32;
/// The definition level of a value in an optional list of optional elements.
const DEFINED: u8 = 3;

/// The lists of one page.
#[derive(Default)]
pub struct Page {
    values: Vec<i32>,
    repetitions: Vec<u8>,
    num_lists: usize,
    body: Vec<u8>,
}

impl Page {
    /// Adds a list, which must not be empty.
    pub fn push(&mut self, list: impl Iterator<Item = i32>) {
        let start = self.values.len();
        self.values.extend(list);
        put_run(&mut self.repetitions, 0, 1);
        put_run(&mut self.repetitions, 1, self.values.len() - start - 1);
        self.num_lists += 1;
    }

    /// Moves the lists to `chunk` as a version 2 data page, and returns the number of values.
    pub fn flush(&mut self, chunk: &mut Vec<u8>) -> Result<usize> {
        let (num_values, num_lists) = (self.values.len(), std::mem::take(&mut self.num_lists));
        let body = &mut self.body;
        body.clear();
        body.append(&mut self.repetitions);
        let repetition_bytes = body.len();
        put_run(body, DEFINED, num_values);
        let definition_bytes = body.len() - repetition_bytes;
        put_deltas(body, &self.values);
        self.values.clear();
        if i32::try_from(body.len().max(num_values)).is_err() {
            return Err(Error::unsupported("a pack is too large for a Parquet page"));
        }

        // `PageHeader` in Thrift's compact protocol, where a field starts with the step from the
        // last field's number, then its type.
        const NEXT_INTEGER: u8 = 0x15;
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
        put_fields(chunk, &[DATA_PAGE_V2, body.len(), body.len(), crc32fast::hash(body) as usize]);
        chunk.push(FIELD_8_STRUCT);
        let num_nulls = 0;
        put_fields(chunk, &[num_values, num_nulls, num_lists, DELTA_BINARY_PACKED]);
        put_fields(chunk, &[definition_bytes, repetition_bytes]);
        let is_compressed = NEXT_FALSE;
        chunk.extend([is_compressed, STOP, STOP]);
        chunk.extend_from_slice(body);
        Ok(num_values)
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
    for count in [BLOCK, BLOCK / MINIBLOCK, values.len()] {
        put_unsigned(to, count as u64);
    }
    put_signed(to, values[0]);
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
