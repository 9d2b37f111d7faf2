//! `trainio pack`.

use trainio_core::display::{counted, grouped, percent};
use trainio_core::{Progress, Result, Task};
use trainio_jobs::cluster::pack_on;
use trainio_jobs::pack::{FileTotals, PackOptions, PackReport, pack};
use trainio_report::{Outcome, Summary, describe_labels, sources_table};

use crate::ray::{Ray, RayFlag, run_on};

const EXAMPLES: &str = "\
Examples:
  # Pack chats for transformers or TRL
  trainio pack chats.jsonl --tokenizer Qwen/Qwen3-8B --pack-size 4096 -o train.parquet

  # Pack the training split of a data set, and name its columns
  trainio pack math/ --split train --columns user=problem,assistant=solution \\
      --tokenizer Qwen/Qwen3-8B --pack-size 4096 -o train.parquet

  # Mix several sources, without duplicates or test questions
  trainio pack --mix mix.toml --dedup --decontaminate test.jsonl --rejects rejects.jsonl \\
      --tokenizer Qwen/Qwen3-8B --pack-size 4096 -o train.parquet

  # Pack preference pairs for DPO or a reward model
  trainio pack pairs.jsonl --task preference --tokenizer Qwen/Qwen3-8B \\
      --pack-size 8192 -o pairs.parquet

  # Teach a base model to chat, with the template of its chat model
  trainio pack chats.jsonl --tokenizer Qwen/Qwen3-8B-Base --chat-template Qwen/Qwen3-8B \\
      --pack-size 4096 -o train.parquet";

/// Tokenize fine-tuning data and pack it into sequences of up to a given length
#[derive(clap::Args)]
#[command(after_help = EXAMPLES, mut_arg("valid_key", |it| it.requires("valid_fraction")))]
pub(crate) struct Args {
    #[command(flatten)]
    options: PackOptions,

    #[command(flatten)]
    on: RayFlag,
}

pub(crate) fn run(
    Args { options, on }: Args,
    ray: &dyn Ray,
    progress: &dyn Progress,
) -> Result<Outcome> {
    let report = match &on.ray {
        None => pack(&options, progress)?,
        Some(address) => run_on(ray, address, |cluster| pack_on(cluster, &options, progress))?,
    };
    Outcome::new(&report, summarise(&report))
}

pub(crate) fn summarise(report: &PackReport) -> Summary {
    let PackReport { output, format, pack_size, totals, .. } = report;
    let counts = &totals.counts;
    let verb = if report.cached { "Up to date:" } else { "Wrote" };
    let what = report.shard.map_or(format!("{format} format"), |shard| format!("shard {shard}"));
    let mut summary = Summary::new(format!("{verb} {output} ({what})"));
    summary.field("read", trainio_rows::short_list(&report.files));
    summary.field("rows", format!("{}, {}", grouped(counts.num_rows), report.shape));
    summary.field("tokenizer", format!("{} ({})", report.tokenizer, report.engine));
    let pack_size = &(!report.unpacked).then_some(*pack_size);
    describe_file(&mut summary, report.task, &totals.train, *pack_size);
    let (num_truncated, num_split) = (grouped(counts.num_truncated), grouped(counts.num_split));
    let (num_dropped, num_skipped) =
        (grouped(counts.num_dropped), grouped(counts.skipped.num_rows));
    summary.field("changed", format!("{num_truncated} truncated, {num_split} split, {num_dropped} dropped, {num_skipped} skipped"));
    if report.num_resumed_rows > 0 {
        summary.field("resumed", format!("after {}", counted(report.num_resumed_rows, "row")));
    }
    if let Some(metadata) = &report.metadata {
        summary.field("metadata", metadata);
    }
    if let Some(rejects) = &report.rejects {
        summary.field("rejects", rejects);
    }
    if let (Some(output), Some(valid)) = (&report.valid_output, &totals.valid) {
        summary.paragraph(format!("{verb} {output} (validation)"));
        describe_file(&mut summary, report.task, valid, *pack_size);
    }
    if totals.sources.len() > 1 || totals.sources.iter().any(|source| source.epochs != 1.0) {
        summary.paragraph(sources_table(&totals.sources));
    }
    if !report.notes.is_empty() {
        let lines: Vec<_> = report.notes.iter().map(|note| format!("note: {note}")).collect();
        summary.paragraph(lines.join("\n"));
    }
    let settings = &report.trainer_settings;
    summary.paragraph(match report.shard {
        Some(_) => "Give all shards to `trainio merge`, which writes the packs.".to_owned(),
        None => format!("Settings for {}:\n{}", settings.trainer, settings.text),
    });
    summary
}

fn describe_file(summary: &mut Summary, task: Task, file: &FileTotals, pack_size: Option<u32>) {
    let FileTotals { num_samples, num_packs, lower_bound, num_tokens, num_trained_tokens, .. } =
        *file;
    let trained = percent(num_trained_tokens, num_tokens);
    summary.field(&format!("{}s", task.noun()), grouped(num_samples));
    let (tokens, targets) = (grouped(num_tokens), grouped(num_trained_tokens));
    match task {
        Task::Prompts => summary.field("tokens", tokens),
        _ => summary.field("tokens", format!("{tokens}, of which {targets} trained ({trained})")),
    };
    if task == Task::Feedback && num_packs > 0 {
        summary.field("labels", describe_labels(file.num_desirable, num_samples));
    }
    // A shard has no packs yet.
    let Some(pack_size) = pack_size.filter(|_| num_packs > 0) else { return };
    let bound = match num_packs == lower_bound {
        true => "the fewest possible".to_owned(),
        false => format!("no plan has under {}", counted(lower_bound, "pack")),
    };
    summary.field(
        "packs",
        format!(
            "{} of {}, {:.2}% full; {bound}",
            grouped(num_packs),
            grouped(pack_size.into()),
            100.0 * file.fill
        ),
    );
}
