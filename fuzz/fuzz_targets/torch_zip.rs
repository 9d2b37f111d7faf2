//! What `torch.save` writes. An input is a whole file, unless it starts as a pickle of protocol 2:
//! that is put in a zip beside the sample's storages, so that no checksum stands in its way.

#![no_main]

use std::io::{Cursor, Read, Write};
use std::sync::OnceLock;

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use trainio_checkpoint::{inspect, open, save_torch, verify};
use trainio_core::{Progress, Result, Silent};
use trainio_fuzz::{attempt, mutate, place, put, samples, start};
use trainio_pickle::Writer;
use zip::write::SimpleFileOptions;
use zip::{ZipArchive, ZipWriter};

static MEMBERS: OnceLock<Vec<(String, Vec<u8>)>> = OnceLock::new();

fuzz_target!(init: start("torch_zip", seeds), |bytes: &[u8]| attempt(|it| read(bytes, it)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::pickle, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    save_torch(&samples::state()?, &place("sample.pt"), &Silent)?;
    let whole = place("sample.pt").read()?;
    let mut archive = ZipArchive::new(Cursor::new(&whole)).unwrap();
    let count = archive.len();
    let member = |index| {
        let (mut file, mut content) = (archive.by_index(index).unwrap(), Vec::new());
        file.read_to_end(&mut content).unwrap();
        (String::from_utf8_lossy(file.name_raw()).into_owned(), content)
    };
    let members = MEMBERS.get_or_init(|| (0..count).map(member).collect());
    let pickle = &members.iter().find(|(name, _)| name.ends_with("data.pkl")).unwrap().1;
    assert!(verify(&put("input.pt", &zipped(pickle)), false, &Silent)?.ok);
    assert!(verify(&put("input.pt", &legacy(pickle)), false, &Silent)?.ok);

    let mut array = Writer::default();
    samples::numpy_array(array.protocol(2)).stop();
    Ok(vec![pickle.clone(), array.as_bytes().into(), legacy(pickle), whole.clone()])
}

/// The container from before torch 1.6, which we do not write.
fn legacy(pickle: &[u8]) -> Vec<u8> {
    let [mut head, mut keys] = <[Writer; 2]>::default();
    head.protocol(3).big_int(b"\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19").stop();
    head.int(1001).stop().dict().stop();
    keys.list().mark().str("0").str("1").end_items().stop();
    [head.as_bytes(), pickle, keys.as_bytes(), &[0; 64]].concat()
}

fn zipped(pickle: &[u8]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in MEMBERS.get().unwrap() {
        if name.contains("/data") {
            zip.start_file(name, SimpleFileOptions::default()).unwrap();
            zip.write_all(if name.ends_with("data.pkl") { pickle } else { content }).unwrap();
        }
    }
    zip.finish().unwrap().into_inner()
}

fn read(bytes: &[u8], progress: &dyn Progress) -> Result<()> {
    let is_pickle = bytes.starts_with(b"\x80\x02");
    let file = if is_pickle { put("input.pt", &zipped(bytes)) } else { put("input.pt", bytes) };
    let _ = open(&file)?.root.select("model.w");
    inspect(&file)?;
    verify(&file, false, progress).map(drop)
}
