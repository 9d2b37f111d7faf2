//! The depth of a Parquet schema, found before the parquet crate sees it. That crate recurses for
//! each level, so a deep schema would overflow the stack, which no caller can catch.

/// The most levels below the root.
const MAX_DEPTH: usize = 128;
/// Far more than Parquet's own structures have.
const MAX_THRIFT_DEPTH: usize = 32;

// The types of Thrift's compact protocol, and the numbers of the fields that we need.
const I32: u8 = 5;
const LIST: u8 = 9;
const STRUCT: u8 = 12;
const SCHEMA: u64 = 2;
const NUM_CHILDREN: u64 = 5;

/// Checks the schema in a file's encoded metadata, and otherwise says what is wrong with it.
pub fn check_depth(footer: &[u8]) -> Result<(), String> {
    match Thrift(footer).schema_depth() {
        Some(..=MAX_DEPTH) => Ok(()),
        Some(_) => Err(format!("the schema is nested deeper than the limit of {MAX_DEPTH} levels")),
        None => Err("its footer has no valid schema".into()),
    }
}

struct Thrift<'a>(&'a [u8]);

impl Thrift<'_> {
    /// The schema is a list of nodes in pre-order, each with its number of children.
    fn schema_depth(&mut self) -> Option<usize> {
        let mut id = 0;
        loop {
            match (self.field(&mut id)?, id) {
                (LIST, SCHEMA) => break,
                (0, _) | (_, SCHEMA) => return None,
                (kind, _) => self.skip(kind, 0)?,
            }
        }
        let (mut children_left, mut depth) = (Vec::<u64>::new(), 0);
        for _ in 0..self.list()?.1 {
            while children_left.pop_if(|count| *count == 0).is_some() {}
            depth = depth.max(children_left.len());
            children_left.last_mut().into_iter().for_each(|count| *count -= 1);
            children_left.push(self.num_children()?);
        }
        Some(depth)
    }

    fn num_children(&mut self) -> Option<u64> {
        let (mut id, mut count) = (0, 0);
        loop {
            match (self.field(&mut id)?, id) {
                (0, _) => return Some(count),
                (I32, NUM_CHILDREN) => count = self.varint()? >> 1,
                (_, NUM_CHILDREN) => return None,
                (kind, _) => self.skip(kind, 0)?,
            }
        }
    }

    /// The type of the next field, whose number replaces `id`. 0 ends the structure.
    fn field(&mut self, id: &mut u64) -> Option<u8> {
        let head = *self.0.split_off_first()?;
        *id = match (head >> 4, head & 0xf) {
            (_, 0) => 0,
            (0, _) => u64::from(i16::try_from(self.varint()? >> 1).ok()?.cast_unsigned()),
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
            1 | 2 => 0,
            3 => 1,
            4..=6 => return self.varint().map(drop),
            7 => 8,
            8 => usize::try_from(self.varint()?).ok()?,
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
