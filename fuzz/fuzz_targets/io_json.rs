//! NeMo's `io.json` beside sound weights, and the export that is planned from the two.

#![no_main]

use libfuzzer_sys::{fuzz_mutator, fuzz_target};
use serde_json::{Value, json};
use trainio_checkpoint::{Dtype, Tensor, save_safetensors_folder};
use trainio_core::{Progress, Result, Silent};
use trainio_fuzz::{attempt, leads_outside, mutate, place, put, start};
use trainio_models::{ImportOptions, family_of, import};

fuzz_target!(init: start("io_json", seeds), |bytes: &[u8]| attempt(|it| read(bytes, it)));
fuzz_mutator!(|data: &mut [u8], size: usize, max_size: usize, seed: u32| {
    mutate::with(mutate::json, (data, size, max_size, seed))
});

fn seeds() -> Result<Vec<Vec<u8>>> {
    let dense = ["gate", "up", "down"].map(|name| format!("mlp.{name}_proj"));
    let experts = (0..12).map(|at| format!("block_sparse_moe.experts.{}.w{}", at / 3, at % 3 + 1));
    let experts = experts.chain(["block_sparse_moe.gate".into()]).collect();
    Ok(vec![seed("llama", dense.into())?, seed("mixtral", experts)?])
}

/// Imports a model of one layer, in which every size is 4.
fn seed(family: &str, mut matrices: Vec<String>) -> Result<Vec<u8>> {
    matrices.extend(["q", "k", "v", "o"].map(|name| format!("self_attn.{name}_proj")));
    matrices.extend(["input_layernorm", "post_attention_layernorm"].map(String::from));
    let names = matrices.iter().map(|name| format!("model.layers.0.{name}"));
    let tensor = |name: String| {
        let shape = if name.ends_with("norm") { &[4][..] } else { &[4, 4] };
        Ok((name + ".weight", Tensor::zeros(Dtype::F32, shape)?))
    };
    let names = names.chain(["model.embed_tokens", "model.norm", "lm_head"].map(String::from));
    let tensors = names.map(tensor).collect::<Result<Vec<_>>>()?;
    let source = place(&format!("{family}-source"));
    save_safetensors_folder(&tensors, (&source, "model"), u64::MAX, &Silent)?;
    let mut config = json!({
        "model_type": family, "vocab_size": 4, "hidden_size": 4, "intermediate_size": 4,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2,
    });
    if family == "mixtral" {
        config["num_local_experts"] = 4.into();
    }
    source.join("config.json").write(config.to_string().as_bytes())?;
    import(&source.to_string(), Some(&place(family)), &ImportOptions::default(), &Silent)?;
    place(family).join("context/model.yaml").remove()?;
    assert_eq!(family_of(&place(family).to_string(), &Silent)?, family);
    let graph = place(family).join("context/io.json").read()?;
    Ok(serde_json::from_slice::<Value>(&graph).unwrap().to_string().into_bytes())
}

fn read(bytes: &[u8], progress: &dyn Progress) -> Result<()> {
    let text = String::from_utf8_lossy(bytes);
    // A slash or a dot can also be spelled as an escape.
    if leads_outside(&text.as_ref().into()) || text.contains("\\u002") {
        return Ok(());
    }
    let family = if text.contains("Mixtral") { "mixtral" } else { "llama" };
    put(&format!("{family}/context/io.json"), bytes);
    family_of(&place(family).to_string(), progress).map(drop)
}
