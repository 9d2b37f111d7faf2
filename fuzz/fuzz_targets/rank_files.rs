//! The pickle in one rank's file. It is read as verl's shards, and as DeepSpeed's model state and
//! optimizer state in stages 2 and 3, each beside a sound other half.

#![no_main]

use std::io::{Cursor, Write};

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Value, json};
use trainio_checkpoint::{open, verify};
use trainio_core::{Progress, Result};
use trainio_fuzz::{attempt, mutate, place, put, start};
use trainio_pickle::Writer;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

const SHARDS: &str = "model_world_size_1_rank_0.pt";
const OPTIMIZER: &str = "zero_pp_rank_0_mp_rank_00_optim_states.pt";
const MODELS: [&str; 2] =
    ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"];
/// Each folder, and the file in it that is fuzzed.
const PLACES: [(&str, &str); 5] = [
    ("verl", SHARDS),
    ("model2", MODELS[0]),
    ("optimizer2", OPTIMIZER),
    ("model3", MODELS[1]),
    ("optimizer3", OPTIMIZER),
];

fuzz_target!(init: start("rank_files", seeds), |bytes: &[u8]| attempt(|it| read(bytes, it)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::pickle, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    let storage = json!({"storage": ["storage", {"class": "torch.FloatStorage"}, "0", "cpu", 32]});
    let tensor = |shape: &[u64], strides: &[u64]| json!({"call": "torch._utils._rebuild_tensor_v2", "with": [storage, 0, shape, strides]});
    let (vector, matrix) = (tensor(&[32], &[1]), tensor(&[4, 8], &[8, 1]));
    let subclass = |name: &str, state: Value| {
        let class = json!({"class": format!("torch.distributed.{name}")});
        let arguments = json!([class, {"class": "torch.float32"}, [4, 8]]);
        let wrap = json!({"class": "torch._utils._rebuild_wrapper_subclass"});
        json!({"call": "torch._tensor._rebuild_from_type_v2", "with": [wrap, class, arguments, state]})
    };
    let strided = json!({"new": "torch._StridedShard", "state": {"dim": 0, "split_factor": 1}});
    let placements = json!([strided, {"new": "torch.Shard", "state": {"dim": 0}}]);
    let layout = json!({"axes": [{"shape": [1]}, {"shape": [1]}]});
    let mesh = json!({"_layout": layout, "_rank": 0, "_coordinate_on_dim": [0, 0]});
    let spec = json!({"mesh": mesh, "placements": placements});
    let shard =
        json!({"tensor": matrix, "metadata": {"shard_offsets": [0, 0], "shard_sizes": [4, 8]}});
    let shards = pickled(&json!({
        "a": subclass("DTensor", json!({"_local_tensor": matrix, "_spec": spec})),
        "b": subclass("ShardedTensor", json!([[shard], null, {"global_rank": 0}])),
    }));
    let model = pickled(&json!({
        "module": {"w": matrix, "tied": matrix, "frozen": matrix},
        "param_shapes": [{"w": [4, 8]}],
        "shared_params": {"tied": "w"},
        "frozen_param_shapes": {"frozen": [4, 8]},
        "frozen_param_fragments": {"frozen": vector},
    }));
    let optimizers = ["single_partition_of_fp32_groups", "fp32_flat_groups"].map(|key| {
        let state = json!({key: [vector], "partition_count": 1, "param_alignment_paddings": [[0]]});
        pickled(&json!({"optimizer_state_dict": state}))
    });
    for (folder, _) in PLACES {
        std::fs::create_dir_all(place(folder).to_string()).unwrap();
        let index = usize::from(folder.ends_with('3'));
        let files = match folder {
            "verl" => vec![(SHARDS, &shards)],
            _ => vec![(MODELS[index], &model), (OPTIMIZER, &optimizers[index])],
        };
        for (name, pickle) in files {
            put(&format!("{folder}/{name}"), &zipped(pickle));
        }
        assert!(!open(&place(folder))?.root.tensors()?.is_empty());
    }
    Ok([shards, model].into_iter().chain(optimizers).collect())
}

/// A pickle of `value`, in which a few keys stand for classes, calls, instances and storages.
fn pickled(value: &Value) -> Vec<u8> {
    fn write<'a>(out: &'a mut Writer, value: &Value) -> &'a mut Writer {
        let name = |key: &str| value[key].as_str()?.rsplit_once('.');
        let tuple = |out: &mut Writer, key: &str| {
            value[key].as_array().unwrap().iter().fold(out.mark(), write).end_tuple();
        };
        match value {
            _ if let Some((module, name)) = name("class") => out.global(module, name),
            _ if let Some((module, name)) = name("new") => {
                write(out.instance(module, name), &value["state"]).set_state()
            }
            _ if let Some((module, name)) = name("call") => {
                tuple(out.global(module, name), "with");
                out.call()
            }
            _ if value["storage"].is_array() => {
                tuple(out, "storage");
                out.persistent()
            }
            Value::Object(entries) => {
                let entries = entries.iter();
                entries.fold(out.dict().mark(), |out, it| write(out.str(it.0), it.1)).end_entries()
            }
            Value::Array(items) => items.iter().fold(out.list().mark(), write).end_items(),
            Value::String(text) => out.str(text),
            Value::Number(number) => out.int(number.as_i64().unwrap()),
            _ => out.none(),
        }
    }
    write(Writer::default().protocol(2), value).stop().as_bytes().into()
}

fn zipped(pickle: &[u8]) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    for (name, content) in [("rank/data.pkl", pickle), ("rank/data/0", &[0; 128])] {
        zip.start_file(name, SimpleFileOptions::default()).unwrap();
        zip.write_all(content).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn read(bytes: &[u8], progress: &dyn Progress) -> Result<()> {
    let file = zipped(bytes);
    let outcomes = PLACES.map(|(folder, name)| {
        put(&format!("{folder}/{name}"), &file);
        verify(&place(folder), false, progress).map(drop)
    });
    outcomes.into_iter().collect()
}
