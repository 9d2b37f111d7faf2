//! `inspect` for a run file, which is its plan.

use trainio_core::display::{counted, grouped, percent};
use trainio_core::{Progress, Result};
use trainio_loader::{RunFile, RunPlan, SplitPlan};
use trainio_store::Location;

use super::table;
use crate::subjects::phase_row;
use crate::{Outcome, Summary};

pub(super) fn inspect(run: &Location, progress: &dyn Progress) -> Result<Outcome> {
    let plan = trainio_loader::plan(&RunFile::read(run)?, progress)?;
    Outcome::new(&plan, describe(&plan))
}

fn describe(plan: &RunPlan) -> Summary {
    let (steps, samples) = (counted(plan.num_steps, "step"), counted(plan.num_samples, "sample"));
    let scope = if plan.has_more_epochs { "The first epoch" } else { "The run" };
    let mut summary = Summary::new(format!("{scope} takes {steps} and reads {samples}"));
    let header = ["steps", "from sample", "global batch", "micro batches a rank"];
    summary.paragraph(table(header, plan.schedule.iter().map(phase_row)));
    for split in &plan.splits {
        summary.paragraph(describe_split(split));
    }
    for note in &plan.notes {
        summary.paragraph(format!("note: {note}"));
    }
    summary
}

fn describe_split(SplitPlan { name, sources }: &SplitPlan) -> String {
    let total = sources.iter().map(|source| source.num_samples).sum();
    let rows = sources.iter().map(|source| {
        [
            source.path.clone(),
            grouped(source.num_samples),
            percent(source.num_samples, total),
            grouped(source.num_tokens),
            format!("{:.2}", source.num_epochs),
        ]
    });
    let mut text = table([name, "samples", "share", "tokens", "epochs"], rows);
    for source in sources {
        for part in &source.left_out {
            let tokens = counted(part.num_tokens, "token");
            let share = percent(part.num_tokens, source.num_stored_tokens);
            let documents = match part.num_documents {
                0 => String::new(),
                count => format!(" in {}", counted(count, "document")),
            };
            let (path, cause) = (&source.path, &part.cause);
            text += &format!("\n  left out of {path}: {tokens} ({share}){documents}: {cause}");
        }
    }
    text
}
