//! The rules that join, cut or transpose tensors, in both directions.

use std::collections::{BTreeMap, HashMap};

use trainio_core::display::excerpt;
use trainio_core::{Error, Result};

use super::table::Rule;
use super::{Named, StoredNames, find, twice};
use crate::Tensor;

/// Stored tensors, and the tensors of `state_dict()` that transformers makes of them.
pub(crate) struct Group {
    pub stored: Vec<Named>,
    pub memory: Vec<Named>,
    rule: Option<Rule>,
}

impl Group {
    /// Whether the two sides differ by more than a name.
    pub(crate) fn is_fused(&self) -> bool {
        self.rule.is_some()
    }

    /// The stored form of new values for `memory`, in the order of `stored`.
    pub(crate) fn store(&self, memory: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let rows = || self.stored.iter().map(|it| it.1.shape()[0]);
        match self.rule {
            Some(Rule::Experts(parts, _)) => {
                let cut = |expert| cut(&memory[0].at(expert)?, rows().take(parts.len()));
                let experts = (0..(self.stored.len() / parts.len()) as u64).map(cut);
                Ok(experts.collect::<Result<Vec<_>>>()?.concat())
            }
            Some(Rule::Join(..)) => cut(&memory[0], rows()),
            Some(Rule::Cut(..)) => Ok(vec![Tensor::concat(0, memory)?]),
            Some(Rule::Turned(..)) => Ok(vec![turned(&memory[0])?]),
            _ => Ok(memory),
        }
    }
}

/// The place of a tensor in the one that it is joined into.
struct Part {
    whole: String,
    expert: usize,
    index: usize,
}

/// The parts of one tensor that have been found, by expert and index.
struct Parts {
    rule: Rule,
    names: &'static [&'static str],
    found: BTreeMap<(usize, usize), Named>,
}

/// Groups in the order of their first tensors. Those with parts are finished last.
#[derive(Default)]
struct Grouping {
    groups: Vec<Group>,
    open: HashMap<String, (usize, Parts)>,
}

pub(super) fn fuse(names: &StoredNames, tensors: Vec<Named>) -> Result<Vec<Group>> {
    let mut grouping = Grouping::default();
    'tensors: for (stored, tensor) in tensors {
        let name = names.memory_name(&stored);
        let (mut memory, mut used) = (vec![(name.clone(), tensor.clone())], None);
        for &rule in names.rules_for(&name).filter(|_| is_fusible(&tensor)) {
            let part = match rule {
                Rule::Experts(parts, whole) => expert_part(&name, parts, whole).zip(Some(parts)),
                Rule::Join(parts, whole) => module_part(&name, parts, whole).zip(Some(parts)),
                Rule::Cut(whole, parts) if let Some(new) = part_names(&name, whole, parts) => {
                    (memory, used) = (cut_equally(&tensor, new)?, Some(rule));
                    break;
                }
                Rule::Turned(end, axis) if name.ends_with(end) && tensor.shape().len() == 3 => {
                    if names.hidden_size.is_some_and(|it| it != tensor.shape()[axis]) {
                        (memory[0].1, used) = (turned(&tensor)?, Some(rule));
                    }
                    break;
                }
                _ => None,
            };
            if let Some((part, parts)) = part {
                grouping.add_part(part, (rule, parts), (stored, tensor))?;
                continue 'tensors;
            }
        }
        grouping.groups.push(Group { stored: vec![(stored, tensor)], memory, rule: used });
    }
    grouping.finish()
}

/// Gives the tensors of `state_dict()` their stored shapes. Their names are not yet renamed.
pub(super) fn unfuse(names: &StoredNames, tensors: Vec<Named>) -> Result<Vec<Named>> {
    let mut grouping = Grouping::default();
    'tensors: for (name, tensor) in tensors {
        let mut new = vec![(name.clone(), tensor.clone())];
        for &rule in names.rules_for(&name).filter(|_| is_fusible(&tensor)) {
            match rule {
                Rule::Experts(parts, whole)
                    if let Some(module) = name.strip_suffix(whole)
                        && module.ends_with(".experts.")
                        && let &[num_experts, _, _] = tensor.shape() =>
                {
                    if num_experts > MAX_EXPERTS {
                        let message = format!("`{}` has {num_experts} experts", excerpt(&name));
                        return Err(Error::bad_input(message));
                    }
                    new.clear();
                    for expert in 0..num_experts {
                        let parts = parts.iter().map(|it| format!("{module}{expert}.{it}.weight"));
                        new.extend(cut_equally(&tensor.at(expert)?, parts.collect())?);
                    }
                }
                Rule::Join(parts, whole) if let Some(parts) = part_names(&name, whole, parts) => {
                    new = cut_equally(&tensor, parts)?;
                }
                Rule::Cut(whole, parts) if let Some(part) = module_part(&name, parts, whole) => {
                    grouping.add_part(part, (rule, parts), (name, tensor))?;
                    continue 'tensors;
                }
                _ => {}
            }
        }
        grouping.groups.push(Group { stored: Vec::new(), memory: new, rule: None });
    }
    Ok(grouping.finish()?.into_iter().flat_map(|it| it.memory).collect())
}

/// Far above any model. An empty tensor can claim any number of experts, and each gets a name.
const MAX_EXPERTS: u64 = 1 << 16;

/// A quantised weight cannot be rearranged without its scales.
fn is_fusible(tensor: &Tensor) -> bool {
    tensor.dtype().is_wide_float() && !tensor.shape().is_empty()
}

impl Grouping {
    fn add_part(
        &mut self,
        part: Part,
        (rule, names): (Rule, &'static [&'static str]),
        tensor: Named,
    ) -> Result<()> {
        let (_, parts) = self.open.entry(part.whole).or_insert_with(|| {
            self.groups.push(Group { stored: Vec::new(), memory: Vec::new(), rule: Some(rule) });
            (self.groups.len() - 1, Parts { rule, names, found: BTreeMap::new() })
        });
        parts.found.insert((part.expert, part.index), tensor).map_or(Ok(()), |it| Err(twice(&it.0)))
    }

    fn finish(mut self) -> Result<Vec<Group>> {
        let mut open = Vec::from_iter(self.open);
        open.sort_by_key(|(_, (at, _))| *at);
        for (whole, (at, parts)) in open {
            let joined = parts.join().map_err(|it| it.at(format!("`{}`", excerpt(&whole))))?;
            self.groups[at].memory = vec![(whole, joined)];
            self.groups[at].stored = parts.found.into_values().collect();
        }
        Ok(self.groups)
    }
}

impl Parts {
    fn join(&self) -> Result<Tensor> {
        let (count, is_stacked) = (self.names.len(), matches!(self.rule, Rule::Experts(..)));
        let mut places =
            (0..self.found.len().next_multiple_of(count)).map(|it| (it / count, it % count));
        if let Some((expert, index)) = places.find(|it| !self.found.contains_key(it)) {
            let owner = if is_stacked { format!(" of expert {expert}") } else { String::new() };
            return Err(Error::bad_input(format!("`{}`{owner} is missing", self.names[index]))
                .with_hint("check that the checkpoint holds the whole model"));
        }
        let all: Vec<_> = self.found.values().collect();
        let differs = |(at, it): &(usize, &&Named)| {
            let (own, first) = (&it.1, &all[at % count].1);
            own.shape() != first.shape() || own.shape()[1..] != all[0].1.shape()[1..]
        };
        if let Some((_, (name, tensor))) = all.iter().enumerate().find(differs) {
            let message = format!("`{}` is {tensor}, which does not fit the rest", excerpt(name));
            return Err(Error::bad_input(message));
        }
        let joined =
            all.chunks(count).map(|it| Tensor::concat(0, it.iter().map(|it| it.1.clone())));
        let mut joined = joined.collect::<Result<Vec<_>>>()?;
        if is_stacked { Tensor::stack(joined) } else { Ok(joined.swap_remove(0)) }
    }
}

/// Reads a name such as `mlp.experts.3.up_proj.weight`.
fn expert_part(name: &str, parts: &[&str], whole: &str) -> Option<Part> {
    let (rest, part) = name.strip_suffix(".weight")?.rsplit_once('.')?;
    let (module, expert) = rest.rsplit_once('.').filter(|it| it.0.ends_with(".experts"))?;
    let (expert, index) = (expert.parse().ok()?, parts.iter().position(|it| *it == part)?);
    Some(Part { whole: format!("{module}.{whole}"), expert, index })
}

fn module_part(name: &str, parts: &[&str], whole: &str) -> Option<Part> {
    let (index, part) = parts.iter().enumerate().find(|it| find(name, it.1).is_some())?;
    Some(Part { whole: super::renamed(name.to_owned(), part, whole), expert: 0, index })
}

fn part_names(name: &str, whole: &str, parts: &[&str]) -> Option<Vec<String>> {
    find(name, whole)?;
    Some(parts.iter().map(|part| super::renamed(name.to_owned(), whole, part)).collect())
}

/// Cuts as `torch.chunk` does: if the rows do not divide evenly, the last part is shorter.
fn cut_equally(tensor: &Tensor, names: Vec<String>) -> Result<Vec<Named>> {
    let (total, count) = (tensor.shape()[0], names.len() as u64);
    let size = total.div_ceil(count);
    let parts = cut(tensor, (0..count).map(|it| size.min(total.saturating_sub(it * size))))?;
    Ok(names.into_iter().zip(parts).collect())
}

fn cut(tensor: &Tensor, rows: impl Iterator<Item = u64>) -> Result<Vec<Tensor>> {
    let mut end = 0;
    rows.map(|len| {
        end += len;
        tensor.narrow(0, end - len, len)
    })
    .collect()
}

/// Transposes each matrix of a stack.
fn turned(stack: &Tensor) -> Result<Tensor> {
    if stack.shape()[0] > MAX_EXPERTS {
        return Err(Error::bad_input(format!("{stack} has too many experts")));
    }
    let matrices = (0..stack.shape()[0]).map(|it| stack.at(it)?.transposed());
    Tensor::stack(matrices.collect::<Result<Vec<_>>>()?)
}
