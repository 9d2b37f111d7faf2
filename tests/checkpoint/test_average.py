"""`trainio average`, against the same sums in torch."""

import json
import shutil
from pathlib import Path

import pytest

import trainio
from support import adapters, cli, cli_report, models, oracle
from support.checkpoints import bits, torch
from support.results import TRACKER, write_llama
from trainio import checkpoint, connectors

safetensors = oracle("safetensors.torch")


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def mean(tensors, weights=None, dtype=None):
    weights = weights or [1] * len(tensors)
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    values = torch.stack([it.to(wide) for it in tensors])
    total = sum(weight * it for weight, it in zip(weights, values, strict=True)) / sum(weights)
    return values[0].where((values == values[0]).all(0), total).to(dtype or tensors[-1].dtype)


def means(states, weights=None, dtype=None):
    return {name: mean([it[name] for it in states], weights, dtype) for name in states[-1]}


def saved(*trees):
    names = [f"{number}.pt" for number in range(len(trees))]
    for name, tree in zip(names, trees, strict=True):
        torch.save(tree, name)
    return names


def llamas(*names):
    return [write_llama(Path(name), seed) for seed, name in enumerate(names)]


def refusal(*args, **options):
    with pytest.raises(trainio.TrainioError) as raised:
        checkpoint.average(*args, **options)
    assert not Path("out").exists()
    return str(raised.value)


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.float32, torch.float64], ids=str)
def test_any_mix_of_formats_and_types_is_rounded_once(dtype, dcp):
    torch.manual_seed(0)
    shapes = {"large": (701, 1003), "scalar": (), "empty": (0, 3)}
    types = [torch.float32, torch.float16, torch.bfloat16]
    states = [{name: torch.randn(it).to(to) for name, it in shapes.items()} for to in types]
    dcp.save(states[0], checkpoint_id="a")
    torch.save({f"module.{name}": it for name, it in states[1].items()}, "b.pt")
    safetensors.save_file(states[2], "c.safetensors")
    weights, sources = [0.3, 1.7, 5], ["a", "b.pt", "c.safetensors"]
    report = checkpoint.average(sources, "out.safetensors", weights=weights, dtype=dtype)
    models.assert_same_tensors(
        safetensors.load_file("out.safetensors"), means(states, weights, dtype)
    )
    assert report.num_averaged == 3


def test_values_that_agree_keep_their_bits_and_overflows_are_counted():
    limits = torch.finfo(torch.float32)
    special = torch.tensor([limits.min, -0.0, limits.tiny / 8, -torch.inf])
    frozen = torch.cat([special, torch.randn(1000)])
    large = [torch.tensor([limits.max / by, 1.0]) for by in (1, 2, 4)]
    sources = saved(*({"frozen": frozen, "large": it} for it in large))
    checkpoint.average(sources, "a.pt", weights=[1e30, 2e30, 7e30])
    found = torch.load("a.pt")
    assert bits(found["frozen"]) == bits(frozen) and found["large"].isfinite().all()
    assert checkpoint.average(sources, "b.pt", dtype="fp16").num_overflows == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_value_is_its_own_mean(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    every = every[~every.isnan()]
    checkpoint.average(saved(*[{"w": every}] * 3), "out.pt", weights=[0.1, 0.7, 3.3])
    assert bits(torch.load("out.pt")["w"]) == bits(every)


def test_a_weight_of_zero_leaves_an_input_out():
    sources = saved({"w": torch.tensor([torch.nan])}, {"w": torch.ones(1)})
    checkpoint.average(sources, "out.pt", weights=[0, 2])
    assert torch.load("out.pt")["w"] == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_a_diverged_input_is_noted(dtype):
    diverged = torch.tensor([torch.nan, 1, -torch.inf], dtype=dtype)
    sources = saved({"w": diverged}, {"w": torch.ones_like(diverged)})
    report = checkpoint.average(sources, "out.pt")
    assert "spoiled 2 means" in " ".join(report.notes) and report.num_overflows == 0
    assert not checkpoint.average(sources, "whole.pt", weights=[0, 1]).notes


def test_a_module_may_have_the_name_of_training_state():
    states = [{"w": torch.randn(2), "scaler.mean": torch.randn(2)} for _ in "ab"]
    schedule = {"scheduler": {"last_epoch": 3}}
    report = checkpoint.average(saved(*(it | schedule for it in states)), "out.pt")
    models.assert_same_tensors(torch.load("out.pt"), means(states))
    assert report.left_out == ["scheduler"]


def test_adapters_whose_configs_list_their_targets_in_other_orders():
    architecture, targets = "Qwen3MoeForCausalLM", ["down_proj", "gate_up_proj"]
    base = adapters.save_model(Path("base"), architecture, **adapters.EXPERTS[architecture])
    for name, order in [("a", targets), ("b", targets[::-1])]:
        lora = {"target_modules": [], "target_parameters": order}
        adapters.save_adapter(Path(name), base, architecture, **lora)
        models.edit_json(Path(name, "adapter_config.json"), target_parameters=order)
    assert "one by one" in " ".join(checkpoint.average(["a", "b"], "mean").notes)
    *states, found = (
        safetensors.load_file(f"{it}/adapter_model.safetensors") for it in ("a", "b", "mean")
    )
    models.assert_same_tensors(found, means(states))
    models.edit_json(Path("b/adapter_config.json"), lora_alpha=77)
    assert "lora_alpha" in refusal(["a", "b"], "out")


def test_saves_without_a_config_keep_their_tokenizer(dcp):
    base = models.save_model("llama", Path("base"))
    for step in (1, 2):
        folder = Path(f"run/checkpoint-{step}")
        dcp.save({"model": models.tensors_in(base)}, checkpoint_id=folder / "pytorch_model_fsdp_0")
        shutil.copy(base / "tokenizer.json", folder)
        (folder / "tokenizer_config.json").write_text('{"chat_template": "trained"}')
    checkpoint.average("run", "mean", last=2, config=base)
    assert "trained" in Path("mean/tokenizer_config.json").read_text()


def test_state_is_copied_or_left_out_and_ties_stay():
    def trained(num_steps):
        layers = [torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3)]
        net = torch.nn.Sequential(*layers)
        net[2].weight = net[0].weight
        net.register_buffer("ids", torch.arange(4))
        adam = torch.optim.Adam(net.parameters())
        for _ in range(num_steps):
            net(torch.randn(4, 3)).sum().backward()
            adam.step()
        return {"net": net.state_dict(), "adam": adam.state_dict(), "epoch": num_steps}

    trees = [trained(1), trained(2)]
    trees[0]["net"]["2.weight"] = trees[0]["net"]["2.weight"].clone()
    report = checkpoint.average(saved(*trees), "out.pt")
    found = torch.load("out.pt")
    assert found.keys() == {"net", "epoch"} and found["epoch"] == 2
    assert (report.left_out, report.from_last) == (["adam"], ["net.1.num_batches_tracked", "epoch"])
    expected = means([it["net"] for it in trees]) | {"1.num_batches_tracked": torch.tensor(2)}
    models.assert_same_tensors(found["net"], expected)
    assert found["net"]["2.weight"].data_ptr() == found["net"]["0.weight"].data_ptr()

    trees[0]["net"]["2.weight"] += 1
    checkpoint.average(saved(*trees), "untied.pt")
    found = torch.load("untied.pt")["net"]["2.weight"]
    assert found.equal(mean([it["net"]["2.weight"] for it in trees]))

    trees[0]["net"]["ids"] += 1
    assert "`net.ids` differs" in refusal(saved(*trees), "out")
    checkpoint.average(saved(*trees), "out", exclude="net.ids")


def test_other_names_shapes_and_configs_are_refused():
    a, b = llamas("a", "b")
    deeper = write_llama(Path("deeper"), num_layers=2) / "model.safetensors"
    assert "only the first has 9 tensors" in refusal([deeper, a / deeper.name], "out")
    assert "only the second has 9 tensors" in refusal([a / deeper.name, deeper], "out")
    wider = write_llama(Path("wider"), vocab_size=65) / "model.safetensors"
    assert "[65, 16] and [64, 16]" in refusal([wider, a / wider.name], "out")
    models.edit_json(b / "config.json", use_cache=False, transformers_version="9")
    checkpoint.average([a, b], "alike")
    models.edit_json(b / "config.json", max_position_embeddings=128)
    assert "`max_position_embeddings` changed from 64 to 128" in refusal([a, b], "out")
    assert "max_position_embeddings" in " ".join(checkpoint.average([a, b], "out", config=a).notes)
    assert json.loads(Path("out/config.json").read_text())["max_position_embeddings"] == 64


@pytest.mark.parametrize(
    ("sources", "options", "message"),
    [
        ("a", {}, "two checkpoints or more"),
        ("ab", {"last": 2}, "takes one source"),
        ("a", {"last": 2}, "has 0 whole steps"),
        ("ab", {"weights": [1]}, "has 1 number for 2"),
        ("ab", {"weights": [2, -1]}, "not negative"),
        ("ab", {"weights": [0, 0]}, "not all zero"),
        ("ax", {}, "x"),
    ],
)
def test_wrong_usage(sources, options, message):
    llamas("a", "b")
    assert message in refusal(list(sources), "out", **options)


def test_the_command_overwrites_only_when_asked_and_never_an_input():
    sources = llamas("a", "b")
    states = [models.tensors_in(it) for it in sources]
    report = cli_report("average", *sources, "-o", "out", "--weights", 1, 3)
    assert [it["weight"] for it in report["inputs"]] == [0.25, 0.75]
    models.assert_same_tensors(Path("out"), means(states, [1, 3]))
    assert "Already" in cli("average", *sources, "-o", "out", "--weights", "1,3").stdout
    assert "--overwrite" in cli("average", *sources, "-o", "out").stderr
    cli_report("average", *sources, "-o", "out", "--overwrite")
    models.assert_same_tensors(Path("out"), means(states))
    for output in ("a", "b", "a/model.safetensors"):
        assert "holds an input" in cli("average", *sources, "-o", output, "--overwrite").stderr
    models.assert_same_tensors(sources[0], states[0])


@pytest.mark.parametrize("name", ["checkpoint-{}", "global_step_{}", "step-{}", "epoch=0-step={}"])
def test_the_last_whole_steps(name):
    steps = llamas(*(f"run/{name.format(number)}" for number in (8, 9, 10, 11)))
    states = [models.tensors_in(it) for it in steps]
    (steps[3] / "model.safetensors").write_bytes((steps[3] / "model.safetensors").read_bytes()[:-9])
    report = checkpoint.average("run", "mean", last=2, weights=[1, 2])
    models.assert_same_tensors(Path("mean"), means(states[1:3], [1, 2]))
    assert f"passed over `{steps[3].name}`" in " ".join(report.notes)
    assert "has 3 whole steps" in refusal("run", "out", last=4)
    assert "holds an input" in refusal("run", "run", last=2, overwrite=True)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_steps_of_a_run_give_a_model_that_loads(family):
    folder = models.save_model(family, Path("start"), tie_word_embeddings=True)
    model, states = models.load_model(folder), []
    adam = torch.optim.Adam(model.parameters())
    with checkpoint.Run("run") as run:
        for step in (1, 2, 3):
            model(torch.tensor(models.TOKENS)).logits.sum().backward()
            adam.step()
            run.save(step, {"model": model, "optimizer": adam})
            states.append({name: it.clone() for name, it in model.state_dict().items()})
    Path("run/step-000000003/metadata.json").write_text("{not Megatron's")
    assert "optimizer" in checkpoint.average("run", "a", last=2).left_out
    models.assert_same_tensors(models.load_model(Path("a")).state_dict(), means(states[1:]))

    # The folder stores the tie once, and Mixtral's experts one by one.
    first = models.load_model(folder).state_dict()
    torch.save(states[0], "bare.pt")
    checkpoint.average([folder, "run", "bare.pt"], "b")
    expected = means([first, states[2], states[0]])
    models.assert_same_tensors(models.load_model(Path("b")).state_dict(), expected)
    assert Path("b/tokenizer.json").exists()
    checkpoint.average([folder, "bare.pt"], "c.pt")
    models.assert_same_tensors(torch.load("c.pt"), means([first, states[0]]))


def test_quantised_inputs_are_dequantised_on_request():
    sources, states = llamas("a", "b"), []
    name = "model.layers.0.mlp.up_proj.weight"
    for folder, scale in zip(sources, (0.37, 0.11), strict=True):
        tensors = {key: it.bfloat16() for key, it in models.tensors_in(folder).items()}
        codes = tensors[name].to(torch.float8_e4m3fn)
        states.append(tensors | {name: codes.float() * scale})
        scales = {name: codes, f"{name}_scale_inv": torch.tensor([[scale]])}
        models.save_tensors(tensors | scales, folder)
        scheme = {"quant_method": "fp8", "weight_block_size": [16, 16]}
        models.edit_json(folder / "config.json", quantization_config=scheme, dtype="bfloat16")
    assert "dequantize" in refusal(sources, "out")
    checkpoint.average(sources, "out", dequantize=True)
    models.assert_same_tensors(Path("out"), means(states, dtype=torch.bfloat16))
    assert "quantization_config" not in Path("out/config.json").read_text()


@pytest.mark.parametrize(("to", "inner"), [("megatron", "release"), ("bridge", "iter_0000000")])
def test_an_average_of_megatron_steps_exports(to, inner):
    sources = llamas("a", "b", "c")
    Path("run").mkdir()
    for number, source in enumerate(sources, 1):
        connectors.import_checkpoint(source, f"{source}-imported", to=to)
        shutil.move(f"{source}-imported/{inner}", f"run/iter_{number:07}")
    Path("run", TRACKER).write_text("2")
    assert "is not used" in " ".join(checkpoint.average("run", "mean", last=2).notes)
    connectors.export_checkpoint("mean", "exported")
    expected = means([models.tensors_in(it) for it in sources[:2]])
    models.assert_same_tensors(Path("exported"), expected)
    assert "trainio export" in refusal(["run", "a"], "out")

    models.edit_json(sources[2] / "config.json", rope_theta=5e5)
    connectors.import_checkpoint(sources[2], "other", to=to)
    assert "rotary_base" in refusal(["run", "other"], "out")


def test_an_average_of_nemo_checkpoints_exports():
    sources = llamas("a", "b")
    for source in sources:
        connectors.import_checkpoint(source, f"{source}-nemo", to="nemo")
    checkpoint.average(["a-nemo", "b-nemo"], "mean")
    connectors.export_checkpoint("mean", "exported")
    models.assert_same_tensors(Path("exported"), means([models.tensors_in(it) for it in sources]))
