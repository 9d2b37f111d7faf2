"""`convert --dequantize`, against transformers, compressed-tensors and Megatron-Bridge."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support import cli, cli_report, oracle, run_oracle_script
from support.adapters import load_model, outputs, save_adapter, save_model, torch, transformers
from trainio import DataError, UnsupportedError, UsageError, checkpoint

safetensors = oracle("safetensors.torch")
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
UP = "model.layers.0.mlp.up_proj.weight"
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def every_byte(*shape, dtype=torch.uint8):
    """Random bytes, which take every value if there are 256 of them."""
    count = torch.Size(shape).numel() * dtype.itemsize
    return (torch.randperm(count) % 256).to(torch.uint8).view(dtype).view(shape)


def random_scales(*shape, dtype=torch.float32):
    """From scales that make float16 subnormal to those that make it overflow."""
    return torch.empty(shape).uniform_(-22, 9).exp2().to(dtype)


def assert_same_bits(found, expected):
    """Only a NaN may differ in its bits."""
    assert found.keys() == expected.keys()
    for name, theirs in expected.items():
        ours = found[name]
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
        assert torch.equal(ours.isnan(), theirs.isnan()), name
        bits = [it.masked_fill(it.isnan(), 0).flatten().view(torch.uint8) for it in (ours, theirs)]
        assert torch.equal(*bits), name


def read(folder):
    config = json.loads((folder / "config.json").read_text())
    return safetensors.load_file(folder / "model.safetensors"), config


def write(folder, tensors, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {name: it.contiguous() for name, it in tensors.items() if it is not None}
    safetensors.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def dequantized(source, **options):
    output = source.with_name("dequantized")
    report = checkpoint.convert(source, output, dequantize=True, overwrite=True, **options)
    return output, report


def assert_loads_as_transformers_dequantises(source, settings, dtype, kind="LlamaForCausalLM"):
    output, report = dequantized(source, dtype=dtype)
    assert report.num_dequantized > 0
    assert "quantization_config" not in (output / "config.json").read_text()
    theirs = getattr(transformers, kind).from_pretrained(
        source, dtype=dtype, quantization_config=settings
    )
    assert_same_bits(load_model(output, kind).state_dict(), theirs.state_dict())
    return report


def fp8(**settings):
    return {"quantization_config": {"quant_method": "fp8", **settings}}


def save_fp8(folder, tile, kind="LlamaForCausalLM", *, scale="weight_scale_inv", **options):
    """transformers quantises only on a GPU, so this lays out the codes and scales by itself."""
    make_scales = options.pop("make_scales", random_scales)
    tensors, config = read(save_model(folder, kind, **options))
    for name, weight in list(tensors.items()):
        if re.search(r"_proj(_with_mqa)?\.weight$", name):
            grid = [size // step for size, step in zip(weight.shape, tile or (), strict=False)]
            tensors[name] = every_byte(*weight.shape, dtype=E4M3)
            tensors[name.removesuffix("weight") + scale] = make_scales(*grid)
    return write(folder, tensors, config | fp8(weight_block_size=tile))


FP8 = {
    "tiles": {"tile": [16, 8]},
    "one scale": {"tile": None},
    "bfloat16 scales": {"tile": None, "make_scales": lambda: random_scales(dtype=torch.bfloat16)},
    "Mistral's name": {"tile": None, "scale": "qscale_weight"},
    "exponent bytes": {"tile": [1, 4], "make_scales": every_byte},
    "DeepSeek-V4's scales": {
        "tile": [2, 2],
        "scale": "scale",
        "make_scales": lambda *shape: every_byte(*shape, dtype=E8M0),
    },
    "experts": {
        "tile": [8, 16],
        "kind": "Qwen3MoeForCausalLM",
        "num_key_value_heads": 2,
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
    },
}


@pytest.mark.parametrize("case", FP8)
def test_fp8_equals_transformers(case, tmp_path):
    source, kind = save_fp8(tmp_path / "fp8", **FP8[case]), FP8[case].get("kind")
    for dtype in DTYPES:
        settings = transformers.FineGrainedFP8Config(dequantize=True)
        assert_loads_as_transformers_dequantises(
            source, settings, dtype, kind or "LlamaForCausalLM"
        )


@every_dtype
@pytest.mark.parametrize(
    "settings",
    [
        {"block_size": (8, 16)},
        {"block_size": (8, 16), "scale_fmt": "ue8m0"},
        {"block_size": None, "activation_scheme": "static"},
        {"block_size": (8, 16), "scale_fmt": "ue8m0", "expert_dtype": "fp4"},
    ],
    ids=str,
)
def test_stacked_experts_equal_transformers(settings, dtype, tmp_path):
    """The tensors have the names, shapes and types that transformers' own module gives them."""
    integration = oracle("transformers.integrations.finegrained_fp8")
    config = transformers.Qwen3MoeConfig(hidden_size=64, moe_intermediate_size=32, num_experts=3)
    stored = {
        name: every_byte(*it.shape, dtype=it.dtype)
        if it.itemsize == 1
        else random_scales(*it.shape)
        for name, it in integration.FP8Experts(config, **settings).state_dict().items()
    }
    config = fp8(weight_block_size=settings["block_size"]) | {"expert_dtype": "fp4"}
    output, report = dequantized(write(tmp_path / "fp8", stored, config), dtype=dtype)
    theirs = integration.Fp8Dequantize(None)._dequantize_one
    names = ["gate_up_proj", "down_proj"]
    expected = {it: theirs(stored[it], stored[f"{it}_scale_inv"], dtype) for it in names}
    tensors, config = read(output)
    assert_same_bits(tensors, expected)
    assert set(report.left_out) == {it for it in stored if "activation" in it}
    assert config == {"dtype": str(dtype).removeprefix("torch.")}


@pytest.mark.full("checkpoint")
def test_partial_tiles_equal_bridge(tmp_path):
    """transformers infers a tile from the shapes, so it is wrong for 192 rows and fails for 320."""
    shapes = [(576, 7168), (192, 256), (320, 130), (100, 1), (3, 200, 129)]
    sources = []
    for rows, columns in [(128, 128), (48, 100)]:
        stored = {"one.weight": every_byte(200, 200, dtype=E4M3)}
        stored["one.weight_scale_inv"] = random_scales(1)
        for number, shape in enumerate(shapes):
            grid = *shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns)
            stored[f"{number}.weight"] = every_byte(*shape, dtype=E4M3)
            stored[f"{number}.weight_scale_inv"] = random_scales(*grid)
        sources.append(write(tmp_path / f"{rows}", stored, fp8(weight_block_size=[rows, columns])))
    run_oracle_script("bridge", Path(__file__).with_name("in_bridge_fp8.py"), *sources)
    for source in sources:
        theirs = safetensors.load_file(source.with_suffix(".safetensors"))
        for dtype in DTYPES:
            ours, _ = read(dequantized(source, dtype=dtype)[0])
            assert_same_bits(ours, {name: it.to(dtype) for name, it in theirs.items()})


def test_a_partial_tile_is_the_last_one_and_overflows_are_counted(tmp_path):
    scales = torch.tensor([[1.0, 2.0], [3.0, 65520.0]])
    stored = {UP: torch.ones(192, 130).to(E4M3), f"{UP}_scale_inv": scales}
    output, report = dequantized(write(tmp_path / "fp8", stored, fp8()), dtype="fp16")
    expected = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:192, :130].half()
    assert_same_bits(read(output)[0], {UP: expected})
    assert report.num_overflows == 64 * 2


@every_dtype
def test_mxfp4_equals_transformers(dtype, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 8, "num_key_value_heads": 2}
    kind, experts = "GptOssForCausalLM", {"num_local_experts": 3, "num_experts_per_tok": 2}
    tensors, config = read(save_model(tmp_path / "mxfp4", kind, **sizes, **experts))
    for name in [it for it in tensors if it.endswith("_proj")]:
        count, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = every_byte(count, rows, columns // 32, 16)
        tensors[f"{name}_scales"] = every_byte(count, rows, columns // 32)
    config["quantization_config"] = transformers.Mxfp4Config().to_dict()
    source, settings = write(tmp_path / "mxfp4", tensors, config), {"dequantize": True}
    assert_loads_as_transformers_dequantises(
        source, transformers.Mxfp4Config(**settings), dtype, kind
    )


def group(targets=("Linear",), inputs=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": inputs}


INT4 = {"num_bits": 4, "strategy": "group", "group_size": 16}
FLOAT8 = {"num_bits": 8, "type": "float"}
FLOAT4 = {"num_bits": 4, "type": "float"}
COMPRESSED = {
    "INT4": [group(**INT4, actorder="weight")],
    "INT4 with zero points": [group(**INT4, symmetric=False)],
    "INT4 by channel": [group(num_bits=4, strategy="channel", symmetric=False)],
    "INT4 by tensor": [group(num_bits=4, strategy="tensor", symmetric=False)],
    "packed INT8": [group(**INT4 | {"num_bits": 8}, symmetric=False)],
    "INT8": [group(inputs={"symmetric": False}, strategy="channel", symmetric=False)],
    "FP8 by tensor": [group(inputs=FLOAT8, **FLOAT8)],
    "FP8 by channel": [group(**FLOAT8, strategy="channel")],
    "FP8 by block": [group(**FLOAT8, strategy="block", block_structure=[24, 16])],
    "NVFP4": [group(**FLOAT4, strategy="tensor_group", group_size=16, scale_dtype=E4M3)],
    "MXFP4": [group(**FLOAT4, group_size=32, scale_dtype=torch.uint8)],
    "MXFP8": [group(**FLOAT8, group_size=32, scale_dtype=torch.uint8)],
}
# Each of the first two would also fit the other's tensors.
MIXED = [
    group(["re:.*[qk]_proj$"], **FLOAT8, strategy="block", block_structure=[24, 16]),
    group(
        ["model.layers.0.self_attn.q_proj"], **FLOAT8, strategy="block", block_structure=[20, 16]
    ),
    group(["re:.*mlp.(?!down).*_proj"], **INT4, symmetric=False),
    group(num_bits=8, strategy="channel"),
]


def save_compressed(folder, groups, dtype, **settings):
    """compressed-tensors quantises and saves a model. Its first codes then take every value."""
    library = oracle("compressed_tensors.quantization")
    is_by_row = all(it["weights"].get("strategy") in ("channel", "tensor") for it in groups)
    model = load_model(save_model(folder, intermediate_size=43 if is_by_row else 64)).to(dtype)
    config = library.QuantizationConfig(
        config_groups={f"group_{number}": it for number, it in enumerate(groups)},
        ignore=["lm_head", "re:.*1.self_attn.v_proj"],
        **settings,
    )
    library.apply_quantization_config(model, config, show_progress=False)
    for name, it in model.named_parameters():
        scheme = getattr(model.get_submodule(name.rpartition(".")[0]), "quantization_scheme", None)
        if name.endswith("weight_zero_point") and not scheme.weights.symmetric:
            limit = 2 ** (scheme.weights.num_bits - 1)
            it.data.random_(-limit, limit)
        elif name.endswith("_scale"):
            it.data.copy_(torch.empty(it.shape).uniform_(-7, 0).exp2())
    compressor = oracle("compressed_tensors.compressors").ModelCompressor.from_pretrained_model(
        model
    )
    compressor.compress_model(model)
    for name, it in model.named_parameters():
        if re.search("weight(_packed)?$", name) and it.dtype != dtype:
            it.data.view(torch.uint8).view(-1)[:256] = every_byte(256)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return folder


@every_dtype
@pytest.mark.filterwarnings("ignore:You passed `quantization_config`")
@pytest.mark.parametrize("case", COMPRESSED)
def test_compressed_tensors_equal_transformers(case, dtype, tmp_path):
    source = save_compressed(tmp_path / "compressed", COMPRESSED[case], dtype)
    if case == "NVFP4" and dtype != torch.bfloat16:
        return assert_nvfp4_is_rounded_once(source, dtype)
    settings = transformers.CompressedTensorsConfig(dequantize=True)
    report = assert_loads_as_transformers_dequantises(source, settings, dtype)
    assert report.num_dequantized == 13
    assert set(report.left_out) == {it for it in read(source)[0] if "proj.input_" in it}


def assert_nvfp4_is_rounded_once(source, dtype):
    """transformers rounds NVFP4 to bfloat16 first, so this calls compressed-tensors itself."""
    library = oracle("compressed_tensors.quantization")
    unpack = oracle("compressed_tensors.compressors.nvfp4.helpers").unpack_fp4_from_uint8
    stored, _ = read(source)
    expected = library.dequantize(
        unpack(stored[f"{UP}_packed"], 64, 32),
        stored[f"{UP}_scale"].float(),
        args=library.QuantizationArgs(**COMPRESSED["NVFP4"][0]["weights"]),
        global_scale=stored[f"{UP}_global_scale"],
        dtype=dtype,
    )
    assert_same_bits({UP: read(dequantized(source)[0])[0][UP]}, {UP: expected})


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed") / "compressed"
    return save_compressed(folder, MIXED, torch.bfloat16, kv_cache_scheme=FLOAT8)


def test_each_module_is_read_by_its_own_group(mixed):
    """Asked to dequantise, transformers gives all layers one group. A forward pass does not."""
    theirs = transformers.LlamaForCausalLM.from_pretrained(mixed)
    outputs(theirs)
    output, report = dequantized(mixed)
    ours = load_model(output).state_dict()
    assert_same_bits(ours, {name: theirs.state_dict()[name] for name in ours})
    assert sorted(it.split(".")[-1] for it in report.left_out) == ["k_scale"] * 2 + ["v_scale"] * 2


def test_a_wider_type_than_the_scales_keeps_the_exact_product(mixed):
    """compressed-tensors multiplies in the scales' type, and so would round these to bfloat16."""
    rounded = read(dequantized(mixed)[0])[0][UP].clone()
    exact = read(dequantized(mixed, dtype="fp32")[0])[0][UP]
    assert torch.equal(exact.bfloat16(), rounded) and not torch.equal(exact, rounded.float())


def test_renamed_modules_are_read_if_their_shapes_decide(mixed, tmp_path):
    tensors, config = read(mixed)
    groups = config["quantization_config"]["config_groups"]
    for number, it in enumerate(groups.values()):
        it["targets"] = [f"language_model.{number}"]
    with pytest.raises(DataError, match=r"[qk]_proj.weight`: it fits each of the groups"):
        dequantized(write(tmp_path / "renamed", tensors, config))
    mlp = {name: it for name, it in tensors.items() if "mlp" in name}
    found, _ = read(dequantized(write(tmp_path / "renamed", mlp, config))[0])
    whole, _ = read(dequantized(mixed)[0])
    assert_same_bits(found, {name: it for name, it in whole.items() if "mlp" in name})


@pytest.fixture(scope="module")
def tame(tmp_path_factory):
    """An FP8 model with no NaN, which can be run."""
    folder = save_fp8(tmp_path_factory.mktemp("tame") / "fp8", [16, 16])
    tensors, config = read(folder)
    for name in [it for it in tensors if tensors[it].dtype == E4M3]:
        tensors[name] = torch.randn(tensors[name].shape).to(E4M3)
        tensors[f"{name}_scale_inv"].uniform_(0.05, 0.1)
        tensors[name.replace("weight", "activation_scale")] = torch.ones(())
    return write(folder, tensors, config)


def test_the_command_mends_the_config_and_says_what_it_did(tame, tmp_path):
    done = cli("convert", tame, tmp_path / "out", "--dequantize", "--max-shard-size", "20KB")
    assert re.search(r"dequantised +14 tensors", done.stdout), done.stdout + done.stderr
    assert "(FP8) were dequantised to float32" in done.stdout
    assert "only serve to quantise activations: 14 tensors" in done.stdout
    _, config = read(tame)
    del config["quantization_config"]
    assert json.loads((tmp_path / "out/config.json").read_text()) == config
    assert outputs(load_model(tmp_path / "out")).isfinite().all()
    again = cli_report("convert", tmp_path / "out", tmp_path / "again", "--dequantize")
    assert (again["num_dequantized"], again["notes"]) == (0, ["no weight is quantised"])


@pytest.mark.parametrize(
    ("settings", "mended", "dtype"),
    [
        ({}, {}, torch.float16),
        ({"torch_dtype": "bfloat16"}, {"torch_dtype": "bfloat16"}, torch.bfloat16),
        ({"dtype": "float8_e4m3fn"}, {"dtype": "float16"}, torch.float16),
        ({"model_type": "t5"}, {"model_type": "t5"}, torch.float32),
    ],
)
def test_the_type_follows_the_config_or_else_the_embedding(settings, mended, dtype, tmp_path):
    stored = {"wo.weight": every_byte(2, 2, dtype=E4M3), "wo.weight_scale": torch.ones(1)}
    stored |= {"embed.weight": torch.ones(9, 2).half(), "norm.weight": torch.ones(2)}
    source = write(tmp_path / "fp8", stored, {"text_config": settings | fp8()})
    tensors, config = read(dequantized(source)[0])
    assert config == {"text_config": mended}
    expected = {"wo.weight": dtype, "embed.weight": torch.float16, "norm.weight": torch.float32}
    assert {name: it.dtype for name, it in tensors.items()} == expected


def test_it_comes_before_selecting_and_merging(tame, tmp_path):
    base = shutil.copytree(dequantized(tame)[0], tmp_path / "base")
    output, report = dequantized(tame, select="model.layers.0.mlp", dtype="bf16")
    assert (report.num_tensors, report.num_dequantized, report.num_cast) == (3, 3, 0)
    assert torch.equal(read(output)[0]["up_proj.weight"], read(base)[0][UP].bfloat16())

    expected = save_adapter(tmp_path / "adapter", base, target_modules="all-linear")
    output, _ = dequantized(tame, merge_adapter=tmp_path / "adapter")
    torch.testing.assert_close(outputs(load_model(output)), expected, atol=1e-4, rtol=0)
    assert read(output)[1] == read(base)[1]
    # A merge dequantises its base without being asked.
    checkpoint.convert(tame, tmp_path / "unasked", merge_adapter=tmp_path / "adapter")
    assert checkpoint.diff(output, tmp_path / "unasked").equal


def test_the_source_is_never_replaced(tame, tmp_path):
    source = shutil.copytree(tame, tmp_path / "fp8")
    for output in (source, source / "model.safetensors"):
        with pytest.raises(UsageError, match="onto itself"):
            checkpoint.convert(source, output, dequantize=True, overwrite=True)
    assert checkpoint.diff(tame, source).equal


def compressed(**changes):
    weights = INT4 | changes.pop("weights", {})
    groups = {"group_0": group(**weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | changes


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq"}, "AWQ"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        ({"quant_algo": "NVFP4"}, "ModelOpt"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        ({"quant_method": "torchao"}, "`torchao`"),
        (compressed(weights={"actorder": "group"}), "`actorder`"),
        (compressed(weights={"num_bits": 3}), "3-bit"),
        (compressed(weights={"strategy": "attn_head"}), "`attn_head`"),
        (compressed(format="marlin-24"), "`marlin-24`"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "rotations"),
    ],
)
def test_other_schemes_are_refused_by_name(settings, named, tmp_path):
    source = write(tmp_path / "source", {UP: torch.ones(2)}, {"quantization_config": settings})
    with pytest.raises(UnsupportedError, match=f"quantised with .*{named}"):
        dequantized(source)


V = "model.layers.0.self_attn.v_proj.weight"


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("tame", {f"{UP}_scale_inv": None}, "up_proj.weight_scale_inv` is missing"),
        ("tame", {f"{UP}_scale_inv": torch.ones(2, 3)}, r"\[2, 3\], but .* shape \[3, 2\]"),
        ("tame", {f"{UP}_scale_inv": torch.ones(3, 2).int()}, "floats or exponent bytes"),
        ("tame", {f"{UP}_scale": torch.ones(())}, "more than one scale"),
        ("tame", {UP: None}, "up_proj.weight`, which is missing"),
        ("tame", {UP: torch.ones(48, 32)}, "which is already float32"),
        ("tame", {UP: every_byte(48, 32)}, "is uint8 and has no use for it"),
        ("tame", {f"{UP}_zero_point": torch.ones(1)}, "has no use for it"),
        ("tame", {"quantization_config": None}, "no `quantization_config`"),
        ("tame", {"quantization_config": {"quant_method": "mxfp4"}}, "belongs to|account for"),
        ("tame", {"quantization_config": "fp8"}, "no `quant_method`"),
        ("tame", fp8(weight_block_size=[0, 16]), "not two positive integers"),
        ("tame", fp8(weight_block_size=None), r"shape \[1, 1\]"),
        ("mixed", {f"{UP}_zero_point": None}, "weight_zero_point` is missing"),
        ("mixed", {f"{UP}_zero_point": torch.ones(64, 2).int()}, r"shape \[8, 2\]"),
        (
            "mixed",
            {f"{UP}_shape": torch.tensor([64, 64])},
            r"is \[64, 64\], which in INT. packs into",
        ),
        ("mixed", {f"{UP}_shape": None}, "weight_shape` is missing"),
        ("mixed", {f"{V}_scale": None}, "v_proj.weight_scale` is missing"),
        ("mixed", {f"{UP}_packed": None}, "which is missing"),
        ("mixed", {UP: torch.ones(64, 32)}, "stored twice"),
        ("mixed", {f"{UP}_g_idx": torch.ones(32).int()}, "reordered groups"),
        ("mixed", {"model.table": every_byte(2, 2, dtype=E4M3)}, "does not account for it"),
    ],
)
def test_nothing_stays_quantised_or_is_guessed(source, changes, message, request, tmp_path):
    tensors, config = read(request.getfixturevalue(source))
    (config if "quantization_config" in changes else tensors).update(changes)
    with pytest.raises((DataError, UnsupportedError), match=message) as caught:
        dequantized(write(tmp_path / "source", tensors, config))
    assert caught.value.hint and not (tmp_path / "dequantized").exists()
