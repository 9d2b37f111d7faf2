//! A safetensors file: its header, and the tensors that it describes.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Map, Value, json};
use trainio_checkpoint::{Dtype, Tensor, inspect, open, save_safetensors_folder, verify};
use trainio_core::{Progress, Result, Silent};
use trainio_fuzz::mutate::{self, Dice};
use trainio_fuzz::{attempt, place, put, start};

const DTYPES: &str = "F64 F32 F16 BF16 F4 I64 I32 I16 I8 U64 U32 U16 U8 BOOL C64 F8_E4M3 F8_E5M2 \
    F8_E4M3FNUZ F8_E5M2FNUZ F8_E8M0";

fuzz_target!(init: start("safetensors", seeds), |bytes: &[u8]| attempt(|it| read(bytes, it)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(change_header, (data, size, max_size, seed))
});

/// For each dtype, a file with a matrix, an empty tensor and a scalar.
fn seeds() -> Result<Vec<Vec<u8>>> {
    let seed = |name: &str| {
        let dtype: Dtype = name.parse()?;
        let tensors = [
            ("model.w".into(), Tensor::zeros(dtype, &[2, 4])?),
            ("model.empty".into(), Tensor::zeros(dtype, &[0, 2])?),
            ("scale".into(), Tensor::zeros(Dtype::F32, &[])?),
        ];
        save_safetensors_folder(&tensors, (&place(name), "model"), u64::MAX, &Silent)?;
        let bytes = place(name).join("model.safetensors").read()?;
        read(&bytes, &Silent)?;
        let found = verify(&put("input.safetensors", &bytes), false, &Silent)?;
        assert!(found.ok && found.num_tensors == tensors.len(), "{name}");
        Ok(bytes)
    };
    DTYPES.split(' ').map(seed).collect()
}

/// Changes the header, and keeps the length before it right.
fn change_header(bytes: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let (length, rest) = bytes.split_first_chunk()?;
    let (header, data) = rest.split_at_checked(u64::from_le_bytes(*length).try_into().ok()?)?;
    let header = match dice.below(2) {
        0 => mutate::json(header, dice)?,
        _ => change_entry(header, dice)?,
    };
    Some([&(header.len() as u64).to_le_bytes()[..], &header, data].concat())
}

/// Changes a tensor in a way that can leave its number of bytes right.
fn change_entry(header: &[u8], dice: &mut Dice) -> Option<Vec<u8>> {
    let mut header: Map<String, Value> = serde_json::from_slice(header).ok()?;
    let name = dice.pick(&Vec::from_iter(header.keys().cloned()))?;
    let entry = header.get_mut(&name)?;
    match dice.below(3) {
        0 => *entry.get_mut("dtype")? = json!(dice.pick(&Vec::from_iter(DTYPES.split(' ')))?),
        // An empty tensor stays empty, whatever the size of its new axes.
        1 => {
            let shape = entry.get_mut("shape")?.as_array_mut()?;
            let size = if dice.below(2) == 0 { 1 } else { dice.number() };
            for _ in 0..dice.pick(&[1, 1, 2, 62])? {
                shape.insert(dice.below(shape.len() + 1), size.into());
            }
        }
        _ => {
            let entry = header.remove(&name)?;
            let names = ["", ".", "model", "model.w.0", "step", "value", "__metadata__"];
            header.insert(dice.pick(&names)?.into(), entry);
        }
    }
    serde_json::to_vec(&header).ok()
}

fn read(bytes: &[u8], progress: &dyn Progress) -> Result<()> {
    // A file without this signature would go to the reader of another format.
    if bytes.get(4..9) != Some(b"\0\0\0\0{") {
        return Ok(());
    }
    let file = put("input.safetensors", bytes);
    let root = open(&file)?.root;
    let _ = root.select("model");
    for (_, tensor) in root.tensors()? {
        tensor.values()?;
    }
    inspect(&file)?;
    verify(&file, false, progress).map(drop)
}
