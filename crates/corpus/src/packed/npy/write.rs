//! Writing a `.npy`. Encoding is as fast as copying, so it takes no threads.

use trainio_core::Result;
use trainio_pickle::Writer;
use trainio_store::{Staged, Versioned};

use super::{ENDING, KEYS, MAGIC, SEAL_BYTES};
use crate::packed::{Checksum, Pack, PackedRecord};

pub struct NpyWriter {
    staged: Staged,
    pickle: Writer,
    /// The offsets of the index, as they will be stored.
    offsets: Vec<u8>,
}

impl NpyWriter {
    pub fn create(mut staged: Staged, num_packs: u64) -> Result<Self> {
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
        let mut writer = Self { staged, pickle, offsets: Vec::new() };
        writer.flush()?;
        Ok(writer)
    }

    pub fn push(&mut self, pack: &Pack) -> Result<()> {
        let [ids, mask, starts] = KEYS;
        self.pickle.dict().mark().str(ids).int_list(pack.ids());
        self.pickle.str(mask).bool_list(pack.shifted_mask());
        self.pickle.str(starts).int_list(pack.starts()).end_entries();
        self.flush()
    }

    pub fn finish(self, record: PackedRecord) -> Result<Vec<Staged>> {
        let Self { mut staged, mut pickle, offsets: mut index } = self;
        index.extend(record.counts.num_packs.to_le_bytes());
        // Room for the seal, which can be written only once all that comes before it is hashed.
        index.resize(index.len() + SEAL_BYTES as usize - 2, 0);
        pickle.end_items().end_tuple().set_state().bytes(&index).discard().stop();
        let tail = pickle.as_bytes();
        staged.append(&tail[..tail.len() - SEAL_BYTES as usize])?;
        let checksum = Checksum::of_written(&staged);
        staged.append(&checksum.fingerprint.0.to_le_bytes())?;
        staged.append(ENDING)?;

        let mut sidecar = Staged::create(&PackedRecord::sidecar(staged.target()))?;
        sidecar.append(PackedRecord { checksum, ..record }.to_json()?.as_bytes())?;
        Ok(vec![sidecar, staged])
    }

    /// Moves the pickle's bytes to the file, and notes where the next pack starts.
    fn flush(&mut self) -> Result<()> {
        self.staged.append(self.pickle.as_bytes())?;
        self.pickle.clear();
        self.offsets.extend(self.staged.num_bytes().to_le_bytes());
        Ok(())
    }
}

fn header(num_packs: u64) -> Vec<u8> {
    const TEXT_BYTES: u16 = 128 - 10;
    let text = format!("{{'descr': '|O', 'fortran_order': False, 'shape': ({num_packs},), }}");
    let text = format!("{text:<0$}\n", usize::from(TEXT_BYTES) - 1);
    [MAGIC, &[1, 0], &TEXT_BYTES.to_le_bytes(), text.as_bytes()].concat()
}
