//! SentencePiece's `.model`, a Protocol Buffers message. The ids are those of the `sentencepiece`
//! library, not those of a conversion to `tokenizer.json`.

use prost::Message;
use serde_json::json;
use tokenizers::AddedToken;
use trainio_core::{Error, Result};

use super::{merges_by_rank, stage};
use crate::config::Config;
use crate::definition::{Bpe, Definition, Model, PieceKind, SentencePiece, Unigram};
use crate::files::damaged;
use crate::vocabulary::VocabularyBuilder;

#[derive(Message)]
struct File {
    #[prost(message, repeated, tag = "1")]
    pieces: Vec<Piece>,
    #[prost(message, optional, tag = "2")]
    trainer: Option<Trainer>,
    #[prost(message, optional, tag = "3")]
    normalizer: Option<Normalizer>,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = "1")]
    text: String,
    #[prost(float, tag = "2")]
    score: f32,
    #[prost(int32, optional, tag = "3", default = "1")]
    kind: Option<i32>,
}

#[derive(Message)]
struct Trainer {
    #[prost(int32, optional, tag = "3", default = "1")]
    model_type: Option<i32>,
    #[prost(bool, tag = "24")]
    treat_whitespace_as_suffix: bool,
    #[prost(bool, tag = "35")]
    byte_fallback: bool,
    #[prost(string, optional, tag = "46", default = "<s>")]
    bos_piece: Option<String>,
    #[prost(string, optional, tag = "47", default = "</s>")]
    eos_piece: Option<String>,
    #[prost(string, optional, tag = "48", default = "<pad>")]
    pad_piece: Option<String>,
}

#[derive(Message)]
struct Normalizer {
    #[prost(bytes, tag = "2")]
    precompiled_charsmap: Vec<u8>,
    #[prost(bool, optional, tag = "3", default = "true")]
    add_dummy_prefix: Option<bool>,
    #[prost(bool, optional, tag = "4", default = "true")]
    remove_extra_whitespaces: Option<bool>,
    #[prost(bool, optional, tag = "5", default = "true")]
    escape_whitespaces: Option<bool>,
}

/// Whether a file starts with a Protocol Buffers field that holds a piece. No text file does.
pub(crate) fn is_model(bytes: &[u8]) -> bool {
    matches!(bytes, [b'\n', _, b'\n', ..])
}

pub(crate) fn read(bytes: &[u8], config: &mut Config) -> Result<Definition> {
    let not_whole =
        |cause: &str| damaged(format!("it is not a whole SentencePiece model: {cause}"));
    let file = File::decode(bytes).map_err(|cause| not_whole(&cause.to_string()))?;
    let (Some(trainer), Some(normalizer)) = (file.trainer, file.normalizer) else {
        return Err(not_whole("its settings are missing"));
    };
    if trainer.treat_whitespace_as_suffix || !normalizer.escape_whitespaces() {
        return Err(unsupported("that does not mark spaces at the start of words"));
    }
    let mut tokens = VocabularyBuilder::default();
    file.pieces.iter().zip(0..).for_each(|(piece, id)| tokens.push(&piece.text, id));
    let vocabulary = tokens.finish()?;
    let kinds = file.pieces.iter().map(kind).collect::<Option<Vec<_>>>();
    let kinds = kinds.filter(|kinds| kinds.len() == vocabulary.num_distinct() as usize);
    let kinds = kinds.ok_or_else(|| not_whole("a piece is malformed or repeated"))?;
    let unknown = kinds.iter().position(|&kind| kind == PieceKind::Unknown);
    let unknown = unknown.ok_or_else(|| not_whole("it has no unknown piece"))?;
    let byte_fallback = trainer.byte_fallback;
    let model = match trainer.model_type() {
        1 => {
            let scores = file.pieces.iter().map(|piece| piece.score.into()).collect();
            Model::Unigram(Unigram { scores, unknown: Some(unknown as u32), byte_fallback })
        }
        2 if kinds.contains(&PieceKind::Unused) => return Err(unsupported("with unused pieces")),
        2 => {
            let ranks = ranks(&file.pieces, &kinds);
            Model::Bpe(Bpe {
                merges: merges_by_rank(&vocabulary, |id| ranks[id as usize]),
                unknown: Some(file.pieces[unknown].text.clone()),
                fuse_unknown: true,
                byte_fallback,
                ..Bpe::default()
            })
        }
        _ => return Err(unsupported("of words or characters")),
    };
    let mut definition = Definition::new(vocabulary, model);
    // The library never matches control pieces in text. With BPE, it matches user-defined pieces
    // before it merges.
    definition.splits_special_tokens = true;
    let is_bpe = matches!(definition.model, Model::Bpe(_));
    for (piece, &kind) in file.pieces.iter().zip(&kinds) {
        let is_special = matches!(kind, PieceKind::Control | PieceKind::Unknown);
        if is_special || (is_bpe && kind == PieceKind::UserDefined) {
            definition.add(AddedToken::from(&piece.text, is_special))?;
        }
    }
    config.default_to("unk_token", file.pieces[unknown].text.as_str());
    let roles = [trainer.bos_piece(), trainer.eos_piece(), trainer.pad_piece()];
    for (role, piece) in ["bos_token", "eos_token", "pad_token"].into_iter().zip(roles) {
        if definition.id(piece).is_some_and(|id| kinds[id as usize] == PieceKind::Control) {
            config.default_to(role, piece);
        }
    }
    let adds_prefix = normalizer.add_dummy_prefix();
    definition.decoder = stage(json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": u8::from(adds_prefix), "stop": 0},
    ]}))?;
    definition.sentencepiece = Some(SentencePiece {
        kinds,
        adds_prefix,
        trims_spaces: normalizer.remove_extra_whitespaces(),
        rules: normalizer.precompiled_charsmap,
    });
    Ok(definition)
}

fn kind(piece: &Piece) -> Option<PieceKind> {
    use PieceKind::*;
    let kinds = [Normal, Unknown, Control, UserDefined, Unused, Byte];
    let kind = kinds.into_iter().zip(1..).find(|&(_, number)| number == piece.kind())?.0;
    (!piece.text.is_empty() && piece.score.is_finite()).then_some(kind)
}

/// The highest score merges first, and equal scores share a rank.
fn ranks(pieces: &[Piece], kinds: &[PieceKind]) -> Vec<Option<u32>> {
    let mut scores: Vec<_> = pieces.iter().map(|piece| piece.score).collect();
    scores.sort_by(|a, b| b.total_cmp(a));
    let rank = |piece: &Piece| scores.partition_point(|&score| score > piece.score) as u32;
    pieces
        .iter()
        .zip(kinds)
        .map(|(it, &kind)| (kind == PieceKind::Normal).then(|| rank(it)))
        .collect()
}

fn unsupported(what: &str) -> Error {
    Error::unsupported(format!("a SentencePiece model {what} is not supported"))
        .with_hint("convert it to a `tokenizer.json`")
}
