//! Finds the tokens that a text starts with.

use foldhash::HashMap;

#[derive(Clone, Copy)]
struct Node {
    number: u32,
    id: u32,
}

const NO_ID: u32 = u32::MAX;

#[derive(Default)]
pub(crate) struct Trie {
    /// The nodes, keyed by the parent's number and a character. The root is number 0.
    nodes: HashMap<u64, Node>,
}

impl Trie {
    /// If a token occurs twice, its last id is used.
    pub(crate) fn new<'a>(tokens: impl Iterator<Item = (&'a str, u32)>) -> Self {
        let mut nodes = HashMap::default();
        for (token, id) in tokens {
            let mut parent = 0;
            for (at, c) in token.char_indices() {
                let number = nodes.len() as u32 + 1;
                let node = nodes.entry(edge(parent, c)).or_insert(Node { number, id: NO_ID });
                parent = node.number;
                if at + c.len_utf8() == token.len() {
                    node.id = id;
                }
            }
        }
        Self { nodes }
    }

    /// The length and id of each token that is a prefix of `text`, shortest first.
    #[inline]
    pub(crate) fn prefixes(&self, text: &str) -> impl Iterator<Item = (usize, u32)> {
        let step = |parent: &mut u32, (at, c): (usize, char)| {
            let node = self.nodes.get(&edge(*parent, c))?;
            *parent = node.number;
            Some((at + c.len_utf8(), node.id))
        };
        text.char_indices().scan(0, step).filter(|&(_, id)| id != NO_ID)
    }
}

#[inline]
fn edge(parent: u32, c: char) -> u64 {
    u64::from(parent) << 32 | u64::from(c)
}
