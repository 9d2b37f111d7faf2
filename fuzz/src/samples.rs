//! Small valid files, made by our own writers.

use serde_json::Value;
use trainio_checkpoint::{Dict, Dtype, Node, Tensor};
use trainio_core::{Result, Silent};
use trainio_pickle::Writer;
use trainio_store::{Location, Staged, publish};
use trainio_token_files::indexed::{Documents, TokenType, TokenWriter};
use trainio_token_files::packed::{
    FileLine, FileShape, InputNames, Layout, OriginTable, Pack, PackedRecord, PackedWriter,
};

use crate::{place, put};

/// A state with ties, nesting and every kind of plain value.
pub fn state() -> Result<Node> {
    let weight = Node::Tensor(Tensor::zeros(Dtype::F32, &[2, 3])?);
    let untyped = Node::Tensor(Tensor::zeros("uint16".parse()?, &[4])?);
    let versions = Node::dict([("_metadata", Node::dict([("version", Node::Int(1))]))]);
    let entries = vec![(Node::Str("w".into()), weight.clone()), (Node::Int(0), weight)];
    let values = vec![Node::None, Node::Bool(true), Node::Float(0.5), Node::Bytes(vec![1])];
    Ok(Node::dict([
        ("model", Node::Dict(Dict { entries, attributes: Some(versions.into()) })),
        ("list", Node::List(vec![untyped, Node::Tuple(values)])),
        ("step", Node::Int(7)),
    ]))
}

/// Adds a NumPy array of two integers, as NumPy pickles one.
pub fn numpy_array(out: &mut Writer) -> &mut Writer {
    out.global("numpy.core.multiarray", "_reconstruct").mark().end_tuple().call();
    out.mark().int(1).mark().int(2).end_tuple();
    out.global("numpy", "dtype").mark().str("i2").end_tuple().call();
    out.mark().int(3).str("<").end_tuple().set_state();
    out.bool(false).bytes(&[1, 0, 1, 0]).end_tuple().set_state()
}

/// A WordPiece vocabulary, `vocab.txt`, that covers the ids of [`tokens`].
pub fn vocabulary() -> Location {
    put("vocab.txt", b"[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\nb\n##c\nd\ne\n")
}

/// A token file of `num_documents`, with up to three sequences in each.
pub fn tokens(prefix: &str, token_type: TokenType, num_documents: usize) -> Result<()> {
    let mut documents = Documents::new(token_type);
    for document in 0..num_documents {
        for sequence in 0..(document + 2) % 4 {
            documents.push_ids(&[5, 6, 7, 8, 9, 5][sequence..])?;
        }
        documents.end_document();
    }
    let mut writer = TokenWriter::create(&place(prefix), token_type, &Silent)?;
    writer.append(&documents)?;
    writer.finish(None, Value::Null, &Silent)?.publish().map(drop)
}

/// A file of three packs.
pub fn packs(name: &str, layout: Layout) -> Result<Location> {
    let shape = FileShape { layout, pack_size: 8, usual_length: 8, num_packs: 3 };
    let writer = PackedWriter::write(Staged::create(&place(name))?, shape, 1, &Silent, |_| {
        Pack::new(vec![5, 6, 7, 8, 9], vec![false, true, true, false, true], &[3, 2])
    })?;
    let names = InputNames { sources: vec!["chats".into()], files: vec![(0, "a.jsonl".into())] };
    let mut origins = OriginTable::new(names, 6);
    for pack in 0..3 {
        origins.push((1..=2).map(|sample| FileLine::new(0, 2 * pack + sample)));
    }
    let record = PackedRecord { pad_id: Some(0), ..PackedRecord::default() };
    publish(writer.finish(record, Some(origins))?)?;
    Ok(place(name))
}
