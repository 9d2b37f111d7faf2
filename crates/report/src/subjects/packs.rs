//! The page of packed fine-tuning data.

use std::ops::Range;

use trainio_core::display::{counted, grouped};
use trainio_core::{Progress, Result, Unit};
use trainio_corpus::Histogram;
use trainio_corpus::packed::{Pack, PackCounts, PackedFile};

use super::losses::Losses;
use super::settings;
use crate::Decoder;
use crate::page::chart::{Axis, Chart};
use crate::page::numbers::{bytes, compact, share};
use crate::page::sample::{NUM_SPACED, Sample};
use crate::page::table::Table;
use crate::page::{Block, Page};

const SHARE_BINS: usize = 20;
const EXTREMES: [&str; 3] = ["longest", "shortest", "least trained"];
/// Each class of packs, and the least fill in it, in percent.
const FILLS: [(&str, u64); 6] = [
    ("Full", 100),
    ("99 to 100%", 99),
    ("95 to 99%", 95),
    ("75 to 95%", 75),
    ("50 to 75%", 50),
    ("Under 50%", 0),
];

/// The number of a pack, and of a sample in it.
type Place = (u64, usize);

/// What reading every pack found.
#[derive(Default)]
struct Survey {
    counts: PackCounts,
    sample_lengths: Histogram,
    pack_costs: Histogram,
    trained_shares: [u64; SHARE_BINS],
    num_untrained_samples: u64,
    greatest_id: u32,
    /// For each of [`EXTREMES`], the highest score and the first sample that has it.
    extremes: [Option<(f64, Place)>; 3],
}

impl Survey {
    fn of(file: &PackedFile, pad_id: Option<u32>, progress: &dyn Progress) -> Result<Self> {
        progress.begin("reading packs", Some(file.num_packs()), Unit::Items);
        let mut survey = Self::default();
        for number in 0..file.num_packs() {
            let pack = file.pack(number)?;
            survey.counts.add(&pack);
            survey.pack_costs.add(pack.cost(file.layout()).into());
            survey.greatest_id = pack.ids().iter().copied().fold(survey.greatest_id, u32::max);
            for (sample, span) in pack.samples().enumerate() {
                survey.sample_lengths.add(span.len() as u64);
                let is_padding =
                    |&at: &usize| Some(pack.ids()[at]) == pad_id && !pack.trained()[at];
                let num_padding = span.clone().skip(1).rev().take_while(is_padding).count();
                survey.add_sample(
                    (number, sample),
                    span.len() - num_padding,
                    num_trained(&pack, span),
                );
            }
            progress.advance(1)?;
        }
        Ok(survey)
    }

    fn add_sample(&mut self, place: Place, num_tokens: usize, num_trained: usize) {
        // A sample's first token is never trained, so the share is below 1.
        self.trained_shares[SHARE_BINS * num_trained / num_tokens] += 1;
        self.num_untrained_samples += u64::from(num_trained == 0);
        let (length, share) = (num_tokens as f64, num_trained as f64 / num_tokens as f64);
        for (best, score) in self.extremes.iter_mut().zip([length, -length, -share]) {
            if best.is_none_or(|(highest, _)| score > highest) {
                *best = Some((score, place));
            }
        }
    }
}

fn num_trained(pack: &Pack, span: Range<usize>) -> usize {
    pack.trained()[span].iter().filter(|&&is_trained| is_trained).count()
}

pub fn page(path: &str, tokenizer: Option<&str>, progress: &dyn Progress) -> Result<Page> {
    let file = PackedFile::open_to_inspect(&[path], progress)?;
    let decoder = Decoder::for_packs(tokenizer, file.record())?;
    let losses = Losses::of(&file);
    let pad_id = file.record().and_then(|it| it.pad_id).filter(|_| losses.num_padding_tokens > 0);
    let survey = Survey::of(&file, pad_id, progress)?;
    let counts = survey.counts;

    let mut page = Page::new(format!("Packed data, {} format", file.layout()), path);
    let most = grouped(counts.max_samples_per_pack.into());
    page.figure("Samples", grouped(counts.num_samples), format!("up to {most} in a pack"));
    let num_tokens = counts.num_tokens.saturating_sub(losses.num_padding_tokens);
    page.figure("Tokens", compact(num_tokens), format!("{} stored", bytes(file.num_bytes())));
    let num_trained = counts.num_trained_tokens;
    page.figure("Trained", share(num_trained, num_tokens), counted(num_trained, "token"));

    let section = page.section("Sample lengths").lengths(&survey.sample_lengths, "sample");
    if losses.num_padding_tokens > 0 {
        section.text("A length includes the sample's padding.");
    }
    page.section("Trained share").chart(trained_shares(&survey));
    describe_fill(&mut page, &file, &survey, &losses);
    losses.describe(&mut page);

    let samples = samples(&file, &survey, &decoder)?;
    page.wide_section("Samples").add(Block::Samples { samples, has_mask: true });
    describe_origin(&mut page, &file);

    let vocab_size = file.record().map(|record| record.vocab_size).filter(|&size| size > 0);
    let vocab_size = vocab_size.or(decoder.vocab_size()).unwrap_or(0);
    if (1..=survey.greatest_id).contains(&vocab_size) {
        let (id, size) = (survey.greatest_id, grouped(vocab_size.into()));
        page.faults.push(format!("The id {id} is outside the vocabulary of {size}."));
    }
    if survey.num_untrained_samples > 0 {
        let samples = counted(survey.num_untrained_samples, "sample");
        page.warnings.push(format!("Nothing is trained in {samples}."));
    }
    page.warnings.extend(decoder.note().map(Into::into));
    Ok(page)
}

fn trained_shares(survey: &Survey) -> Chart {
    let greatest = survey.trained_shares.iter().copied().max().unwrap_or(0);
    let (x, y) =
        (Axis::shares("Trained tokens in a sample"), Axis::counts("Number of samples", greatest));
    let mut chart = Chart::new("Histogram of the trained share of a sample", x, y);
    for (bin, &count) in survey.trained_shares.iter().enumerate() {
        let edges = [bin, bin + 1].map(|edge| edge as f64 / SHARE_BINS as f64);
        let [from, to] = edges.map(|edge| 100.0 * edge);
        chart.bar(0, edges, count, format!("{from:.0} to {to:.0}%: {}", counted(count, "sample")));
    }
    chart
}

fn describe_fill(page: &mut Page, file: &PackedFile, survey: &Survey, losses: &Losses) {
    let (counts, layout) = (survey.counts, file.layout());
    let recorded_size = file.record().map(|record| record.pack_size);
    let pack_size = u64::from(recorded_size.unwrap_or(counts.pack_costs(layout)[1]));
    let num_places = counts.num_packs.saturating_mul(pack_size);
    let num_filled = counts.total_cost(layout).saturating_sub(losses.num_padding_tokens);
    let detail = match losses.lower_bound {
        Some(bound) if bound == counts.num_packs => "the fewest possible".into(),
        Some(bound) => format!("no plan has under {}", grouped(bound)),
        None => format!("in {}", counted(file.files().len() as u64, "file")),
    };
    page.figure("Packs", grouped(counts.num_packs), detail);
    let places = counted(pack_size, "place");
    page.figure("Filled", share(num_filled, num_places), format!("of {places} a pack"));

    let mut classes = FILLS.map(|(name, _)| (name, 0));
    for (cost, count) in survey.pack_costs.counts() {
        let class = FILLS.iter().take_while(|(_, least)| 100 * cost < least * pack_size).count();
        classes[class].1 += count;
    }
    let section = page.section("Pack fill").table(Table::of_parts("Fill", "Packs", &classes));
    if losses.num_padding_tokens > 0 {
        let padding = share(losses.num_padding_tokens, num_places);
        section.text(format!("This table counts padding, which takes {padding} of all places."));
    }
    if file.records().any(|record| Some(record.pack_size) != recorded_size)
        && recorded_size.is_some()
    {
        section
            .text(format!("The files differ in pack size, and all are measured against {places}."));
    }
    if recorded_size.is_none() {
        section.text(format!("No pack size is recorded, so the longest pack stands in: {places}."));
    }
}

/// Samples from all over the file, then the extremes.
fn samples(file: &PackedFile, survey: &Survey, decoder: &Decoder) -> Result<Vec<Sample>> {
    let mut chosen: Vec<(Place, Vec<&str>)> = Vec::new();
    for part in (0..NUM_SPACED).filter(|_| file.num_packs() > 0) {
        let position = part * file.num_packs();
        let number = position / NUM_SPACED;
        let sample = position % NUM_SPACED * file.pack(number)?.num_samples() as u64 / NUM_SPACED;
        chosen.push(((number, sample as usize), Vec::new()));
    }
    chosen.dedup();
    for (title, &(_, place)) in EXTREMES.into_iter().zip(survey.extremes.iter().flatten()) {
        match chosen.iter_mut().find(|(other, _)| *other == place) {
            Some((_, titles)) => titles.push(title),
            None => chosen.push((place, vec![title])),
        }
    }
    let describe = |((number, sample), titles): (Place, Vec<&str>)| {
        let pack = file.pack(number)?;
        let span = pack.samples().nth(sample).unwrap_or_default();
        let (ids, trained) = (&pack.ids()[span.clone()], &pack.trained()[span.clone()]);
        let mut title = format!("Pack {number}, sample {sample}");
        if !titles.is_empty() {
            title += &format!(": the {}", titles.join(", the "));
        }
        let (num_tokens, num_trained) = (ids.len() as u64, num_trained(&pack, span) as u64);
        let detail = format!("{}, {} trained", counted(num_tokens, "token"), grouped(num_trained));
        Sample::new(title, detail, num_tokens, decoder, |range| {
            let range = range.start as usize..range.end as usize;
            Ok((ids[range.clone()].into(), trained[range].into()))
        })
    };
    chosen.into_iter().map(describe).collect()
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
