//! Where in a Megatron checkpoint a tensor is: in which tower, layer and expert.

/// One of several modules that are alike, such as a layer or an expert.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Level {
    /// The part of the key before the number, such as `decoder.layers.`.
    pub name: &'static str,
    pub index: u64,
    pub count: u64,
    /// Whether Megatron stacks the modules along an axis of one tensor (`decoder.layers.mlp...`)
    /// or numbers them in the key (`decoder.layers.3.mlp...`).
    pub is_stacked: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    /// The tower's prefix, such as `vision_model.`.
    pub root: &'static str,
    pub levels: Vec<Level>,
    /// The module within the first level that holds the later levels and the tensor, such as the
    /// `transformer_layer.` of an MTP layer.
    pub inner: &'static str,
}

/// The start of a key, and `(index, length)` for each leading axis that stacks layers or experts.
#[derive(PartialEq)]
pub(crate) struct Address {
    pub prefix: String,
    pub axes: Vec<(u64, u64)>,
}

impl Place {
    /// The address at which an import writes the tensor.
    pub(crate) fn address(&self) -> Address {
        self.address_if(|at| self.levels[at].is_stacked)
    }

    /// The addresses at which a checkpoint may have it. Any number of the outer levels may be
    /// numbered, with the others stacked.
    pub(crate) fn addresses(&self) -> impl Iterator<Item = Address> {
        (0..=self.levels.len()).map(|num_numbered| self.address_if(|at| at >= num_numbered))
    }

    fn address_if(&self, is_stacked: impl Fn(usize) -> bool) -> Address {
        let mut address = Address { prefix: self.root.into(), axes: Vec::new() };
        for (at, level) in self.levels.iter().enumerate() {
            address.prefix += level.name;
            match is_stacked(at) {
                true => address.axes.push((level.index, level.count)),
                false => address.prefix += &format!("{}.", level.index),
            }
            if at == 0 {
                address.prefix += self.inner;
            }
        }
        address
    }
}

impl Address {
    /// The key of a module's extra state.
    pub(crate) fn extra_state(&self, stem: &str) -> String {
        let axes = if self.axes.is_empty() { &[(0, 1)][..] } else { &self.axes };
        let (at, of): (Vec<_>, Vec<_>) =
            axes.iter().map(|(a, b)| (a.to_string(), b.to_string())).unzip();
        format!("{}{stem}_extra_state/shard_{}_{}", self.prefix, at.join("."), of.join("."))
    }
}
