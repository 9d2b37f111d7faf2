//! Decodes pickle instructions. Opcodes that differ only in their encoding map to the same [`Op`].

use trainio_core::{Error, Result};

use crate::{code, damaged, literal};

/// The longest argument of the text protocol that is not a string.
const MAX_LINE_BYTES: usize = 8 << 10;

/// One instruction of the pickle machine.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Op<'a> {
    /// Changes no value: a protocol number, a frame's length, or a read-only flag.
    Hint,
    /// Ends the pickle.
    Stop,
    /// Pushes a mark, which starts a group of values.
    Mark,
    /// Drops the last value.
    Pop,
    /// Drops the last mark and the values after it.
    PopMark,
    /// Repeats the last value.
    Dup,
    /// Pushes `None`.
    None,
    /// Pushes a boolean.
    Bool(bool),
    /// Pushes an integer.
    Int(i64),
    /// Pushes a float.
    Float(f64),
    /// Pushes a value whose bytes are yet to be decoded.
    Literal(Literal, &'a [u8]),
    /// Pushes a class or function, given as module and name.
    Global(&'a [u8], &'a [u8]),
    /// Makes a class or function of the last two values.
    StackGlobal,
    /// Pushes a class or function by its number in `copyreg`.
    Extension(u32),
    /// Pushes an empty container.
    Empty(Container),
    /// Makes a container of the values since the mark.
    Collect(Container),
    /// Makes a tuple of this many values from the top of the stack.
    Tuple(usize),
    /// Adds the last value to the list before it.
    Append,
    /// Adds the values since the mark to the list or set before it.
    Extend,
    /// Adds the last two values to the dict before them.
    SetItem,
    /// Adds the keys and values since the mark to the dict before it.
    SetItems,
    /// Stores the last value in the memo, under this number or else the next one.
    Put(Option<u64>),
    /// Pushes a value from the memo.
    Get(u64),
    /// Calls a class or function on a tuple.
    Call,
    /// Calls a class on a tuple and a dict.
    CallWithKeywords,
    /// Calls a class on the values since the mark. Without a module and name, the first of those
    /// values is the class.
    Instance(Option<(&'a [u8], &'a [u8])>),
    /// Makes the last value the state of the object before it.
    Build,
    /// Makes a persistent id of the last value.
    Persistent,
}

/// A kind of container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Container {
    /// A list.
    List,
    /// A tuple.
    Tuple,
    /// A dict.
    Dict,
    /// A set or frozen set.
    Set,
}

/// What the bytes of an [`Op::Literal`] hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Literal {
    /// A string in UTF-8.
    Str,
    /// A string in Latin-1 with `\u` escapes.
    EscapedStr,
    /// `bytes` or a `bytearray`.
    Bytes,
    /// Python 2's `str`, which may be text or bytes.
    OldStr,
    /// Python 2's `str`, quoted and escaped as by `repr`.
    QuotedOldStr,
    /// An integer in little-endian two's complement.
    BinaryInt,
    /// An integer in decimal digits.
    DecimalInt,
    /// A persistent id in ASCII.
    PersistentId,
}

/// Why an instruction could not be decoded.
pub(crate) enum DecodeError {
    /// The input is too short: the instruction needs at least this many bytes.
    Needs(u64),
    Failed(Error),
}

impl From<Error> for DecodeError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The instruction at the start of `bytes`, and its length.
#[inline(always)]
pub(crate) fn decode(bytes: &[u8]) -> Result<(Op<'_>, usize), DecodeError> {
    let mut input = Input { bytes, position: 0 };
    let op = match input.array::<1>()?[0] {
        code::BININT1 => Op::Int(input.unsigned::<1>()? as i64),
        code::BININT2 => Op::Int(input.unsigned::<2>()? as i64),
        code::BININT => Op::Int(i32::from_le_bytes(input.array()?).into()),
        code::BINFLOAT => Op::Float(f64::from_be_bytes(input.array()?)),
        code::NEWTRUE => Op::Bool(true),
        code::NEWFALSE => Op::Bool(false),
        other => input.other(other)?,
    };
    Ok((op, input.position))
}

/// The length in bytes of the binary integers, floats and booleans at the start of `bytes`.
pub(crate) fn span_of_scalars(bytes: &[u8]) -> usize {
    let mut position = 0;
    loop {
        let next = match bytes.get(position) {
            Some(&(code::NEWTRUE | code::NEWFALSE)) => position + 1,
            Some(&code::BININT1) => position + 2,
            Some(&code::BININT2) => position + 3,
            Some(&code::BININT) => position + 5,
            Some(&code::BINFLOAT) => position + 9,
            _ => return position,
        };
        if next > bytes.len() {
            return position;
        }
        position = next;
    }
}

struct Input<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl<'a> Input<'a> {
    fn other(&mut self, code: u8) -> Result<Op<'a>, DecodeError> {
        Ok(match code {
            code::PROTO => match self.unsigned::<1>()? {
                ..=5 => Op::Hint,
                later => Err(Error::unsupported(format!("pickle protocol {later} is not known")))?,
            },
            code::FRAME => self.take(8).map(|_| Op::Hint)?,
            code::READONLY_BUFFER => Op::Hint,
            code::STOP => Op::Stop,
            code::MARK => Op::Mark,
            code::POP => Op::Pop,
            code::POP_MARK => Op::PopMark,
            code::DUP => Op::Dup,
            code::NONE => Op::None,
            code::INT | code::LONG => match self.short_line()? {
                b"00" => Op::Bool(false),
                b"01" => Op::Bool(true),
                line => Op::Literal(Literal::DecimalInt, line.strip_suffix(b"L").unwrap_or(line)),
            },
            code::FLOAT => Op::Float(literal::parse(self.short_line()?)?),
            code::LONG1 => self.sized::<1>(Literal::BinaryInt)?,
            code::LONG4 => self.sized::<4>(Literal::BinaryInt)?,
            code::STRING => Op::Literal(Literal::QuotedOldStr, self.line()?),
            code::SHORT_BINSTRING => self.sized::<1>(Literal::OldStr)?,
            code::BINSTRING => self.sized::<4>(Literal::OldStr)?,
            code::UNICODE => Op::Literal(Literal::EscapedStr, self.line()?),
            code::SHORT_BINUNICODE => self.sized::<1>(Literal::Str)?,
            code::BINUNICODE => self.sized::<4>(Literal::Str)?,
            code::BINUNICODE8 => self.sized::<8>(Literal::Str)?,
            code::SHORT_BINBYTES => self.sized::<1>(Literal::Bytes)?,
            code::BINBYTES => self.sized::<4>(Literal::Bytes)?,
            code::BINBYTES8 | code::BYTEARRAY8 => self.sized::<8>(Literal::Bytes)?,
            code::PERSID => Op::Literal(Literal::PersistentId, self.short_line()?),
            code::BINPERSID => Op::Persistent,
            code::GLOBAL => Op::Global(self.short_line()?, self.short_line()?),
            code::STACK_GLOBAL => Op::StackGlobal,
            code::EXT1 => Op::Extension(self.unsigned::<1>()? as u32),
            code::EXT2 => Op::Extension(self.unsigned::<2>()? as u32),
            code::EXT4 => Op::Extension(self.unsigned::<4>()? as u32),
            code::EMPTY_LIST => Op::Empty(Container::List),
            code::EMPTY_TUPLE => Op::Empty(Container::Tuple),
            code::EMPTY_DICT => Op::Empty(Container::Dict),
            code::EMPTY_SET => Op::Empty(Container::Set),
            code::LIST => Op::Collect(Container::List),
            code::TUPLE => Op::Collect(Container::Tuple),
            code::DICT => Op::Collect(Container::Dict),
            code::FROZENSET => Op::Collect(Container::Set),
            code::TUPLE1 => Op::Tuple(1),
            code::TUPLE2 => Op::Tuple(2),
            code::TUPLE3 => Op::Tuple(3),
            code::APPEND => Op::Append,
            code::APPENDS | code::ADDITEMS => Op::Extend,
            code::SETITEM => Op::SetItem,
            code::SETITEMS => Op::SetItems,
            code::PUT => Op::Put(Some(literal::parse(self.short_line()?)?)),
            code::BINPUT => Op::Put(Some(self.unsigned::<1>()?)),
            code::LONG_BINPUT => Op::Put(Some(self.unsigned::<4>()?)),
            code::MEMOIZE => Op::Put(None),
            code::GET => Op::Get(literal::parse(self.short_line()?)?),
            code::BINGET => Op::Get(self.unsigned::<1>()?),
            code::LONG_BINGET => Op::Get(self.unsigned::<4>()?),
            code::REDUCE | code::NEWOBJ => Op::Call,
            code::NEWOBJ_EX => Op::CallWithKeywords,
            code::INST => Op::Instance(Some((self.short_line()?, self.short_line()?))),
            code::OBJ => Op::Instance(None),
            code::BUILD => Op::Build,
            code::NEXT_BUFFER => {
                Err(Error::unsupported("the pickle needs buffers that were sent apart from it"))?
            }
            unknown => Err(damaged(format!("byte {unknown:#04x} is not an instruction")))?,
        })
    }

    #[inline(always)]
    fn take(&mut self, length: u64) -> Result<&'a [u8], DecodeError> {
        let end = length.saturating_add(self.position as u64);
        let taken = usize::try_from(end).ok().and_then(|end| self.bytes.get(self.position..end));
        let Some(taken) = taken else { return Err(DecodeError::Needs(end)) };
        self.position += taken.len();
        Ok(taken)
    }

    #[inline(always)]
    fn array<const N: usize>(&mut self) -> Result<[u8; N], DecodeError> {
        let mut array = [0; N];
        array.copy_from_slice(self.take(N as u64)?);
        Ok(array)
    }

    #[inline(always)]
    fn unsigned<const N: usize>(&mut self) -> Result<u64, DecodeError> {
        let mut bytes = [0; 8];
        bytes[..N].copy_from_slice(self.take(N as u64)?);
        Ok(u64::from_le_bytes(bytes))
    }

    fn sized<const N: usize>(&mut self, kind: Literal) -> Result<Op<'a>, DecodeError> {
        let length = self.unsigned::<N>()?;
        Ok(Op::Literal(kind, self.take(length)?))
    }

    fn line(&mut self) -> Result<&'a [u8], DecodeError> {
        let rest = &self.bytes[self.position..];
        let length = rest.iter().position(|&byte| byte == b'\n').unwrap_or(rest.len());
        Ok(&self.take(length as u64 + 1)?[..length])
    }

    fn short_line(&mut self) -> Result<&'a [u8], DecodeError> {
        let start = self.bytes[self.position..].get(..MAX_LINE_BYTES);
        if start.is_some_and(|start| !start.contains(&b'\n')) {
            return Err(damaged("a number or name has no end").into());
        }
        self.line()
    }
}
