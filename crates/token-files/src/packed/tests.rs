//! What holds for every format: round trips, fixed bytes, and damage that is always found.

use std::fs;

use proptest::prelude::*;
use serde_json::{Value, json};
use trainio_core::{ErrorKind, Silent};
use trainio_shuffle::StableRandom;
use trainio_store::{Location, Staged, publish};

use super::*;

const FORMATS: [Layout; 3] = [Layout::Nemo, Layout::Bridge, Layout::Hf];
const PACK_SIZE: u32 = 4000;
const VOCAB_SIZE: u32 = 150_000;

fn random_packs(seed: u64, num_packs: usize, max_length: u64) -> Vec<Pack> {
    let mut random = StableRandom::new(seed);
    let pack = |_| {
        let lengths: Vec<u32> =
            (0..=random.below(4)).map(|_| 1 + random.below(max_length) as u32).collect();
        let tokens = 0..lengths.iter().sum::<u32>();
        let (ids, trained) =
            tokens.map(|_| (random.below(VOCAB_SIZE.into()) as u32, random.below(3) > 0)).unzip();
        Pack::new(ids, trained, &lengths).unwrap()
    };
    (0..num_packs).map(pack).collect()
}

fn stage(
    path: &Location,
    format: Layout,
    packs: &[Pack],
    num_workers: usize,
) -> (Vec<Staged>, NemoMetadata) {
    let staged = Staged::create(path).unwrap();
    let shape = FileShape {
        layout: format,
        pack_size: PACK_SIZE,
        usual_length: PACK_SIZE,
        num_packs: packs.len(),
    };
    let pack = |number: usize| Ok(packs[number].clone());
    let writer = PackedWriter::write(staged, shape, num_workers, &Silent, pack).unwrap();
    let entry = NemoMetadata::new(writer.counts(), PACK_SIZE);
    let record = PackedRecord { vocab_size: VOCAB_SIZE, ..Default::default() };
    (writer.finish(record, None).unwrap(), entry)
}

fn write(
    folder: &tempfile::TempDir,
    format: Layout,
    packs: &[Pack],
    num_workers: usize,
) -> Location {
    let path = Location::from(folder.path().join(format!("{format}-{num_workers}")));
    publish(stage(&path, format, packs, num_workers).0).unwrap();
    path
}

fn is_sound(path: &Location) -> bool {
    let verified = PackedFile::open(&path.to_string()).and_then(|file| file.verify(None, &Silent));
    verified.is_ok_and(|found| found.num_faults == 0 && found.has_checksums)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(12))]

    #[test]
    fn packs_come_back_from_every_format(seed: u64, num_packs in 0..12usize) {
        let (folder, packs) = (tempfile::tempdir().unwrap(), random_packs(seed, num_packs, 40));
        for format in FORMATS {
            let path = write(&folder, format, &packs, 1);
            let file = PackedFile::open(&path.to_string()).unwrap();
            let read: Vec<_> = (0..file.num_packs()).map(|number| file.pack(number).unwrap()).collect();
            prop_assert_eq!((&read, file.layout()), (&packs, format));
            prop_assert_eq!(file.pack(num_packs as u64).unwrap_err().kind(), ErrorKind::OutOfRange);
            let intact = PackedRecord::of_intact_file(&path).unwrap();
            prop_assert!(is_sound(&path) && intact.is_some() && intact.as_ref() == file.record());
        }
    }
}

#[test]
fn many_row_groups_have_the_same_bytes_for_any_workers_and_read_in_any_order() {
    let (folder, packs) = (tempfile::tempdir().unwrap(), random_packs(1, 300, 1000));
    for format in FORMATS {
        let [one, three] = [1, 3].map(|num_workers| write(&folder, format, &packs, num_workers));
        assert!(one.read().unwrap() == three.read().unwrap());
        let file = PackedFile::open(&one.to_string()).unwrap();
        let mut random = StableRandom::new(2);
        for number in (0..60).chain((60..300).step_by(7)).chain((0..60).map(|_| random.below(300)))
        {
            assert!(file.pack(number).unwrap() == packs[number as usize], "{format} {number}");
        }
    }
}

#[test]
fn ids_of_every_width_and_lists_of_every_length_come_back() {
    let (folder, mut random) = (tempfile::tempdir().unwrap(), StableRandom::new(4));
    for (bits, length) in (0..32).zip([1, 2, 32, 33, 34, 128, 129, 130, 257].into_iter().cycle()) {
        let packs = [length, 200].map(|length| {
            let ids = (0..length).map(|_| random.below(1 << bits) as u32).collect();
            let trained = (0..length).map(|at| at % 70 > 40).collect();
            Pack::new(ids, trained, &[length]).unwrap()
        });
        for (format, packs) in FORMATS.into_iter().flat_map(|f| [(f, &packs[..1]), (f, &packs[..])])
        {
            let file = PackedFile::open(&write(&folder, format, packs, 1).to_string()).unwrap();
            assert!(
                (0..).zip(packs).all(|(at, pack)| file.pack(at).as_ref() == Ok(pack)),
                "{bits}"
            );
        }
    }
}

#[test]
fn a_pack_that_is_too_long_is_not_written() {
    let folder = tempfile::tempdir().unwrap();
    let staged = Staged::create(&Location::from(folder.path().join("a"))).unwrap();
    let shape = FileShape { layout: Layout::Hf, pack_size: 2, usual_length: 2, num_packs: 1 };
    let pack = |_| Pack::new(vec![1; 3], vec![true; 3], &[3]);
    let error = PackedWriter::write(staged, shape, 1, &Silent, pack).err().unwrap();
    assert_eq!(error.message(), "pack 0 takes 3 positions, but the pack size is 2");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn every_changed_byte_and_every_cut_is_found() {
    let folder = tempfile::tempdir().unwrap();
    for format in FORMATS {
        let packs = random_packs(3, 3, 6);
        let path = write(&folder, format, &packs, 1);
        let whole = path.read().unwrap();
        for at in 0..whole.len() {
            let mut changed = whole.clone();
            changed[at] ^= 1 << (at % 8);
            for bytes in [&changed[..], &whole[..at]] {
                // Some file systems sync a file that is written over.
                path.remove().unwrap();
                fs::write(path.to_string(), bytes).unwrap();
                assert!(!is_sound(&path), "{format}, byte {at}");
                assert_eq!(PackedRecord::of_intact_file(&path), Ok(None), "{format}, byte {at}");
                // Even without `verify`, a read gives the right pack or none.
                let Ok(file) = PackedFile::open(&path.to_string()) else { continue };
                for (number, pack) in (0..).zip(&packs) {
                    assert!(
                        file.pack(number).ok().is_none_or(|read| read == *pack),
                        "{format} {at}"
                    );
                }
            }
        }
    }
}

#[test]
fn a_rerun_replaces_its_own_metadata_entry() {
    for only_nemo_keys in [false, true] {
        let folder = tempfile::tempdir().unwrap();
        let folder = Location::from(folder.path());
        let metadata = folder.join("metadata.jsonl");
        fs::write(metadata.to_string(), r#"[{"max_samples_per_bin": 1}]"#).unwrap();
        let run = |name: &str, seed| {
            let path = folder.join(name);
            let (files, entry) = stage(&path, Layout::Nemo, &random_packs(seed, 5, 99), 1);
            let mut expected = json!(entry);
            if !only_nemo_keys {
                expected["file"] = json!(name);
            }
            let update = NemoMetadata::stage_update(&metadata, &[(path, entry)], only_nemo_keys);
            publish([update.unwrap()].into_iter().chain(files)).unwrap();
            expected
        };
        let [first, other, second] = [run("a/x.npy", 1), run("b/x.npy", 2), run("a/x.npy", 3)];
        assert_ne!(first, second);
        let found: Value = serde_json::from_slice(&metadata.read().unwrap()).unwrap();
        assert_eq!(found, json!([{"max_samples_per_bin": 1}, second, other]));
    }
}

#[test]
fn metadata_is_rounded_as_python_rounds() {
    // 9/8 and 11/8 are exact ties; 107/40 is stored just below one.
    for (num_samples, num_packs, expected) in [(9, 8, 1.12), (11, 8, 1.38), (107, 40, 2.67)] {
        let counts = PackCounts { num_samples, num_packs, ..PackCounts::default() };
        assert_eq!(NemoMetadata::new(&counts, 8).packing_factor, expected);
    }
}
