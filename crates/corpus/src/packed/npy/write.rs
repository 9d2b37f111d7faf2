//! Writing a `.npy`.

use trainio_core::Result;
use trainio_pickle::Writer;
use trainio_store::{Staged, Versioned};

use super::{ENDING, KEYS, MAGIC, SEAL_BYTES, pack_hash};
use crate::packed::writer::RunWriter;
use crate::packed::{Checksum, FileShape, Pack, PackedRecord};

const RUN_TOKENS: usize = 64 << 10;

pub struct NpyWriter {
    staged: Staged,
    /// The entries of the index, as they will be stored.
    index: Vec<u8>,
}

#[derive(Default)]
pub struct Dicts {
    pickle: Writer,
    /// For each pack, where it starts in the pickle, and its hash.
    entries: Vec<(u64, u64)>,
}

impl NpyWriter {
    pub fn create(mut staged: Staged, num_packs: usize) -> Result<Self> {
        staged.append(&header(num_packs))?;
        let mut pickle = Writer::default();
        // NumPy 2 still answers to the names of NumPy 1, but not the other way round.
        pickle.protocol(3).global("numpy.core.multiarray", "_reconstruct");
        pickle.mark().global("numpy", "ndarray").mark().int(0).end_tuple().bytes(b"b");
        pickle.end_tuple().call();
        // The array's state: version, shape, dtype, whether it is in Fortran order, and its items.
        pickle.mark().int(1).mark().int(num_packs as i64).end_tuple();
        pickle.global("numpy", "dtype").mark().str("O8").bool(false).bool(true).end_tuple().call();
        pickle.mark().int(3).str("|").none().none().none().int(-1).int(-1).int(63);
        pickle.end_tuple().set_state().bool(false).list().mark();
        staged.append(pickle.as_bytes())?;
        Ok(Self { staged, index: Vec::new() })
    }

    pub fn finish(self, record: PackedRecord) -> Result<Vec<Staged>> {
        let Self { mut staged, mut index } = self;
        index.extend(staged.num_bytes().to_le_bytes());
        index.extend(record.counts.num_packs.to_le_bytes());
        // Room for the seal, which can be written only once all that comes before it is hashed.
        index.resize(index.len() + SEAL_BYTES as usize - 2, 0);
        let mut pickle = Writer::default();
        pickle.end_items().end_tuple().set_state().bytes(&index).discard().stop();
        let tail = pickle.as_bytes();
        staged.append(&tail[..tail.len() - SEAL_BYTES as usize])?;
        let checksum = Checksum::of_written(&staged);
        staged.append(&checksum.fingerprint.0.to_le_bytes())?;
        staged.append(ENDING)?;

        // Where the file is a link, it has a record under each of its names.
        let (text, target) = (PackedRecord { checksum, ..record }.to_json()?, staged.target());
        let mut names = vec![PackedRecord::sidecar(target)];
        let linked = PackedRecord::sidecar(&target.destination()?);
        if !linked.is_same_file(&names[0]) {
            names.push(linked);
        }
        let mut files = Vec::new();
        for name in &names {
            let sidecar = files.push_mut(Staged::create(name)?);
            sidecar.take_mode_of(target)?;
            sidecar.append(text.as_bytes())?;
        }
        files.push(staged);
        Ok(files)
    }
}

impl RunWriter for NpyWriter {
    type Run = Dicts;

    fn packs_per_run(shape: &FileShape) -> usize {
        shape.num_packs_for(RUN_TOKENS)
    }

    fn encode(_: &FileShape, packs: impl Iterator<Item = Result<Pack>>) -> Result<Dicts> {
        let ([ids, mask, starts], mut dicts) = (KEYS, Dicts::default());
        for pack in packs {
            let (pack, pickle) = (pack?, &mut dicts.pickle);
            let start = pickle.as_bytes().len();
            pickle.dict().mark().str(ids).int_list(pack.ids());
            pickle.str(mask).bool_list(pack.shifted_mask());
            pickle.str(starts).int_list(pack.starts()).end_entries();
            dicts.entries.push((start as u64, pack_hash(&pickle.as_bytes()[start..])));
        }
        Ok(dicts)
    }

    fn append(&mut self, dicts: Dicts) -> Result<()> {
        for (start, hash) in dicts.entries {
            self.index.extend((self.staged.num_bytes() + start).to_le_bytes());
            self.index.extend(hash.to_le_bytes());
        }
        self.staged.append(dicts.pickle.as_bytes())
    }
}

fn header(num_packs: usize) -> Vec<u8> {
    const TEXT_BYTES: u16 = 128 - 10;
    let text = format!("{{'descr': '|O', 'fortran_order': False, 'shape': ({num_packs},), }}");
    let text = format!("{text:<0$}\n", usize::from(TEXT_BYTES) - 1);
    [MAGIC, &[1, 0], &TEXT_BYTES.to_le_bytes(), text.as_bytes()].concat()
}
