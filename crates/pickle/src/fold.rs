//! Loads a pickle of millions of small objects as a stream, in memory that they would not fit.
//!
//! Python stores every object in the memo, but refers back to few of them. A first pass finds those
//! few. In the second pass every other value has exactly one owner, so once the caller has folded
//! an object into a few numbers, its parts can be freed.

use std::io::Read;

use trainio_core::Result;

use crate::machine::{Heap, Stack};
use crate::{Node, NodeId, Op, OpReader, Pickle, Value};

impl Pickle {
    /// Loads the pickle of `num_bytes` that `open` reads. It is read twice.
    ///
    /// `fold` sees each instance after its call, and again once it has its state. If it returns
    /// three numbers, they replace the instance, and [`Pickle::folded`] gives them back.
    pub fn load_folding<R: Read>(
        open: impl Fn() -> R,
        num_bytes: u64,
        mut fold: impl FnMut(&Self, Value) -> Result<Option<[u32; 3]>>,
    ) -> Result<Self> {
        let owners = Owners::scan(OpReader::new(open(), num_bytes), num_bytes)?;
        let (mut heap, mut stack) = (Heap::with_owners(owners), Stack::default());
        OpReader::new(open(), num_bytes).for_each(|op| {
            heap.execute(&mut stack, op, &mut |_, _| Ok(()))?;
            if matches!(op, Op::Call | Op::Build) {
                let pickle = Self { nodes: std::mem::take(&mut heap.nodes), root: Value::None };
                let folded = fold(&pickle, stack.last()?)?;
                heap.nodes = pickle.nodes;
                if let Some(numbers) = folded {
                    let instance = stack.pop()?;
                    stack.push(heap.replace(instance, Value::Folded(numbers)));
                }
            }
            Ok(())
        })?;
        Ok(heap.into_pickle(stack.pop()?))
    }

    /// The numbers that [`Pickle::load_folding`] put in the place of an instance.
    pub fn folded(&self, value: Value) -> Option<[u32; 3]> {
        let content = match self.node(value) {
            Some(Node::Object(object)) => object.state?,
            _ => value,
        };
        if let Value::Folded(numbers) = content { Some(numbers) } else { None }
    }
}

/// Knows which nodes have a single owner, and which places in the heap are free.
pub(crate) struct Owners {
    /// The memo numbers that the pickle refers back to, below `num_scanned`.
    recalled: Bits,
    /// A pickle has fewer memo entries than bytes. A higher number is taken to be recalled, so that
    /// it cannot make `recalled` large.
    num_scanned: u64,
    shared: Bits,
    pub free: Vec<NodeId>,
}

impl Owners {
    fn scan(ops: OpReader<impl Read>, num_bytes: u64) -> Result<Self> {
        let mut recalled = Bits::default();
        ops.for_each(|op| {
            if let Op::Get(number) = op
                && number < num_bytes
            {
                recalled.insert(number as usize);
            }
            Ok(())
        })?;
        Ok(Self { recalled, num_scanned: num_bytes, shared: Bits::default(), free: Vec::new() })
    }

    pub(crate) fn is_recalled(&self, number: u64) -> bool {
        number >= self.num_scanned || self.recalled.contains(number as usize)
    }

    pub(crate) fn share(&mut self, value: Value) {
        if let Value::Node(id) = value {
            self.shared.insert(id.0);
        }
    }
}

impl Heap {
    /// Takes a node out of the heap, if the caller holds the only reference to it.
    pub(crate) fn take(&mut self, value: Value) -> Option<Node> {
        let (Value::Node(id), Some(owners)) = (value, &mut self.owners) else { return None };
        (!owners.shared.contains(id.0)).then(|| {
            owners.free.push(id);
            std::mem::replace(&mut self.nodes[id.0], Node::Extension(0))
        })
    }

    /// Frees `instance`, and returns the value that stands for it. If the memo refers to it, it
    /// stays, and only its state is replaced.
    fn replace(&mut self, instance: Value, folded: Value) -> Value {
        let (kept, mut unused) = match (self.take(instance), instance) {
            (Some(node), _) => (folded, Some(node)),
            (None, Value::Node(id)) if let Node::Object(object) = &mut self.nodes[id.0] => {
                let state = object.state.replace(folded);
                (instance, state.and_then(|state| self.take(state)))
            }
            (None, _) => (folded, None),
        };
        let mut pending = Vec::new();
        while let Some(node) = unused {
            for_each_child(node, |child| pending.extend(self.take(child)));
            unused = pending.pop();
        }
        kept
    }
}

fn for_each_child(node: Node, visit: impl FnMut(Value)) {
    let flat = |entries: Vec<(Value, Value)>| entries.into_iter().flat_map(<[Value; 2]>::from);
    match node {
        Node::List(items) | Node::Tuple(items) | Node::Set(items) => {
            items.into_iter().for_each(visit);
        }
        Node::Dict(entries) => flat(entries).for_each(visit),
        Node::Persistent(id) => [id].into_iter().for_each(visit),
        Node::Object(object) => {
            let own = [object.callable].into_iter().chain(object.keywords).chain(object.state);
            let listed = object.arguments.into_iter().chain(object.items);
            own.chain(listed).chain(flat(object.entries)).for_each(visit);
        }
        _ => {}
    }
}

#[derive(Default)]
struct Bits(Vec<u64>);

impl Bits {
    fn insert(&mut self, at: usize) {
        if at / 64 >= self.0.len() {
            self.0.resize(at / 64 + 1, 0);
        }
        self.0[at / 64] |= 1 << (at % 64);
    }

    fn contains(&self, at: usize) -> bool {
        self.0.get(at / 64).is_some_and(|word| word >> (at % 64) & 1 == 1)
    }
}
