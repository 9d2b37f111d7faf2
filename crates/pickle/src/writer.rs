//! Pickles written one instruction at a time.

use crate::code;

/// Builds a pickle in memory. It has no frames and no memo, so the bytes of a value stand alone,
/// and the bytes written so far can be taken out at any point.
#[derive(Clone, Debug, Default)]
pub struct Writer(Vec<u8>);

impl Writer {
    /// The bytes written since the last [`Writer::clear`].
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// Empties the buffer. Later instructions continue the same pickle.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Starts a pickle. The writer only needs protocol 2, except for `bytes` (protocol 3) and for
    /// strings or bytes of 4 GiB or more (protocol 4).
    pub fn protocol(&mut self, number: u8) -> &mut Self {
        self.put(code::PROTO, &[number])
    }

    /// Ends a pickle, whose result is the last value.
    pub fn stop(&mut self) -> &mut Self {
        self.put(code::STOP, &[])
    }

    /// `None`.
    pub fn none(&mut self) -> &mut Self {
        self.put(code::NONE, &[])
    }

    /// `True` or `False`.
    pub fn bool(&mut self, value: bool) -> &mut Self {
        self.put(bool_code(value), &[])
    }

    /// An integer.
    pub fn int(&mut self, value: i64) -> &mut Self {
        let bytes = value.to_le_bytes();
        match value {
            0..=0xff => self.put(code::BININT1, &bytes[..1]),
            0x100..=0xffff => self.put(code::BININT2, &bytes[..2]),
            _ if i32::try_from(value).is_ok() => self.put(code::BININT, &bytes[..4]),
            _ => self.put(code::LONG1, &[8]).extend(&bytes),
        }
    }

    /// An integer in little-endian two's complement.
    pub fn big_int(&mut self, bytes: &[u8]) -> &mut Self {
        match u8::try_from(bytes.len()) {
            Ok(length) => self.put(code::LONG1, &[length]),
            Err(_) => self.put(code::LONG4, &(bytes.len() as u32).to_le_bytes()),
        };
        self.extend(bytes)
    }

    /// A float.
    pub fn float(&mut self, value: f64) -> &mut Self {
        self.put(code::BINFLOAT, &value.to_be_bytes())
    }

    /// A string.
    pub fn str(&mut self, text: &str) -> &mut Self {
        self.sized(code::BINUNICODE, code::BINUNICODE8, text.as_bytes())
    }

    /// A `bytes` object.
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.sized(code::BINBYTES, code::BINBYTES8, bytes)
    }

    /// The class or function `module.name`.
    pub fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.put(code::GLOBAL, format!("{module}\n{name}\n").as_bytes())
    }

    /// Pushes a mark, which starts the items of a tuple or a batch of items for a list or a dict.
    pub fn mark(&mut self) -> &mut Self {
        self.put(code::MARK, &[])
    }

    /// Makes a tuple of the values since the mark.
    pub fn end_tuple(&mut self) -> &mut Self {
        self.put(code::TUPLE, &[])
    }

    /// An empty list.
    pub fn list(&mut self) -> &mut Self {
        self.put(code::EMPTY_LIST, &[])
    }

    /// Appends the last value to the list before it.
    pub fn append(&mut self) -> &mut Self {
        self.put(code::APPEND, &[])
    }

    /// Appends the values since the mark to the list before it.
    pub fn end_items(&mut self) -> &mut Self {
        self.put(code::APPENDS, &[])
    }

    /// An empty dict.
    pub fn dict(&mut self) -> &mut Self {
        self.put(code::EMPTY_DICT, &[])
    }

    /// Adds the keys and values since the mark to the dict before it.
    pub fn end_entries(&mut self) -> &mut Self {
        self.put(code::SETITEMS, &[])
    }

    /// Calls the value before last with the last, a tuple of arguments.
    pub fn call(&mut self) -> &mut Self {
        self.put(code::REDUCE, &[])
    }

    /// An instance of the class `module.name` that has no state yet.
    pub fn instance(&mut self, module: &str, name: &str) -> &mut Self {
        self.global(module, name).mark().end_tuple().put(code::NEWOBJ, &[])
    }

    /// Makes the last value the state of the object before it.
    pub fn set_state(&mut self) -> &mut Self {
        self.put(code::BUILD, &[])
    }

    /// Makes the last value a persistent id: a reference to something stored outside the pickle.
    pub fn persistent(&mut self) -> &mut Self {
        self.put(code::BINPERSID, &[])
    }

    /// Drops the last value.
    pub fn discard(&mut self) -> &mut Self {
        self.put(code::POP, &[])
    }

    /// A whole list of integers.
    pub fn int_list(&mut self, values: &[u32]) -> &mut Self {
        self.list().mark();
        if values.iter().fold(0, |bits, value| bits | value) > i32::MAX as u32 {
            for &value in values {
                self.int(value.into());
            }
            return self.end_items();
        }
        // Token ids fall unpredictably on either side of 65,536, so the loop avoids a branch. It
        // always writes five bytes, and after a three-byte item the next one overwrites the last
        // two.
        let mut end = self.0.len();
        self.0.resize(end + 5 * values.len(), 0);
        for &value in values {
            let (code, width) = if value > 0xffff { (code::BININT, 5) } else { (code::BININT2, 3) };
            let item = &mut self.0[end..end + 5];
            item[0] = code;
            item[1..].copy_from_slice(&value.to_le_bytes());
            end += width;
        }
        self.0.truncate(end);
        self.end_items()
    }

    /// A whole list of booleans.
    pub fn bool_list(&mut self, values: impl IntoIterator<Item = bool>) -> &mut Self {
        self.list().mark().0.extend(values.into_iter().map(bool_code));
        self.end_items()
    }

    fn sized(&mut self, code: u8, long_code: u8, bytes: &[u8]) -> &mut Self {
        match u32::try_from(bytes.len()) {
            Ok(length) => self.put(code, &length.to_le_bytes()),
            Err(_) => self.put(long_code, &(bytes.len() as u64).to_le_bytes()),
        };
        self.extend(bytes)
    }

    fn put(&mut self, code: u8, argument: &[u8]) -> &mut Self {
        self.0.push(code);
        self.extend(argument)
    }

    fn extend(&mut self, bytes: &[u8]) -> &mut Self {
        self.0.extend_from_slice(bytes);
        self
    }
}

fn bool_code(value: bool) -> u8 {
    if value { code::NEWTRUE } else { code::NEWFALSE }
}
