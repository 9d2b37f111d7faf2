//! The page of packed fine-tuning data.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result, Task, Unit};
use trainio_token_files::Histogram;
use trainio_token_files::packed::{Pack, PackCounts, PackedFile};

use super::losses::Losses;
use super::sequence_name;
use super::{SOURCE_COLUMNS, settings, source_rows};
use crate::page::chart::{Axis, Chart};
use crate::page::numbers::{bytes, compact, share};
use crate::page::sample::{NUM_SPACED, Sample};
use crate::page::table::Table;
use crate::page::{Block, Page};
use crate::{Decoder, describe_labels};

const SHARE_BINS: usize = 20;
/// So many sources have samples of their own on the page, and each has so many.
const MAX_SOURCES_SHOWN: usize = 24;
const SAMPLES_PER_SOURCE: usize = 2;
const EXTREMES: [&str; 3] = ["longest", "shortest", "least trained"];
/// The label and the minimum fill, in percent, of each row of the fill table.
const FILLS: [(&str, u64); 6] = [
    ("Full", 100),
    ("99 to 100%", 99),
    ("95 to 99%", 95),
    ("75 to 95%", 75),
    ("50 to 75%", 50),
    ("Under 50%", 0),
];

/// The index of a pack, and the index of a sequence within it.
type SampleIndex = (u64, usize);

/// Statistics from reading every pack.
#[derive(Default)]
struct PackStats {
    counts: PackCounts,
    sample_lengths: Histogram,
    pack_costs: Histogram,
    trained_shares: [u64; SHARE_BINS],
    num_untrained_samples: u64,
    /// The targets of all chosen sides and of all rejected ones, and the pairs in which the chosen
    /// side has more.
    trained_by_side: [u64; 2],
    num_longer_chosen: u64,
    greatest_id: u32,
    /// For each of [`EXTREMES`], the highest score and the first sample that has it.
    extremes: [Option<(f64, SampleIndex)>; 3],
}

impl PackStats {
    fn of(file: &PackedFile, pad_id: Option<u32>, progress: &dyn Progress) -> Result<Self> {
        progress.begin("reading packs", Some(file.num_packs()), Unit::Items);
        let mut stats = Self::default();
        for number in 0..file.num_packs() {
            let pack = file.pack(number)?;
            stats.counts.add(&pack);
            stats.pack_costs.add(pack.cost(file.layout().style()).into());
            stats.greatest_id = pack.ids().iter().copied().fold(stats.greatest_id, u32::max);
            for (sample, span) in pack.sequences().enumerate() {
                stats.sample_lengths.add(span.len() as u64);
                let is_padding =
                    |&at: &usize| Some(pack.ids()[at]) == pad_id && !pack.trained()[at];
                let num_padding = span.clone().skip(1).rev().take_while(is_padding).count();
                stats.add_sample(
                    (number, sample),
                    span.len() - num_padding,
                    num_trained(&pack, span),
                );
            }
            let sides = pack.sequences().take(2 * pack.margins().len());
            let targets = Vec::from_iter(sides.map(|span| num_trained(&pack, span) as u64));
            for &[chosen, rejected] in targets.as_chunks().0 {
                stats.trained_by_side[0] += chosen;
                stats.trained_by_side[1] += rejected;
                stats.num_longer_chosen += u64::from(chosen > rejected);
            }
            progress.advance(1)?;
        }
        Ok(stats)
    }

    fn add_sample(&mut self, index: SampleIndex, num_tokens: usize, num_trained: usize) {
        // A sample's first token is never trained, so the share is below 1.
        self.trained_shares[SHARE_BINS * num_trained / num_tokens] += 1;
        self.num_untrained_samples += u64::from(num_trained == 0);
        let (length, share) = (num_tokens as f64, num_trained as f64 / num_tokens as f64);
        for (best, score) in self.extremes.iter_mut().zip([length, -length, -share]) {
            if best.is_none_or(|(highest, _)| score > highest) {
                *best = Some((score, index));
            }
        }
    }
}

fn num_trained(pack: &Pack, span: Range<usize>) -> usize {
    pack.trained()[span].iter().filter(|&&is_trained| is_trained).count()
}

pub(super) fn page(path: &str, tokenizer: Option<&str>, progress: &dyn Progress) -> Result<Page> {
    let file = PackedFile::open_to_inspect(&[path], progress)?;
    let decoder = Decoder::for_packs(tokenizer, file.record())?;
    let losses = Losses::of(&file);
    let pad_id = file.record().and_then(|it| it.pad_id).filter(|_| losses.num_padding_tokens > 0);
    let stats = PackStats::of(&file, pad_id, progress)?;
    let counts = stats.counts;

    let mut page = Page::new(format!("Packed data, {} format", file.layout()), path);
    let most = grouped(counts.max_samples_per_pack.into());
    let task = file.layout().task();
    let (title, sequence) = match task {
        Task::Sft | Task::Feedback => ("Samples", "sample"),
        Task::Preference => ("Pairs", "side"),
        Task::Prompts => ("Prompts", "prompt"),
    };
    page.figure(title, grouped(counts.num_samples), format!("up to {most} in a pack"));
    if task == Task::Feedback {
        let labels = describe_labels(counts.num_desirable, counts.num_samples);
        page.figure("Desirable", share(counts.num_desirable, counts.num_samples), labels);
    } else if task == Task::Preference {
        let [chosen, rejected] =
            stats.trained_by_side.map(|it| grouped(it / counts.num_samples.max(1)));
        let means = format!("{chosen} scored tokens on average, and {rejected} if rejected");
        page.figure("Chosen is longer", share(stats.num_longer_chosen, counts.num_samples), means);
    }
    let num_tokens = counts.num_tokens.saturating_sub(losses.num_padding_tokens);
    page.figure("Tokens", compact(num_tokens), format!("{} stored", bytes(file.num_bytes())));
    let num_trained = counts.num_trained_tokens;
    let is_trained = task != Task::Prompts;
    if is_trained {
        page.figure("Trained", share(num_trained, num_tokens), counted(num_trained, "token"));
    }

    let section = page.section("Sample lengths").lengths(&stats.sample_lengths, sequence);
    if losses.num_padding_tokens > 0 {
        section.text("A length includes the sample's padding.");
    }
    if is_trained {
        page.section("Trained share").chart(trained_shares(&stats));
    }
    if !file.layout().is_unpacked() && file.record().is_none_or(|it| it.options["unpacked"] != true)
    {
        describe_fill(&mut page, &file, &stats, &losses);
    }
    losses.describe(&mut page);

    describe_sources(&mut page, &file, &losses, &decoder, progress)?;
    let samples = samples(&file, &stats, &decoder)?;
    page.wide_section("Samples").add(Block::Samples { samples, has_mask: is_trained });
    describe_origin(&mut page, &file);

    let vocab_size = file.record().map(|record| record.vocab_size).filter(|&size| size > 0);
    let vocab_size = vocab_size.or(decoder.vocab_size()).unwrap_or(0);
    if (1..=stats.greatest_id).contains(&vocab_size) {
        let (id, size) = (stats.greatest_id, grouped(vocab_size.into()));
        page.faults.push(format!("The id {id} is outside the vocabulary of {size}."));
    }
    if is_trained && stats.num_untrained_samples > 0 {
        let samples = counted(stats.num_untrained_samples, "sample");
        page.warnings.push(format!("Nothing is trained in {samples}."));
    }
    page.warnings.extend(decoder.note().map(Into::into));
    Ok(page)
}

fn trained_shares(stats: &PackStats) -> Chart {
    let greatest = stats.trained_shares.iter().copied().max().unwrap_or(0);
    let (x, y) =
        (Axis::shares("Trained tokens in a sample"), Axis::counts("Number of samples", greatest));
    let mut chart = Chart::new("Histogram of the trained share of a sample", x, y);
    for (bin, &count) in stats.trained_shares.iter().enumerate() {
        let edges = [bin, bin + 1].map(|edge| edge as f64 / SHARE_BINS as f64);
        let [from, to] = edges.map(|edge| 100.0 * edge);
        chart.bar(0, edges, count, format!("{from:.0} to {to:.0}%: {}", counted(count, "sample")));
    }
    chart
}

fn describe_fill(page: &mut Page, file: &PackedFile, stats: &PackStats, losses: &Losses) {
    let (counts, layout) = (stats.counts, file.layout());
    let recorded_size = file.record().map(|record| record.pack_size);
    let pack_size = u64::from(recorded_size.unwrap_or(counts.pack_costs(layout.style())[1]));
    let num_positions = counts.num_packs.saturating_mul(pack_size);
    let num_filled = counts.total_cost(layout.style()).saturating_sub(losses.num_padding_tokens);
    let detail = match losses.lower_bound {
        Some(bound) if bound == counts.num_packs => "the fewest possible".into(),
        Some(bound) => format!("no plan has under {}", grouped(bound)),
        None => format!("in {}", counted(file.files().len() as u64, "file")),
    };
    page.figure("Packs", grouped(counts.num_packs), detail);
    let positions = counted(pack_size, "position");
    page.figure("Filled", share(num_filled, num_positions), format!("of {positions} a pack"));

    let mut classes = FILLS.map(|(name, _)| (name, 0));
    for (cost, count) in stats.pack_costs.counts() {
        let class = FILLS.iter().take_while(|(_, least)| 100 * cost < least * pack_size).count();
        classes[class].1 += count;
    }
    let section = page.section("Pack fill").table(Table::of_parts("Fill", "Packs", &classes));
    if losses.num_padding_tokens > 0 {
        let padding = share(losses.num_padding_tokens, num_positions);
        section.text(format!("This table counts padding, which takes {padding} of all positions."));
    }
    if file.records().any(|record| Some(record.pack_size) != recorded_size)
        && recorded_size.is_some()
    {
        section.text(format!(
            "The files differ in pack size, and all are measured against {positions}."
        ));
    }
    if recorded_size.is_none() {
        section
            .text(format!("No pack size is recorded, so the longest pack stands in: {positions}."));
    }
}

/// Evenly spaced samples, followed by the extremes.
fn samples(file: &PackedFile, stats: &PackStats, decoder: &Decoder) -> Result<Vec<Sample>> {
    let num_sequences = file.layout().task().num_sequences();
    let mut chosen: Vec<(SampleIndex, Vec<&str>)> = Vec::new();
    for part in (0..NUM_SPACED).filter(|_| file.num_packs() > 0) {
        let position = part * file.num_packs();
        let number = position / NUM_SPACED;
        let sample = position % NUM_SPACED * file.pack(number)?.num_samples() as u64 / NUM_SPACED;
        chosen.push(((number, sample as usize * num_sequences), Vec::new()));
    }
    chosen.dedup();
    let is_trained = stats.counts.num_trained_tokens > 0;
    let titles = EXTREMES.into_iter().take(if is_trained { 3 } else { 2 });
    for (title, &(_, (number, sequence))) in titles.zip(stats.extremes.iter().flatten()) {
        let index = (number, sequence - sequence % num_sequences);
        match chosen.iter_mut().find(|(other, _)| *other == index) {
            Some((_, titles)) => titles.push(title),
            None => chosen.push((index, vec![title])),
        }
    }
    let described =
        chosen.iter().map(|(index, titles)| describe_sample(file, *index, titles, decoder));
    Ok(described.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// The table by source, and the first samples of each.
fn describe_sources(
    page: &mut Page,
    file: &PackedFile,
    losses: &Losses,
    decoder: &Decoder,
    progress: &dyn Progress,
) -> Result<()> {
    if losses.sources.len() < 2 {
        return Ok(());
    }
    let section = page.wide_section("Sources");
    section.table(Table::new(SOURCE_COLUMNS, 1, source_rows(&losses.sources)));
    section.text("Samples, tokens and shares are those of the training file.");
    let names = losses
        .sources
        .iter()
        .filter(|it| it.num_drawn_rows + it.num_valid_rows > 0)
        .map(|it| it.name.clone());
    let mut seen = HashSet::new();
    let names =
        Vec::from_iter(names.filter(|name| seen.insert(name.clone())).take(MAX_SOURCES_SHOWN));
    let mut found: HashMap<_, Vec<SampleIndex>> =
        names.iter().map(|name| (name, Vec::new())).collect();
    for number in 0..file.num_packs() {
        let origins = file.origins(number)?.into_iter().flatten().enumerate();
        for (sample, origin) in origins.step_by(file.layout().task().num_sequences()) {
            if let Some(own) =
                found.get_mut(&origin.source).filter(|own| own.len() < SAMPLES_PER_SOURCE)
            {
                own.push((number, sample));
            }
        }
        if found.values().all(|own| own.len() == SAMPLES_PER_SOURCE) {
            break;
        }
        progress.advance(0)?;
    }
    let indices = names.iter().flat_map(|name| &found[name]);
    let described = indices.map(|&index| describe_sample(file, index, &[], decoder));
    let samples = described.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
    page.wide_section("Samples of each source").add(Block::Samples { samples, has_mask: true });
    Ok(())
}

/// The sample that starts at `index`: one sequence, or both sides of a pair.
fn describe_sample(
    file: &PackedFile,
    (number, first): SampleIndex,
    titles: &[&str],
    decoder: &Decoder,
) -> Result<Vec<Sample>> {
    let sequences = first..first + file.layout().task().num_sequences();
    sequences.map(|sequence| describe_sequence(file, (number, sequence), titles, decoder)).collect()
}

fn describe_sequence(
    file: &PackedFile,
    (number, sequence): SampleIndex,
    titles: &[&str],
    decoder: &Decoder,
) -> Result<Sample> {
    let pack = file.pack(number)?;
    let span = pack.sequences().nth(sequence).unwrap_or_default();
    let (ids, trained) = (&pack.ids()[span.clone()], &pack.trained()[span.clone()]);
    let mut title =
        format!("Pack {number}, {}", sequence_name(file.layout().task(), &pack, sequence));
    if !titles.is_empty() {
        title += &format!(": the {}", titles.join(", the "));
    }
    let (num_tokens, num_trained) = (ids.len() as u64, num_trained(&pack, span) as u64);
    let mut detail = format!("{}, {} trained", counted(num_tokens, "token"), grouped(num_trained));
    if let Some(origin) = file.origins(number)?.unwrap_or_default().get(sequence) {
        detail += &format!(", from {origin}");
    }
    Sample::new(title, detail, num_tokens, decoder, |range| {
        let range = range.start as usize..range.end as usize;
        Ok((ids[range.clone()].into(), trained[range].into()))
    })
}

fn describe_origin(page: &mut Page, file: &PackedFile) {
    let section = page.wide_section("How it was made");
    let mut facts = vec![("fingerprint".into(), file.fingerprint().to_string())];
    if let Some(record) = file.record() {
        if file.files().len() > 1 {
            section.text("The options are those of the first file.");
        }
        facts.push(("tokenizer".into(), record.tokenizer_name.clone()));
        facts.push(("vocab_size".into(), record.vocab_size.to_string()));
        facts.extend(settings(&record.options));
    } else {
        section.text("No record says how these packs were made.");
    }
    section.settings(facts);
}
