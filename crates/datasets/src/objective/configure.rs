//! Builds an objective from the options and the tokenizer: defaults, checks and special ids.

use trainio_core::{Error, Result};
use trainio_tokenizer::Tokenizer;

use super::Objective;
use super::bert::Bert;
use super::gpt::Gpt;
use super::masking::Masking;
use super::t5::T5;
use crate::vocabulary::{Tokenizers, Vocabulary};
use crate::{Kind, Order, PretrainingOptions, SpecialIds};

const MAX_SEQ_LENGTH: u32 = 1 << 26;

/// Refuses options that are wrong whatever the data is.
pub(crate) fn check_options(options: &PretrainingOptions) -> Result<()> {
    let PretrainingOptions { kind, seq_length, .. } = *options;
    let (gpt, masked) = (&[Kind::Gpt][..], &[Kind::Bert, Kind::T5][..]);
    // An option for another kind is accepted only with the value that has no effect.
    let (on, off) = (Some(true), Some(false));
    let requests = [
        ("reset_position_ids", gpt, options.reset_position_ids == on),
        ("reset_attention_mask", gpt, options.reset_attention_mask == on),
        ("eod_mask_loss", gpt, options.eod_mask_loss == on),
        ("create_attention_mask", gpt, options.create_attention_mask == on),
        ("inter_document_masking", gpt, options.inter_document_masking == on),
        ("add_extra_token_to_sequence", gpt, options.add_extra_token_to_sequence == off),
        (
            "drop_last_partial_validation_sequence",
            gpt,
            options.drop_last_partial_validation_sequence == off,
        ),
        ("masking_probability", masked, options.masking_probability.is_some()),
        ("short_sequence_probability", masked, options.short_sequence_probability.is_some()),
        ("masking_max_ngram", masked, options.masking_max_ngram.is_some()),
        ("masking_do_full_word", masked, options.masking_do_full_word == on),
        ("masking_do_permutation", masked, options.masking_do_permutation == on),
        ("masking_use_longer_ngrams", masked, options.masking_use_longer_ngrams == on),
        (
            "masking_use_geometric_distribution",
            masked,
            options.masking_use_geometric_distribution == on,
        ),
        ("classification_head", &[Kind::Bert], options.classification_head == on),
        ("seq_length_decoder", &[Kind::T5], options.seq_length_decoder.is_some()),
    ];
    if let Some((name, ..)) =
        requests.iter().find(|(_, kinds, is_set)| *is_set && !kinds.contains(&kind))
    {
        return Err(Error::usage(format!("`{name}` has no effect on `{kind}` samples"))
            .with_hint("leave it out"));
    }

    let shortest = if kind == Kind::Gpt { 2 } else { 6 };
    let lengths = [
        ("seq_length", Some(seq_length), shortest),
        ("seq_length_decoder", options.seq_length_decoder, 3),
    ];
    for (name, length, shortest) in lengths {
        if let Some(length) = length.filter(|length| !(shortest..=MAX_SEQ_LENGTH).contains(length))
        {
            let range = format!("from {shortest} to {MAX_SEQ_LENGTH}");
            return Err(Error::usage(format!("`{name}` is {length}, and must be {range}")));
        }
    }
    let faults = [
        (
            options.masking_probability.is_some_and(|share| !(share > 0.0 && share < 1.0)),
            "`masking_probability` must be above 0 and below 1",
        ),
        (
            options.short_sequence_probability.is_some_and(|share| !(0.0..=1.0).contains(&share)),
            "`short_sequence_probability` must be from 0 to 1",
        ),
        (options.masking_max_ngram == Some(0), "`masking_max_ngram` must be at least 1"),
        (
            options.masking_use_geometric_distribution == on
                && options.masking_use_longer_ngrams == on,
            "`masking_use_longer_ngrams` has no effect with `masking_use_geometric_distribution`",
        ),
        (
            options.create_attention_mask == on && options.inter_document_masking == on,
            "`inter_document_masking` gives `cu_seqlens` in place of `create_attention_mask`'s mask",
        ),
    ];
    faults.iter().find(|(is_so, _)| *is_so).map_or(Ok(()), |(_, fault)| Err(Error::usage(*fault)))
}

impl Objective {
    /// Builds the objective from checked options, and adds warnings for the user to `notes`.
    pub(crate) fn new(
        options: &PretrainingOptions,
        tokenizers: &mut Tokenizers,
        notes: &mut Vec<String>,
    ) -> Result<(Self, Vocabulary)> {
        if options.kind == Kind::Gpt {
            let gpt = gpt(options, tokenizers, notes)?;
            if options.style.is_some() {
                gpt.check_hf()?;
            }
            return Ok((Self::Gpt(gpt), Vocabulary::default()));
        }
        let tokenizer = tokenizers.require(&format!("masking for `{}`", options.kind))?;
        let ids = special_ids(options, Some(&tokenizer));
        let need = |name: &str, id: Option<u32>| id.ok_or_else(|| missing_token(&tokenizer, name));
        let mut reserved = ids.sentinels.clone().unwrap_or_default();
        reserved.extend([ids.pad, ids.cls, ids.sep, ids.mask, ids.bos, ids.eos].iter().flatten());
        let vocabulary = Vocabulary::new(&tokenizer, options.order, &reserved)?;

        let (seq_length, masking) = (options.seq_length, masking(options, &ids));
        let pad = if options.order == Order::Megatron { unambiguous_pad(&ids) } else { ids.pad };
        if options.kind == Kind::Bert {
            need("cls", ids.cls).and(need("sep", ids.sep))?;
            if options.order == Order::Megatron && pad != Some(0) && options.style.is_none() {
                notes.push(
                    "the pad id is not 0, so in Megatron's order `padding_mask` and `types` are \
                     wrong on padding, as they are in Megatron"
                        .to_owned(),
                );
            }
            let classification_head = options.classification_head.unwrap_or(true);
            let mask = need("mask", ids.mask)?;
            let bert = Bert { seq_length, classification_head, masking, mask, pad };
            return Ok((Self::Bert(bert), vocabulary));
        }
        let sentinels = ids.sentinels.filter(|sentinels| !sentinels.is_empty());
        let t5 = T5 {
            seq_length,
            seq_length_decoder: options.seq_length_decoder.unwrap_or(128),
            masking,
            // T5's own vocabulary has no BOS, and starts the decoder with padding.
            bos: need("bos", ids.bos.or(ids.cls).or(ids.pad))?,
            eos: need("eos", ids.eos.or(ids.sep))?,
            pad,
            sentinels: sentinels.ok_or_else(|| missing_token(&tokenizer, "sentinels"))?,
        };
        if options.order == Order::Stable {
            t5.check_room()?;
        }
        Ok((Self::T5(t5), vocabulary))
    }
}

fn gpt(
    options: &PretrainingOptions,
    tokenizers: &mut Tokenizers,
    notes: &mut Vec<String>,
) -> Result<Gpt> {
    let [reset_position_ids, reset_attention_mask, eod_mask_loss, inter_document_masking] = [
        options.reset_position_ids,
        options.reset_attention_mask,
        options.eod_mask_loss,
        options.inter_document_masking,
    ]
    .map(|flag| flag.unwrap_or(false));
    let create_attention_mask =
        options.create_attention_mask.unwrap_or(reset_attention_mask && !inter_document_masking);
    if reset_attention_mask && !create_attention_mask && !inter_document_masking {
        notes.push(
            "`reset_attention_mask` has no effect without `create_attention_mask`; \
             `inter_document_masking` gives the boundaries as `cu_seqlens`"
                .to_owned(),
        );
    }

    let needs_eod =
        reset_position_ids || eod_mask_loss || (reset_attention_mask && create_attention_mask);
    let recorded_eod = tokenizers.recorded.as_ref().map(|record| record.eod_id);
    let mut eod = options.special_tokens.eod.or(recorded_eod.flatten());
    if needs_eod && eod.is_none() {
        let tokenizer = tokenizers.require("finding the ends of documents")?;
        let ids = special_ids(options, Some(&tokenizer));
        eod = Some(ids.eos.or(ids.sep).ok_or_else(|| missing_token(&tokenizer, "eod"))?);
        if recorded_eod.is_some() {
            notes.push(
                "the corpus was tokenized without `--append-eod`, so the options that look for \
                 the ends of documents may find none"
                    .to_owned(),
            );
        }
    }
    // A tokenizer's pad id often also ends documents, so the stable order uses only the user's.
    let pad = match options.order {
        Order::Stable => options.special_tokens.pad,
        Order::Megatron => {
            if options.special_tokens.pad.is_none() && tokenizers.spec.is_some() {
                tokenizers.require("finding the pad id")?;
            }
            unambiguous_pad(&SpecialIds { eod, ..special_ids(options, tokenizers.loaded.as_ref()) })
        }
    };
    Ok(Gpt {
        seq_length: options.seq_length,
        reset_position_ids,
        reset_attention_mask,
        eod_mask_loss,
        create_attention_mask,
        inter_document_masking,
        add_extra_token_to_sequence: options.add_extra_token_to_sequence.unwrap_or(true),
        drop_last_partial_validation_sequence: options
            .drop_last_partial_validation_sequence
            .unwrap_or(true),
        eod: eod.filter(|_| needs_eod),
        pad,
    })
}

fn masking(options: &PretrainingOptions, ids: &SpecialIds) -> Masking {
    let is_t5 = options.kind == Kind::T5;
    let masking_use_longer_ngrams = options.masking_use_longer_ngrams.unwrap_or(false);
    Masking {
        masking_probability: options.masking_probability.unwrap_or(0.15),
        short_sequence_probability: options.short_sequence_probability.unwrap_or(0.1),
        masking_max_ngram: options.masking_max_ngram.unwrap_or(if is_t5 { 10 } else { 3 }),
        masking_do_full_word: options.masking_do_full_word.unwrap_or(true),
        masking_do_permutation: options.masking_do_permutation.unwrap_or(false),
        masking_use_longer_ngrams,
        masking_use_geometric_distribution: (options.masking_use_geometric_distribution)
            .unwrap_or(is_t5 && !masking_use_longer_ngrams),
        cls: ids.cls,
        sep: ids.sep,
    }
}

/// The special ids that the user gave, with the tokenizer's as defaults.
fn special_ids(options: &PretrainingOptions, tokenizer: Option<&Tokenizer>) -> SpecialIds {
    let given = options.special_tokens.clone();
    let Some(own) = tokenizer.map(Tokenizer::special_tokens) else { return given };
    let id = |token: &Option<trainio_tokenizer::Special>| token.as_ref().map(|token| token.id);
    let additional = || own.additional.iter().map(|token| token.id).collect();
    SpecialIds {
        eod: given.eod,
        pad: given.pad.or(id(&own.pad)),
        cls: given.cls.or(id(&own.cls)),
        sep: given.sep.or(id(&own.sep)),
        mask: given.mask.or(id(&own.mask)),
        bos: given.bos.or(id(&own.bos)),
        eos: given.eos.or(id(&own.eos)),
        sentinels: Some(given.sentinels.unwrap_or_else(additional)),
    }
}

/// Megatron ignores a pad id that is also the EOS or end-of-document id.
fn unambiguous_pad(ids: &SpecialIds) -> Option<u32> {
    ids.pad.filter(|_| ids.pad != ids.eos && ids.pad != ids.eod)
}

fn missing_token(tokenizer: &Tokenizer, name: &str) -> Error {
    Error::usage(format!("the tokenizer `{}` has no `{name}`", tokenizer.name()))
        .with_hint(format!("give `{name}` in `special_tokens`"))
}
