//! The depth of a Parquet schema, found before the parquet crate sees it. That crate recurses for
//! each level, so a deep schema would overflow the stack, which no caller can catch.

/// The most levels below the root.
const MAX_DEPTH: usize = 128;
/// Far more than Parquet's own structures have.
const MAX_THRIFT_DEPTH: usize = 32;
/// The most bytes in the full names of all columns, each of which repeats those of its parents.
const MAX_PATH_BYTES: u64 = 128 << 20;

// The types of Thrift's compact protocol, and the numbers of the fields that we need.
const TRUE: u8 = 1;
const FALSE: u8 = 2;
const BYTE: u8 = 3;
const I32: u8 = 5;
const BINARY: u8 = 8;
const LIST: u8 = 9;
const STRUCT: u8 = 12;
const SCHEMA: u64 = 2;
const NAME: u64 = 4;
const NUM_CHILDREN: u64 = 5;
const LOGICAL_TYPE: u64 = 10;

/// Checks the schema in a file's encoded metadata, and otherwise says what is wrong with it.
pub fn check_depth(footer: &[u8]) -> Result<(), String> {
    match Thrift(footer).measure_schema() {
        Some((..=MAX_DEPTH, ..=MAX_PATH_BYTES)) => Ok(()),
        Some((..=MAX_DEPTH, _)) => Err("the names of its columns take over 128 MiB".into()),
        Some(_) => Err(format!("the schema is nested deeper than the limit of {MAX_DEPTH} levels")),
        None => Err("its footer has no valid schema".into()),
    }
}

/// Whether a field of a schema node has the type that Parquet gives it. `path` has the numbers of
/// the fields that lead to it.
///
/// The parquet crate reads a field that it knows by its number, whatever type is stored. If the two
/// disagreed, it would see another schema than we do.
fn has_right_type(path: &[u64], kind: u8) -> bool {
    let (decimal, time, timestamp, integer, variant, geometry, geography) =
        (5, 7, 8, 10, 16, 17, 18);
    let expected = match *path {
        [NAME] => BINARY,
        [1..LOGICAL_TYPE] => I32,
        [LOGICAL_TYPE] | [LOGICAL_TYPE, _] => STRUCT,
        [LOGICAL_TYPE, of, 1 | 2] if of == decimal => I32,
        [LOGICAL_TYPE, of, 1] if of == time || of == timestamp => TRUE,
        [LOGICAL_TYPE, of, 2] | [LOGICAL_TYPE, of, 2, _] if of == time || of == timestamp => STRUCT,
        [LOGICAL_TYPE, of, 1] if of == integer || of == variant => BYTE,
        [LOGICAL_TYPE, of, 2] if of == integer => TRUE,
        [LOGICAL_TYPE, of, 1] if of == geometry || of == geography => BINARY,
        [LOGICAL_TYPE, of, 2] if of == geography => I32,
        _ => kind,
    };
    kind == expected || (kind, expected) == (FALSE, TRUE)
}

struct Thrift<'a>(&'a [u8]);

impl Thrift<'_> {
    /// The depth of the schema, and the bytes in the full names of its nodes. The schema is a list
    /// of nodes in pre-order, each with its number of children.
    fn measure_schema(&mut self) -> Option<(usize, u64)> {
        let mut id = 0;
        loop {
            match (self.field(&mut id)?, id) {
                (LIST, SCHEMA) => break,
                (0, _) | (_, SCHEMA) => return None,
                (kind, _) => self.skip(kind, 0)?,
            }
        }
        // For each open node: the children that are still to come, and the bytes of its full name.
        let (mut open, mut depth, mut path_bytes) = (Vec::<(u64, u64)>::new(), 0, 0_u64);
        for _ in 0..self.list()?.1 {
            while open.pop_if(|(num_left, _)| *num_left == 0).is_some() {}
            depth = depth.max(open.len());
            let (num_children, mut name_bytes) = self.node(&mut Vec::new())?;
            if let Some((num_left, parent_bytes)) = open.last_mut() {
                *num_left -= 1;
                name_bytes += *parent_bytes;
            }
            path_bytes = path_bytes.saturating_add(name_bytes);
            open.push((num_children, name_bytes));
        }
        Some((depth, path_bytes))
    }

    /// Reads a node, or the structure at `path` in one. Returns its number of children and the
    /// length of its name.
    fn node(&mut self, path: &mut Vec<u64>) -> Option<(u64, u64)> {
        let (mut id, mut num_children, mut name_bytes) = (0, 0, 0);
        while let kind @ 1.. = self.field(&mut id)? {
            path.push(id);
            let num_bytes_left = self.0.len();
            match (kind, &path[..]) {
                _ if !has_right_type(path, kind) || path.len() > MAX_THRIFT_DEPTH => return None,
                (_, [NUM_CHILDREN]) => num_children = self.count()?,
                (STRUCT, _) => _ = self.node(path)?,
                _ => self.skip(kind, path.len())?,
            }
            if path[..] == [NAME] {
                name_bytes = (num_bytes_left - self.0.len()) as u64;
            }
            path.pop();
        }
        Some((num_children, name_bytes))
    }

    /// A signed 32-bit number, which must not be negative.
    fn count(&mut self) -> Option<u64> {
        self.varint().filter(|&zigzag| zigzag & 1 == 0 && zigzag >> 32 == 0).map(|it| it >> 1)
    }

    /// The type of the next field, whose number replaces `id`. 0 ends the structure.
    fn field(&mut self, id: &mut u64) -> Option<u8> {
        let head = *self.0.split_off_first()?;
        *id = match (head >> 4, head & 0xf) {
            (_, 0) => 0,
            (0, _) => u64::from(i16::try_from(self.count()?).ok()?.cast_unsigned()),
            (step, _) => *id + u64::from(step),
        };
        Some(head & 0xf)
    }

    /// The type and the number of a list's items.
    fn list(&mut self) -> Option<(u8, u64)> {
        let head = *self.0.split_off_first()?;
        Some((head & 0xf, if head >> 4 == 0xf { self.varint()? } else { (head >> 4).into() }))
    }

    fn varint(&mut self) -> Option<u64> {
        let length = self.0.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
        let bytes = self.0.split_off(..length)?;
        Some(bytes.iter().rfold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
    }

    fn skip(&mut self, kind: u8, depth: usize) -> Option<()> {
        let num_bytes = match kind {
            _ if depth > MAX_THRIFT_DEPTH => return None,
            // A boolean field is all in its type.
            TRUE | FALSE => 0,
            BYTE => 1,
            4..=6 => return self.varint().map(drop),
            7 => 8,
            BINARY => usize::try_from(self.varint()?).ok()?,
            LIST | 10 => {
                // A boolean item takes a byte.
                let (kind, count) = self.list()?;
                return (0..count).try_for_each(|_| self.skip(kind.max(3), depth + 1));
            }
            STRUCT => loop {
                match self.field(&mut 0)? {
                    0 => return Some(()),
                    kind => self.skip(kind, depth + 1)?,
                }
            },
            _ => return None,
        };
        self.0.split_off(..num_bytes).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A schema field with this head, holding a chain of `depth` groups named `name`, and a leaf.
    fn chain(head: &[u8], depth: u8, name: &[u8]) -> Vec<u8> {
        let group = [&[0x48], name, &[0x15, 2, 0]].concat();
        let count = [0xfc, (depth + 1) | 0x80, (depth + 1) >> 7];
        [head, &count, &group.repeat(depth.into()), b"\x48\x01a\0"].concat()
    }

    #[test]
    fn a_deep_schema_cannot_hide_from_the_check() {
        assert_eq!(check_depth(&chain(&[0x29], 128, b"\x01a")), Ok(()));
        assert!(check_depth(&chain(&[0x29], 129, b"\x01a")).unwrap_err().contains("deeper"));
        // The first schema has the field number -3, so the parquet crate would read the second.
        let behind_a_decoy = [chain(&[0x09, 5], 1, b"\x01a"), chain(&[0x09, 4], 200, b"\x01a")];
        assert!(check_depth(&behind_a_decoy.concat()).is_err());
        // The crate would read field 1 as a number, and the text's content as further fields.
        assert!(check_depth(b"\x29\x1c\x18\x03abc\0").is_err());
    }

    #[test]
    fn long_names_that_every_level_repeats_are_refused() {
        let name = [&[0x80, 0x80, 2][..], &[b'a'; 1 << 15]].concat();
        assert!(check_depth(&chain(&[0x29], 128, &name)).unwrap_err().contains("128 MiB"));
    }
}
