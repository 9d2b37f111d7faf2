//! The page of a run file.

use std::cmp::Reverse;

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result};
use trainio_loader::{
    Milestone, PlannedPhase, RunFile, RunPlan, SplitPlan, Timeline, plan_with_timeline,
};
use trainio_store::Location;

use crate::page::chart::{Axis, Chart, MAX_SERIES};
use crate::page::numbers::{compact, share, value_text};
use crate::page::table::Table;
use crate::page::{Page, sentence};

const MAX_DRAWN_PHASES: usize = 400;
/// With more stages than this, the labels would overlap.
const MAX_LABELLED_STAGES: usize = 3;

/// One source, or the group of all sources that are too small to draw separately.
struct Series {
    name: String,
    sources: Vec<usize>,
}

impl Series {
    fn of(train: &SplitPlan) -> Vec<Self> {
        let mut order: Vec<_> = (0..train.sources.len()).collect();
        order.sort_by_key(|&source| Reverse(train.sources[source].num_samples));
        let num_alone = if order.len() > MAX_SERIES { MAX_SERIES - 1 } else { order.len() };
        let others = order.split_off(num_alone);
        let alone = |it: usize| Self { name: train.sources[it].path.clone(), sources: vec![it] };
        let name = counted(others.len() as u64, "other source");
        let others = (!others.is_empty()).then_some(Self { name, sources: others });
        order.into_iter().map(alone).chain(others).collect()
    }

    fn num_samples(&self, at: &Milestone) -> u64 {
        self.sources.iter().map(|&source| at.num_samples[source]).sum()
    }

    fn most_epochs(&self, at: &Milestone) -> f64 {
        self.sources.iter().map(|&source| at.num_epochs[source]).fold(0.0, f64::max)
    }
}

pub(super) fn page(location: &Location, progress: &dyn Progress) -> Result<Page> {
    let run = RunFile::read(location)?;
    let (plan, timeline) = plan_with_timeline(&run, progress)?;
    let mut page = Page::new("Run plan", &location.to_string());
    page.warnings.extend(plan.notes.iter().map(|note| sentence(note)));
    add_figures(&mut page, &plan);

    let series = Series::of(&plan.splits[0]);
    let section = page.section("Blend shares").chart(shares(&plan, &timeline, &series));
    if timeline.is_shuffled {
        section
            .text("The cyclic sampler shuffles the blend, so these are averages over its epoch.");
    } else {
        let num_stages = run.data.stages().iter().filter(|it| it.start < plan.num_samples).count();
        if num_stages > timeline.milestones.iter().filter(|it| it.starts_stage).count() {
            section.text(
                "Not every stage has a rule of its own, so a band may be the average of several.",
            );
        }
    }
    page.section("Epochs of each source").chart(epochs(&plan, &timeline, &series));
    page.section("Batch schedule").chart(batch_sizes(&plan));
    let columns = ["Steps", "From sample", "Global batch", "Micro batches a rank"];
    page.section("Batch sizes").table(Table::new(columns, 1, plan.schedule.iter().map(phase_row)));
    plan.splits.iter().for_each(|split| describe_split(&mut page, split));
    Ok(page)
}

fn add_figures(page: &mut Page, plan: &RunPlan) {
    let sources = &plan.splits[0].sources;
    let scope = if plan.has_more_epochs { "in the first epoch" } else { "in the whole run" };
    page.figure("Steps", grouped(plan.num_steps), scope);
    let origin = format!("from {}", counted(sources.len() as u64, "source"));
    page.figure("Samples", grouped(plan.num_samples), origin);
    let num_tokens = sources.iter().fold(0, |sum, it| it.num_tokens.saturating_add(sum));
    page.figure("Tokens", compact(num_tokens), counted(num_tokens, "token"));
    let size = |planned: &PlannedPhase| grouped(planned.phase.global_batch_size);
    match &plan.schedule[..] {
        [] => {}
        [only] => page.figure("Global batch", size(only), "at every step"),
        [first, .., last] => {
            page.figure("Global batch", size(last), format!("{} at the start", size(first)))
        }
    }
    if let Some(most) = sources.iter().max_by(|a, b| a.num_epochs.total_cmp(&b.num_epochs)) {
        page.figure("Most epochs", value_text(most.num_epochs), &most.path);
    }
}

/// An empty chart over the steps, with a vertical line wherever the blend changes.
fn stage_chart(summary: &str, plan: &RunPlan, timeline: &Timeline, y: Axis) -> Chart {
    let mut chart = Chart::new(summary, Axis::up_to("Step", plan.num_steps), y);
    let starts: Vec<_> = timeline.milestones.iter().filter(|it| it.starts_stage).collect();
    let mut first_free = 0;
    for Milestone { step, .. } in &starts {
        let label =
            (starts.len() <= MAX_LABELLED_STAGES && *step >= first_free).then(|| grouped(*step));
        if label.is_some() {
            // A label is about this wide.
            first_free = step + plan.num_steps / 8;
        }
        chart.rule(*step as f64, label.unwrap_or_default());
    }
    chart
}

fn shares(plan: &RunPlan, timeline: &Timeline, series: &[Series]) -> Chart {
    let y = Axis::shares("Share of the samples");
    let mut chart = stage_chart("The share of each source over the steps", plan, timeline, y);
    // Between two changes of the blend, the shares are steady.
    let is_edge = |it: &&Milestone| it.starts_stage || [0, plan.num_steps].contains(&it.step);
    let edges: Vec<_> = timeline.milestones.iter().filter(is_edge).collect();
    for (from, to) in edges.iter().zip(&edges[1..]) {
        let taken = |it: &Series| it.num_samples(to) - it.num_samples(from);
        let (total, mut below) = (series.iter().map(taken).sum::<u64>(), 0);
        for (number, one) in series.iter().enumerate().filter(|(_, one)| taken(one) > 0) {
            let heights = [below, below + taken(one)].map(|edge| edge as f64 / total as f64);
            let (steps, share) = (step_range(from.step, to.step), share(taken(one), total));
            let tip = format!("{}, steps {steps}: {share}", one.name);
            chart.rectangle(number, [from.step as f64, to.step as f64], heights, tip);
            below += taken(one);
        }
    }
    chart.with_legend(series.iter().map(|one| one.name.clone()).collect())
}

fn epochs(plan: &RunPlan, timeline: &Timeline, series: &[Series]) -> Chart {
    let at_end = |one: &Series| timeline.milestones.last().map_or(0.0, |end| one.most_epochs(end));
    let y = Axis::amounts("Epochs", series.iter().map(at_end).fold(0.0, f64::max));
    let mut chart = stage_chart("The epochs of each source over the steps", plan, timeline, y);
    let mut legend = Vec::new();
    for (number, one) in series.iter().enumerate() {
        let bound = if one.sources.len() > 1 { "at most " } else { "" };
        let text = format!("{}: {bound}{}", one.name, value_text(at_end(one)));
        let points = timeline.milestones.iter().map(|at| [at.step as f64, one.most_epochs(at)]);
        chart.line(number, points, text.clone());
        legend.push(text);
    }
    chart.with_legend(legend)
}

fn batch_sizes(plan: &RunPlan) -> Chart {
    let sizes = plan.schedule.iter().map(|planned| planned.phase.global_batch_size);
    let (x, greatest) = (Axis::up_to("Step", plan.num_steps), sizes.max().unwrap_or(0));
    let y = Axis::counts("Samples in a step", greatest);
    let mut chart = Chart::new("The global batch size over the steps", x, y);
    let groups = plan.schedule.chunks(plan.schedule.len().div_ceil(MAX_DRAWN_PHASES).max(1));
    let corners = groups.flat_map(|group| {
        let (first, last) = (&group[0], &group[group.len() - 1]);
        [(first.first_step, first), (last.first_step + last.phase.num_steps, last)]
    });
    let points = corners.map(|(step, it)| [step as f64, it.phase.global_batch_size as f64]);
    chart.line(0, points, "Global batch size".into());
    chart
}

fn step_range(start: u64, end: u64) -> String {
    format!("{} to {}", grouped(start), grouped(end - 1))
}

pub(crate) fn phase_row(
    &PlannedPhase { first_step, phase, num_micro_batches }: &PlannedPhase,
) -> [String; 4] {
    let steps = step_range(first_step, first_step + phase.num_steps);
    [
        steps,
        grouped(phase.first_sample),
        grouped(phase.global_batch_size),
        grouped(num_micro_batches),
    ]
}

fn describe_split(page: &mut Page, split: &SplitPlan) {
    let total = split.sources.iter().map(|source| source.num_samples).sum();
    let mut sources: Vec<_> = split.sources.iter().collect();
    sources.sort_by_key(|source| Reverse(source.num_samples));
    let rows = sources.iter().map(|source| {
        [
            source.path.clone(),
            grouped(source.num_samples),
            share(source.num_samples, total),
            grouped(source.num_tokens),
            grouped(source.num_stored_tokens),
            format!("{:.2}", source.num_epochs),
        ]
    });
    let section = page.wide_section(&format!("The {} split", split.name));
    let columns = ["Source", "Samples", "Share", "Tokens read", "Tokens stored", "Epochs"];
    section.table(Table::new(columns, 1, rows));

    let left_out = sources.iter().flat_map(|it| it.left_out.iter().map(move |part| (it, part)));
    let rows = left_out.map(|(source, part)| {
        let [documents, tokens] = [part.num_documents, part.num_tokens].map(grouped);
        let share = share(part.num_tokens, source.num_stored_tokens);
        [source.path.clone(), part.cause.clone(), documents, tokens, share]
    });
    if sources.iter().any(|source| !source.left_out.is_empty()) {
        section.table(Table::new(["Left out of", "Why", "Documents", "Tokens", "Share"], 2, rows));
    }
}
