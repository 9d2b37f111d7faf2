//! The ways to store packs. Each layout is one file in this folder and one line in `layouts!`.

use serde::{Deserialize, Serialize};
use trainio_core::{Error, Result, Task};

use super::parquet::Page;
use super::{BatchStyle, Pack};

macro_rules! layouts {
    ($($variant:ident => $module:ident,)*) => {
        $(mod $module;)*

        /// How a file stores its packs. Users choose one with `--format`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(rename_all = "snake_case")]
        #[expect(missing_docs, reason = "the file of each layout describes it")]
        pub enum Layout {
            $($variant,)*
        }

        impl Layout {
            /// All layouts. A Parquet file is read in the first one whose columns it has.
            pub const ALL: &[Self] = &[$(Self::$variant,)*];

            pub(super) fn definition(self) -> &'static Definition {
                match self {
                    $(Self::$variant => &$module::DEFINITION,)*
                }
            }
        }
    };
}

layouts! {
    Nemo => nemo,
    Bridge => bridge,
    Hf => hf,
    Unpacked => unpacked,
    Preference => preference,
    Feedback => feedback,
    Prompts => prompts,
}

trainio_core::choice!(Layout);

pub(super) struct Definition {
    /// What its samples are for.
    pub task: Task,
    /// The style that the packs are sized for, and read in by default.
    pub style: BatchStyle,
    /// Whether a file gets this layout from its extension alone.
    pub is_default: bool,
    /// The Parquet columns, or `None` for NumPy's `.npy`.
    pub columns: Option<Columns>,
}

/// A layout in Parquet: one row for each pack, in columns of integer lists.
pub(super) struct Columns {
    /// The name of each column that is written, and the annotation of its type.
    pub written: &'static [(&'static str, &'static str)],
    /// Adds a pack to the pages of those columns.
    pub write: fn(&mut [Page], &Pack),
    /// The columns by which a file is recognised. They are always read.
    pub required: &'static [&'static str],
    /// The other columns to read, given the names of all that the file has.
    pub optional: fn(&[&str]) -> Vec<&'static str>,
    /// Makes a pack from one row of the required and the optional columns.
    pub read: fn(&[NamedList]) -> Result<Pack>,
}

pub(super) type NamedList = (&'static str, Vec<i64>);

impl Layout {
    /// What the samples are for.
    pub fn task(self) -> Task {
        self.definition().task
    }

    /// The layout of a task that has only one.
    pub fn of_task(task: Task) -> Option<Self> {
        Self::ALL.iter().copied().find(|layout| layout.task() == task && task != Task::Sft)
    }

    /// Whether each row is always one sample.
    pub fn is_unpacked(self) -> bool {
        matches!(self, Self::Unpacked | Self::Prompts)
    }

    /// The keys of a dataset's item in `style`.
    pub fn item_keys(self, style: BatchStyle) -> Vec<&'static str> {
        let scored = |last| vec!["input_ids", "completion_mask", "seq_lengths", last];
        match self.task() {
            Task::Preference => scored("margin_bits"),
            Task::Feedback => scored("desirable"),
            Task::Sft | Task::Prompts => style.item_keys().into(),
        }
    }

    /// The pack of an item, from the lists under its [keys](Self::item_keys).
    pub fn pack_of_item(self, style: BatchStyle, lists: &[&[i64]]) -> Result<Pack> {
        match (&self.definition().columns, lists) {
            (_, &[ids, marks, offsets]) => Pack::from_item(style, [ids, marks, offsets]),
            (Some(columns), [_, _, _, _]) if self.task() != Task::Sft => {
                let keys = self.item_keys(style).into_iter();
                (columns.read)(&Vec::from_iter(keys.zip(lists.iter().map(|list| list.to_vec()))))
            }
            _ => Err(Error::usage("an item lacks some of its lists")),
        }
    }

    /// The batch style of the trainer that reads this layout.
    pub fn style(self) -> BatchStyle {
        self.definition().style
    }

    /// The extensions that such a file may have, the usual one first.
    pub fn extensions(self) -> &'static [&'static str] {
        if self.definition().columns.is_some() { &["parquet", "pq"] } else { &["npy"] }
    }

    /// The layout that a file with this extension gets by default.
    pub fn of_extension(extension: &str) -> Option<Self> {
        let mut defaults = Self::ALL.iter().filter(|layout| layout.definition().is_default);
        defaults.find(|layout| layout.extensions().contains(&extension)).copied()
    }
}
