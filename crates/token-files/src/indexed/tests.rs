use std::fs;

use proptest::prelude::*;
use serde_json::Value;
use tempfile::TempDir;
use trainio_core::{ErrorKind, Result, Silent};
use trainio_store::Location;

use super::writer::Offsets;
use super::*;

type Corpus = Vec<Vec<Vec<u32>>>;

fn batch(token_type: TokenType, corpus: &[Vec<Vec<u32>>]) -> Result<Documents> {
    let mut batch = Documents::new(token_type);
    for document in corpus {
        document.iter().try_for_each(|ids| batch.push_ids(ids))?;
        batch.end_document();
    }
    Ok(batch)
}

fn write(token_type: TokenType, corpus: &Corpus) -> Result<(TempDir, FileNames)> {
    let folder = tempfile::tempdir().unwrap();
    let prefix = Location::from(folder.path().join("web"));
    let mut writer = TokenWriter::create(&prefix, token_type, &Silent)?;
    corpus.chunks(3).try_for_each(|some| writer.append(&batch(token_type, some)?))?;
    writer.finish(None, Value::Null, &Silent)?.publish()?;
    Ok((folder, FileNames::new(&prefix)))
}

fn read(file: &TokenFile) -> Result<Corpus> {
    let sequences =
        |document| file.document(document)?.map(|n| file.sequence(n)?.to_ids()).collect();
    (0..file.num_documents()).map(sequences).collect()
}

fn edit(file: &Location, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = file.read().unwrap();
    change(&mut bytes);
    fs::write(file.to_string(), bytes).unwrap();
}

fn example() -> Corpus {
    vec![vec![vec![1, 2, 3], vec![4]], vec![], vec![vec![5, 6]], vec![vec![7], vec![8, 9]]]
}

fn corpora() -> impl Strategy<Value = Corpus> {
    use prop::collection::vec;
    vec(vec(vec(0..128_u32, 0..6), 0..4), 0..10)
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(48))]

    #[test]
    fn every_type_reads_back(corpus in corpora(), code in 0..8_usize) {
        let (_folder, names) = write(TokenType::ALL[code], &corpus)?;
        let file = TokenFile::open(&names.idx)?;
        prop_assert_eq!(&read(&file)?, &corpus);
        prop_assert_eq!(verify(&file, Some(128), &Silent)?.faults, []);
        for document in 0..file.num_documents() {
            let sequences = file.document(document)?;
            let ids = file.tokens(file.token_range_of(sequences.clone())?)?.to_ids()?;
            prop_assert_eq!(ids, corpus[document as usize].concat());
            for sequence in sequences {
                prop_assert_eq!(file.document_of(sequence)?, document);
            }
        }
        prop_assert_eq!(names.prefix.parent().list()?.len(), 3);
    }
}

#[test]
fn no_damaged_index_byte_panics_or_gives_other_tokens() -> Result<()> {
    let (_folder, names) = write(TokenType::U16, &example())?;
    names.record.remove()?;
    let sound = names.idx.read()?;
    let mut num_noticed = 0;
    for (at, flip) in (0..sound.len()).flat_map(|at| [(at, 0x01), (at, 0x80), (at, 0xff)]) {
        edit(&names.idx, |bytes| {
            bytes.clone_from(&sound);
            bytes[at] ^= flip;
        });
        match TokenFile::open(&names.prefix).and_then(|file| read(&file)) {
            // Only a document's start can move by one and still be a sound index.
            Ok(corpus) => assert_eq!(corpus.concat(), example().concat(), "byte {at}"),
            Err(_) => num_noticed += 1,
        }
    }
    assert!(num_noticed >= 3 * sound.len() - 3);
    for size in 0..sound.len() {
        edit(&names.idx, |bytes| *bytes = sound[..size].to_vec());
        assert_eq!(TokenFile::open(&names.prefix).unwrap_err().kind(), ErrorKind::BadInput);
    }
    Ok(())
}

#[test]
fn an_id_fits_exactly_up_to_the_limit_of_its_type() -> Result<()> {
    for token_type in TokenType::ALL {
        let corpus = vec![vec![vec![1, token_type.max_id()]]];
        let (_folder, names) = write(token_type, &corpus)?;
        assert_eq!(read(&TokenFile::open(&names.prefix)?)?, corpus);
        if let Some(id) = token_type.max_id().checked_add(1) {
            assert!(Documents::new(token_type).push_ids(&[1, id]).is_err());
        }
    }
    let choices = [65_499, 65_500, 1 << 31, (1 << 31) + 1].map(TokenType::for_vocab_size);
    assert_eq!(choices, [TokenType::U16, TokenType::I32, TokenType::I32, TokenType::I64]);
    Ok(())
}

#[test]
fn offsets_pass_32_bits_and_stop_at_63() -> Result<()> {
    let lengths = [i32::MAX.to_le_bytes(); 21];
    let offsets = Offsets { next: 0, token_bytes: 4 }.of_lengths(lengths.as_flattened())?;
    assert_eq!(offsets.last_chunk(), Some(&(20 * 4 * i64::from(i32::MAX)).to_le_bytes()));
    assert!(Offsets { next: i64::MAX - 7, token_bytes: 4 }.of_lengths(&[2, 0, 0, 0]).is_err());
    Ok(())
}

#[test]
fn a_sidecar_of_other_files_is_noticed_and_none_is_needed() -> Result<()> {
    let (_folder, names) = write(TokenType::U16, &example())?;
    edit(&names.bin, |bytes| bytes[0] = 99);
    let error = TokenFile::open(&names.prefix).unwrap_err();
    assert!(error.message().contains("does not describe its files"), "{error}");

    names.record.remove()?;
    let before = TokenFile::open(&names.prefix)?.fingerprint();
    edit(&names.bin, |bytes| bytes[0] = 98);
    assert_ne!(TokenFile::open(&names.prefix)?.fingerprint(), before);
    Ok(())
}

#[test]
fn a_saved_writer_continues_to_the_same_bytes() -> Result<()> {
    let (corpus, token_type) = (example(), TokenType::I32);
    let (_folder, whole) = write(token_type, &corpus)?;
    let prefix = whole.prefix.with_suffix("-resumed");
    let mut writer = TokenWriter::create(&prefix, token_type, &Silent)?;
    writer.append(&batch(token_type, &corpus[..2])?)?;
    let saved = writer.mark();
    writer.append(&batch(token_type, &corpus)?)?;
    writer.save()?;
    drop(writer);

    let mut claim = WriterClaim::new(&prefix, &Silent)?;
    assert!(claim.check(&saved, &Silent)?);
    let mut writer = claim.resume(token_type)?;
    writer.append(&batch(token_type, &corpus[2..])?)?;
    writer.finish(None, Value::Null, &Silent)?.publish()?;
    assert_eq!(FileNames::new(&prefix).record.read()?, whole.record.read()?);
    assert_eq!(prefix.parent().list()?.len(), 6);
    Ok(())
}

#[test]
fn prefixes_are_found_by_file_glob_and_folder() -> Result<()> {
    let (_folder, names) = write(TokenType::U8, &example())?;
    let folder = names.prefix.parent();
    for name in ["web", "web.bin", "web.idx", "w*", "w?b", "*.idx", ""] {
        let found = find_prefixes(&folder.join(name).to_string())?;
        assert_eq!(found, std::slice::from_ref(&names.prefix), "{name}");
    }
    let error = find_prefixes(&folder.join("x*").to_string()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotFound);
    Ok(())
}

#[test]
fn stored_values_and_modes_are_written_as_given() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let prefix = Location::from(folder.path().join("modes"));
    let (values, mut documents) =
        (Tokens::new(TokenType::I8, &[255, 7]), Documents::new(TokenType::I8));
    assert!(documents.push_tokens(Tokens::new(TokenType::U8, &[1])).is_err());
    documents.push_tokens(values)?;
    documents.push_mode(-3);
    documents.end_document();
    let mut writer = TokenWriter::create(&prefix, TokenType::I8, &Silent)?;
    writer.append(&documents)?;
    writer.finish(None, Value::Null, &Silent)?.publish()?;
    let file = TokenFile::open(&prefix)?;
    assert_eq!((file.sequence(0)?, file.mode(0)?), (values, Some(-3)));
    Ok(())
}
