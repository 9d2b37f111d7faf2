//! Writing a `.npy`.

use trainio_core::Result;
use trainio_pickle::Writer;
use trainio_store::{Staged, Versioned};

use super::{ENDING, KEYS, MAGIC, ORIGINS_ENDING, TRAILER_BYTES, pack_hash};
use crate::packed::runs::RunWriter;
use crate::packed::{Checksum, FileShape, OriginTable, Pack, PackedRecord};

const RUN_TOKENS: usize = 64 << 10;

pub(crate) struct NpyWriter {
    staged: Staged,
    /// The entries of the index, as they will be stored.
    index: Vec<u8>,
}

#[derive(Default)]
pub(crate) struct PickledPacks {
    pickle: Writer,
    /// For each pack, where it starts in the pickle, and its hash.
    entries: Vec<(u64, u64)>,
}

impl NpyWriter {
    pub(crate) fn create(mut staged: Staged, num_packs: usize) -> Result<Self> {
        staged.append(&header(num_packs))?;
        let mut pickle = Writer::default();
        // NumPy 2 still accepts NumPy 1's module names, but not the other way round.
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

    pub(crate) fn finish(
        self,
        record: PackedRecord,
        origins: Option<OriginTable>,
    ) -> Result<Vec<Staged>> {
        let Self { mut staged, mut index } = self;
        index.extend(staged.num_bytes().to_le_bytes());
        index.extend(record.counts.num_packs.to_le_bytes());
        // Reserve room for the checksum and `ENDING`, written once all before them is hashed.
        index.resize(index.len() + TRAILER_BYTES as usize - 2, 0);
        let mut pickle = Writer::default();
        pickle.end_items().end_tuple().set_state().bytes(&index).discard().stop();
        let tail = pickle.as_bytes();
        staged.append(&tail[..tail.len() - TRAILER_BYTES as usize])?;
        let checksum = Checksum::of_written(&staged);
        staged.append(&checksum.fingerprint.0.to_le_bytes())?;
        staged.append(ENDING)?;
        let origins = origins.map(|it| it.write(&mut staged)).transpose()?;
        if let Some(origins) = &origins {
            staged.append(&origins.start.to_le_bytes())?;
            staged.append(ORIGINS_ENDING)?;
        }

        // If the file is a symlink, both the link and its destination get a sidecar.
        let (text, target) =
            (PackedRecord { checksum, origins, ..record }.to_json()?, staged.target());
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
    type Run = PickledPacks;

    fn packs_per_run(shape: &FileShape) -> usize {
        shape.num_packs_for(RUN_TOKENS)
    }

    fn encode(_: &FileShape, packs: impl Iterator<Item = Result<Pack>>) -> Result<PickledPacks> {
        let ([ids, mask, starts], mut pickled) = (KEYS, PickledPacks::default());
        for pack in packs {
            let (pack, pickle) = (pack?, &mut pickled.pickle);
            let start = pickle.as_bytes().len();
            pickle.dict().mark().str(ids).int_list(pack.ids());
            pickle.str(mask).bool_list(pack.shifted_mask());
            pickle.str(starts).int_list(&Vec::from_iter(pack.starts())).end_entries();
            pickled.entries.push((start as u64, pack_hash(&pickle.as_bytes()[start..])));
        }
        Ok(pickled)
    }

    fn append(&mut self, pickled: PickledPacks) -> Result<()> {
        for (start, hash) in pickled.entries {
            self.index.extend((self.staged.num_bytes() + start).to_le_bytes());
            self.index.extend(hash.to_le_bytes());
        }
        self.staged.append(pickled.pickle.as_bytes())
    }
}

fn header(num_packs: usize) -> Vec<u8> {
    const TEXT_BYTES: u16 = 128 - 10;
    let text = format!("{{'descr': '|O', 'fortran_order': False, 'shape': ({num_packs},), }}");
    let text = format!("{text:<0$}\n", usize::from(TEXT_BYTES) - 1);
    [MAGIC, &[1, 0], &TEXT_BYTES.to_le_bytes(), text.as_bytes()].concat()
}
