//! NeMo: a `.npy` of dicts with `input_ids`, `loss_mask` and `seq_start_id`.

use trainio_core::Task;

use super::{BatchStyle, Definition};

pub(super) const DEFINITION: Definition =
    Definition { task: Task::Sft, style: BatchStyle::Nemo, is_default: true, columns: None };
