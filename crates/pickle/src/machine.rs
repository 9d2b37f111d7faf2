//! The stack machine, which builds values and runs nothing.

use foldhash::HashMap;
use trainio_core::{Error, Result};

use crate::fold::Owners;
use crate::op::{DecodeError, decode};
use crate::{
    Container, Literal, MAX_DEPTH, MAX_OBJECTS, Node, NodeId, Object, Op, Pickle, Value, damaged,
    literal,
};

impl Pickle {
    /// Loads the pickle at the start of `bytes`.
    pub fn load(mut bytes: &[u8]) -> Result<Self> {
        Self::load_next(&mut bytes)
    }

    /// Loads the pickle at the start of `bytes`, and leaves in `bytes` what follows it.
    pub fn load_next(bytes: &mut &[u8]) -> Result<Self> {
        let mut heap = Heap::default();
        let root = heap.run_to_stop(bytes)?;
        Ok(heap.into_pickle(root))
    }

    /// Loads one value cut out of a pickle that has no memo, such as a [`Writer`](crate::Writer)'s.
    pub fn load_fragment(bytes: &[u8]) -> Result<Self> {
        let mut heap = Heap::default();
        let root = heap.run_fragment(bytes, 0, &mut |_, _| Ok(()))?.only_value()?;
        Ok(heap.into_pickle(root))
    }
}

/// A callback for a memo entry that is missing. It loads the entry into the heap, if an earlier
/// part of the pickle defines it.
pub(crate) type Resolve<'a> = dyn FnMut(&mut Heap, u64) -> Result<()> + 'a;

/// The objects and the memo, which all fragments of one pickle share.
#[derive(Default)]
pub(crate) struct Heap {
    pub nodes: Vec<Node>,
    memo: HashMap<u64, Value>,
    /// The number of values copied between nodes. It is limited, because a small pickle could
    /// request a huge number of copies.
    num_copied: usize,
    /// Present if nodes are freed once they are no longer needed.
    pub owners: Option<Owners>,
}

/// The stack for one execution of a pickle or a fragment.
#[derive(Default)]
pub(crate) struct Stack {
    values: Vec<Value>,
    marks: Vec<usize>,
    next_memo: u64,
}

impl Stack {
    pub(crate) fn only_value(self) -> Result<Value> {
        match (&self.values[..], self.marks.len()) {
            (&[value], 0) => Ok(value),
            _ => Err(damaged("an item is not one value")),
        }
    }

    pub(crate) fn push(&mut self, value: Value) {
        self.values.push(value);
    }

    pub(crate) fn last(&self) -> Result<Value> {
        let run = &self.values[self.marks.last().copied().unwrap_or(0)..];
        run.last().copied().ok_or_else(no_operand)
    }

    pub(crate) fn pop(&mut self) -> Result<Value> {
        self.last().inspect(|_| self.values.truncate(self.values.len() - 1))
    }

    fn pop_array<const N: usize>(&mut self) -> Result<[Value; N]> {
        let mut values = [Value::None; N];
        for value in values.iter_mut().rev() {
            *value = self.pop()?;
        }
        Ok(values)
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Value>> {
        Ok(self.values.split_off(self.marks.pop().ok_or_else(no_operand)?))
    }
}

impl Heap {
    pub(crate) fn with_owners(owners: Owners) -> Self {
        Self { owners: Some(owners), ..Self::default() }
    }

    pub(crate) fn into_pickle(self, root: Value) -> Pickle {
        Pickle { nodes: self.nodes, root }
    }

    fn run_to_stop(&mut self, bytes: &mut &[u8]) -> Result<Value> {
        let mut stack = Stack::default();
        match self.run(&mut stack, bytes, &mut |_, _| Ok(()))? {
            true => stack.pop(),
            false => Err(damaged("it ends in the middle")),
        }
    }

    /// Runs a part of a pickle, before which the memo had `num_memos` entries.
    pub(crate) fn run_fragment(
        &mut self,
        mut bytes: &[u8],
        num_memos: u64,
        resolve: &mut Resolve<'_>,
    ) -> Result<Stack> {
        let mut stack = Stack { next_memo: num_memos, ..Stack::default() };
        match self.run(&mut stack, &mut bytes, resolve)? {
            true => Err(damaged("it stops inside an item")),
            false => Ok(stack),
        }
    }

    pub(crate) fn remember(&mut self, number: u64, node: Node) -> Result<()> {
        let value = self.add(node)?;
        self.memo.insert(number, value);
        Ok(())
    }

    /// Runs instructions. Returns true at a `STOP`, and false at the end of `bytes`.
    fn run(
        &mut self,
        stack: &mut Stack,
        bytes: &mut &[u8],
        resolve: &mut Resolve<'_>,
    ) -> Result<bool> {
        while !bytes.is_empty() {
            let (op, length) = decode(bytes).map_err(|error| match error {
                DecodeError::Needs(_) => damaged("it ends in the middle"),
                DecodeError::Failed(error) => error,
            })?;
            *bytes = &bytes[length..];
            if matches!(op, Op::Stop) {
                return Ok(true);
            }
            self.execute(stack, op, resolve)?;
        }
        Ok(false)
    }

    /// Carries out any instruction but `STOP`.
    #[inline(always)]
    pub(crate) fn execute(
        &mut self,
        stack: &mut Stack,
        op: Op<'_>,
        resolve: &mut Resolve<'_>,
    ) -> Result<()> {
        match op {
            Op::Int(value) => stack.push(Value::Int(value)),
            Op::Bool(value) => stack.push(Value::Bool(value)),
            Op::Float(value) => stack.push(Value::Float(value)),
            Op::Put(number)
                if let Some(owners) = &self.owners
                    && !owners.is_recalled(number.unwrap_or(stack.next_memo)) =>
            {
                stack.last()?;
                stack.next_memo += 1;
            }
            _ => {
                let value = self.step(stack, op, resolve)?;
                stack.values.extend(value);
            }
        }
        Ok(())
    }

    /// The last value of the stack, which is about to get a second owner.
    fn share_last(&mut self, stack: &Stack) -> Result<Value> {
        stack.last().inspect(|&value| self.owners.iter_mut().for_each(|it| it.share(value)))
    }

    /// Carries out `op`, and gives the value to push, if any.
    fn step(
        &mut self,
        stack: &mut Stack,
        op: Op<'_>,
        resolve: &mut Resolve<'_>,
    ) -> Result<Option<Value>> {
        let node = match op {
            Op::None => return Ok(Some(Value::None)),
            Op::Dup => return self.share_last(stack).map(Some),
            Op::Literal(kind, bytes) => return self.literal(kind, bytes).map(Some),
            Op::Get(number) => {
                if let Some(&value) = self.memo.get(&number) {
                    return Ok(Some(value));
                }
                resolve(self, number)?;
                let unknown = || damaged(format!("memo entry {number} is used before it is set"));
                return self.memo.get(&number).copied().ok_or_else(unknown).map(Some);
            }
            Op::Global(module, name) => Node::Global(lossy(module), lossy(name)),
            Op::StackGlobal => match stack.pop_array()?.map(|value| self.node(value)) {
                [Some(Node::Str(module)), Some(Node::Str(name))] => {
                    let (size, node) =
                        (module.len() + name.len(), Node::Global(module.clone(), name.clone()));
                    self.count_copies(size / size_of::<Value>())?;
                    node
                }
                _ => return Err(damaged("the name of a class is not a string")),
            },
            Op::Extension(number) => Node::Extension(number),
            Op::Empty(kind) => container(kind, Vec::new())?,
            Op::Collect(kind) => container(kind, stack.pop_to_mark()?)?,
            Op::Tuple(1) => Node::Tuple(stack.pop_array::<1>()?.into()),
            Op::Tuple(2) => Node::Tuple(stack.pop_array::<2>()?.into()),
            Op::Tuple(_) => Node::Tuple(stack.pop_array::<3>()?.into()),
            Op::Persistent => Node::Persistent(stack.pop()?),
            Op::Call | Op::CallWithKeywords => {
                let keywords = if op == Op::Call { None } else { Some(stack.pop()?) };
                let [callable, arguments] = stack.pop_array()?;
                let owned = self.take(arguments);
                let is_copied = owned.is_none();
                let Some(Node::Tuple(arguments)) = owned.or_else(|| self.node(arguments).cloned())
                else {
                    return Err(damaged("the arguments of a call are not a tuple"));
                };
                self.count_copies(if is_copied { arguments.len() } else { 0 })?;
                object(callable, arguments, keywords)
            }
            Op::Instance(class) => {
                let mut arguments = stack.pop_to_mark()?;
                let callable = match class {
                    Some((module, name)) => self.add(Node::Global(lossy(module), lossy(name)))?,
                    None if arguments.is_empty() => return Err(no_operand()),
                    None => arguments.remove(0),
                };
                object(callable, arguments, None)
            }
            _ => return self.change(stack, op).map(|()| None),
        };
        self.add(node).map(Some)
    }

    /// Carries out an `op` that makes no value.
    fn change(&mut self, stack: &mut Stack, op: Op<'_>) -> Result<()> {
        let operands = match op {
            Op::Mark if stack.marks.len() >= MAX_DEPTH => return Err(too_deep()),
            Op::Mark => {
                stack.marks.push(stack.values.len());
                return Ok(());
            }
            Op::Pop if stack.last().is_ok() => return stack.pop().map(drop),
            Op::Pop | Op::PopMark => return stack.pop_to_mark().map(drop),
            Op::Put(_) if self.memo.len() >= MAX_OBJECTS => return Err(too_many()),
            Op::Put(number) => {
                let value = self.share_last(stack)?;
                let replaced = self.memo.insert(number.unwrap_or(stack.next_memo), value);
                stack.next_memo += u64::from(replaced.is_none() || number.is_none());
                return Ok(());
            }
            Op::Append | Op::Build => vec![stack.pop()?],
            Op::SetItem => stack.pop_array::<2>()?.into(),
            Op::Extend | Op::SetItems => stack.pop_to_mark()?,
            _ => return Ok(()),
        };
        let target = match stack.last()? {
            Value::Node(id) => self.nodes.get_mut(id.0),
            _ => None,
        };
        match (op, target) {
            (Op::Build, Some(Node::Object(object))) => object.state = Some(operands[0]),
            (Op::Append | Op::Extend, Some(Node::List(items) | Node::Set(items))) => {
                if items.is_empty() { *items = operands } else { items.extend(operands) }
            }
            (Op::Append | Op::Extend, Some(Node::Object(object))) => object.items.extend(operands),
            (Op::SetItem | Op::SetItems, Some(Node::Dict(entries))) => {
                entries.extend(pairs(&operands)?);
            }
            (Op::SetItem | Op::SetItems, Some(Node::Object(object))) => {
                object.entries.extend(pairs(&operands)?);
            }
            _ => return Err(damaged("a value is added to one that cannot hold it")),
        }
        Ok(())
    }

    fn literal(&mut self, kind: Literal, bytes: &[u8]) -> Result<Value> {
        let node = match kind {
            Literal::Str => Node::Str(lossy(bytes)),
            Literal::EscapedStr => Node::Str(literal::unescape_unicode(bytes)?),
            Literal::Bytes => Node::Bytes(bytes.to_vec()),
            Literal::OldStr => String::from_utf8(bytes.to_vec())
                .map_or_else(|error| Node::Bytes(error.into_bytes()), Node::Str),
            Literal::QuotedOldStr => {
                return self.literal(Literal::OldStr, &literal::unquote(bytes)?);
            }
            Literal::BinaryInt => match literal::small_int(bytes) {
                Some(value) => return Ok(Value::Int(value)),
                None => Node::BigInt(bytes.to_vec()),
            },
            Literal::DecimalInt => {
                return self.literal(Literal::BinaryInt, &literal::decimal_to_binary(bytes)?);
            }
            Literal::PersistentId => Node::Persistent(self.literal(Literal::Str, bytes)?),
        };
        self.add(node)
    }

    fn node(&self, value: Value) -> Option<&Node> {
        let Value::Node(id) = value else { return None };
        self.nodes.get(id.0)
    }

    fn add(&mut self, node: Node) -> Result<Value> {
        if let Some(id) = self.owners.as_mut().and_then(|owners| owners.free.pop()) {
            self.nodes[id.0] = node;
            return Ok(Value::Node(id));
        } else if self.nodes.len() >= MAX_OBJECTS {
            return Err(too_many());
        }
        self.nodes.push(node);
        Ok(Value::Node(NodeId(self.nodes.len() - 1)))
    }

    fn count_copies(&mut self, count: usize) -> Result<()> {
        self.num_copied += count;
        if self.num_copied > MAX_OBJECTS { Err(too_many()) } else { Ok(()) }
    }
}

fn container(kind: Container, values: Vec<Value>) -> Result<Node> {
    Ok(match kind {
        Container::List => Node::List(values),
        Container::Tuple => Node::Tuple(values),
        Container::Set => Node::Set(values),
        Container::Dict => Node::Dict(pairs(&values)?.collect()),
    })
}

fn object(callable: Value, arguments: Vec<Value>, keywords: Option<Value>) -> Node {
    let (state, items, entries) = (None, Vec::new(), Vec::new());
    Node::Object(Box::new(Object { callable, arguments, keywords, state, items, entries }))
}

fn pairs(values: &[Value]) -> Result<impl Iterator<Item = (Value, Value)>> {
    match values.as_chunks() {
        (pairs, []) => Ok(pairs.iter().map(|&[key, value]| (key, value))),
        _ => Err(damaged("a key has no value")),
    }
}

pub(crate) fn lossy(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub(crate) fn no_operand() -> Error {
    damaged("an instruction has nothing to work on")
}

pub(crate) fn too_deep() -> Error {
    Error::unsupported(format!("the pickle is nested more than {MAX_DEPTH} deep"))
}

fn too_many() -> Error {
    Error::unsupported(format!("the pickle has more than {MAX_OBJECTS} objects"))
}
