//! A zip that `torch.load` reads with `weights_only=True`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::mem::ManuallyDrop;

use trainio_core::{Error, Progress, Result};
use trainio_pickle::Writer;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipWriter};

use crate::output::Sink;
use crate::tensor::dense_strides;
use crate::tree::{join, unreadable};
use crate::{Dtype, Node, Tensor};

/// The classes that `torch.load` allows with `weights_only=True`.
const ALLOWED: [&str; 6] = [
    "builtins.bytearray",
    "builtins.complex",
    "builtins.set",
    "collections.Counter",
    "torch.Size",
    "torch.device",
];

/// The names of objects that were written as their plain content, each with its class.
pub(crate) type Simplified = Vec<(String, String)>;

/// Writes `root`, which is called `name`. Tied tensors share a storage.
pub(crate) fn write(
    root: &Node,
    name: &str,
    changes: &mut Simplified,
    out: &mut dyn Sink,
    progress: &dyn Progress,
) -> Result<()> {
    let mut writer = Writer::default();
    let mut pickler = Pickler::new(writer.protocol(2), changes);
    pickler.node(root, name)?;
    let storages = pickler.storages;
    write_zip(writer.stop(), storages, out, progress)
}

/// Like [`write`], but keeps `argparse.Namespace` objects. Megatron expects its `args` to be one,
/// and allows that class when it loads.
pub(crate) fn write_with_namespaces(
    root: &Node,
    out: &mut dyn Sink,
    progress: &dyn Progress,
) -> Result<()> {
    let (mut writer, mut changes) = (Writer::default(), Vec::new());
    let mut pickler = Pickler::new(writer.protocol(2), &mut changes);
    pickler.keeps_namespaces = true;
    pickler.node(root, "")?;
    let storages = pickler.storages;
    write_zip(writer.stop(), storages, out, progress)
}

fn write_zip(
    writer: &Writer,
    storages: Vec<Tensor>,
    out: &mut dyn Sink,
    progress: &dyn Progress,
) -> Result<()> {
    // If the writer were dropped after an error, it would try to finish the zip and print to the
    // terminal.
    let mut zip = ManuallyDrop::new(ZipWriter::new_stream(SinkWriter(out)));
    let failed = |cause: io::Error| Error::io("write", "a zip member", cause);
    let small = [("data.pkl", writer.as_bytes()), ("byteorder", b"little"), ("version", b"3\n")];
    let small = small.map(|(name, bytes)| {
        Ok((name.to_owned(), Tensor::from_bytes(Dtype::U8, &[bytes.len() as u64], bytes.to_vec())?))
    });
    let data = storages.into_iter().enumerate().map(|(key, it)| Ok((format!("data/{key}"), it)));
    for member in small.into_iter().chain(data) {
        let (name, tensor): (String, Tensor) = member?;
        let options = SimpleFileOptions::default()
            .compression_method(CompressionMethod::STORE)
            .with_alignment(64)
            .large_file(tensor.num_bytes() >= u32::MAX.into());
        zip.start_file(format!("archive/{name}"), options)
            .map_err(|it| failed(into_io_error(it)))?;
        let progress = if name.starts_with("data/") { progress } else { &trainio_core::Silent };
        tensor.stream(progress, |block| zip.write_all(block).map_err(failed))?;
    }
    ManuallyDrop::into_inner(zip).finish().map(drop).map_err(|it| failed(into_io_error(it)))
}

fn into_io_error(error: zip::result::ZipError) -> io::Error {
    if let zip::result::ZipError::Io(cause) = error { cause } else { error.into() }
}

struct SinkWriter<'a>(&'a mut dyn Sink);

impl Write for SinkWriter<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.append(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Adds a value that has no tensors to a pickle.
pub(crate) fn pickle_plain(writer: &mut Writer, node: &Node) -> Result<()> {
    Pickler::new(writer, &mut Vec::new()).node(node, "")
}

struct Pickler<'a> {
    out: &'a mut Writer,
    changes: &'a mut Simplified,
    storages: Vec<Tensor>,
    keys: HashMap<usize, usize>,
    keeps_namespaces: bool,
}

impl<'a> Pickler<'a> {
    fn new(out: &'a mut Writer, changes: &'a mut Simplified) -> Self {
        Self { out, changes, storages: Vec::new(), keys: HashMap::new(), keeps_namespaces: false }
    }

    fn node(&mut self, node: &Node, name: &str) -> Result<()> {
        match node {
            Node::None => self.out.none(),
            Node::Bool(flag) => self.out.bool(*flag),
            Node::Int(number) => self.out.int(*number),
            Node::BigInt(bytes) => self.out.big_int(bytes),
            Node::Float(number) => self.out.float(*number),
            Node::Str(text) => self.out.str(text),
            Node::Bytes(bytes) => {
                let text: String = bytes.iter().copied().map(char::from).collect();
                self.out
                    .global("_codecs", "encode")
                    .mark()
                    .str(&text)
                    .str("latin1")
                    .end_tuple()
                    .call()
            }
            Node::List(items) => {
                self.out.list();
                self.items(items, name)?.end_items()
            }
            Node::Tuple(items) => self.items(items, name)?.end_tuple(),
            Node::Dict(dict) => {
                match dict.attributes {
                    Some(_) => ordered_dict(self.out).mark(),
                    None => self.out.dict().mark(),
                };
                for (key, value) in &dict.entries {
                    self.node(key, name)?;
                    self.node(value, &join(name, &key.as_key()))?;
                }
                self.out.end_entries();
                let Some(attributes @ Node::Dict(_)) = dict.attributes.as_deref() else {
                    return Ok(());
                };
                self.node(attributes, name)?;
                self.out.set_state()
            }
            Node::Tensor(tensor) => self.tensor(tensor),
            Node::Name(class) => match class.strip_prefix("torch.").and_then(Dtype::named) {
                Some(dtype) => self.out.global("torch", dtype.name()),
                None => {
                    self.changes.push((name.into(), class.clone()));
                    self.out.str(class)
                }
            },
            Node::Record(class, content) => match (class.rsplit_once('.'), &**content) {
                (Some((module, own)), Node::Tuple(items)) if ALLOWED.contains(&class.as_str()) => {
                    self.out.global(module, own);
                    self.items(items, name)?.end_tuple().call()
                }
                (Some(("argparse", "Namespace")), Node::Dict(_)) if self.keeps_namespaces => {
                    self.out.instance("argparse", "Namespace");
                    self.node(content, name)?;
                    self.out.set_state()
                }
                _ => {
                    self.changes.push((name.into(), class.clone()));
                    return self.node(content, name);
                }
            },
            Node::Unreadable(kind) => return Err(unreadable(name, kind)),
        };
        Ok(())
    }

    fn items(&mut self, items: &[Node], name: &str) -> Result<&mut Writer> {
        self.out.mark();
        for (index, item) in items.iter().enumerate() {
            let is_number = matches!(item, Node::Int(_) | Node::Float(_));
            self.node(
                item,
                &if is_number { String::new() } else { join(name, &index.to_string()) },
            )?;
        }
        Ok(self.out)
    }

    fn tensor(&mut self, tensor: &Tensor) -> &mut Writer {
        let key = *self.keys.entry(tensor.identity()).or_insert_with(|| {
            self.storages.push(tensor.clone());
            self.storages.len() - 1
        });
        let (out, dtype) = (&mut *self.out, tensor.dtype());
        let (function, class, count) = match dtype.storage_class() {
            Some(class) => ("_rebuild_tensor_v2", ("torch", class), tensor.region().volume()),
            None => ("_rebuild_tensor_v3", ("torch.storage", "UntypedStorage"), tensor.num_bytes()),
        };
        out.global("torch._utils", function).mark();
        out.mark().str("storage").global(class.0, class.1).str(&key.to_string()).str("cpu");
        out.int(count as i64).end_tuple().persistent().int(0);
        for sizes in [tensor.shape(), &dense_strides(tensor.shape())] {
            sizes.iter().fold(out.mark(), |out, &size| out.int(size as i64)).end_tuple();
        }
        ordered_dict(out.bool(false));
        if dtype.storage_class().is_none() {
            out.global("torch", dtype.name());
        }
        out.end_tuple().call()
    }
}

fn ordered_dict(out: &mut Writer) -> &mut Writer {
    out.global("collections", "OrderedDict").mark().end_tuple().call()
}
