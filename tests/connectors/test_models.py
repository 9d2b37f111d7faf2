"""`load`, `ModelConnector` and NeMo's names for it, with tiny real models."""

import json
import shutil
import types
from pathlib import Path

import pytest

from support import EXAMPLE_TOKENIZER, cli_report, oracle, run_oracle_script
from support.adapters import load_model, outputs, save_adapter, save_model, torch, transformers
from support.hub import Hub
from support.s3 import bucket, minio  # noqa: F401
from trainio import checkpoint, storage
from trainio.compat import nemo
from trainio.connectors import ModelConnector, export_checkpoint, import_checkpoint, load
from trainio.errors import DataError, NotFoundError, UnsupportedError, UsageError


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    base = save_model(tmp_path_factory.mktemp("model") / "base", tie_word_embeddings=True)
    shutil.copytree(EXAMPLE_TOKENIZER, base, dirs_exist_ok=True)
    return base, outputs(load_model(base))


@pytest.fixture
def base(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "base")


@pytest.fixture
def expected(saved):
    return saved[1]


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def is_close(model, expected):
    return (outputs(model) - expected).abs().max() < 1e-4


@pytest.mark.parametrize("to", ["nemo", "bridge", "megatron"])
def test_import_export_and_load(to, base, expected, tmp_path):
    owner = types.SimpleNamespace()
    imported = import_checkpoint(base, to=to, model=owner)
    assert (imported.cached, imported.family) == (False, "llama")
    assert import_checkpoint(f"hf://{base}", to=to).cached
    assert owner.tokenizer.encode("hello")
    assert torch.equal(outputs(load_model(export_checkpoint(imported, tmp_path / "out"))), expected)

    assert import_checkpoint(base, to=to, dtype=torch.bfloat16).dtype == "bfloat16"

    state = torch.get_rng_state()
    model = load(imported)
    assert torch.equal(torch.get_rng_state(), state), "weights were initialised"
    assert (type(model).__name__, model.training, model.device.type) == (
        "LlamaForCausalLM",
        False,
        "cpu",
    )
    assert torch.equal(outputs(model), expected)
    assert (
        load(imported, dtype=torch.bfloat16).dtype
        == load(base, dtype="bf16").dtype
        == torch.bfloat16
    )


def test_load_applies_an_adapter_and_finds_its_base(base, tmp_path):
    adapter = tmp_path / "adapter"
    expected = save_adapter(adapter, base, use_dora=True)
    assert is_close(load(adapter), expected)
    assert is_close(load(import_checkpoint(base), adapter=adapter), expected)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(NotFoundError, match="no file or folder"):
        load(adapter)
    assert is_close(load(adapter, base=moved), expected)
    with pytest.raises(UsageError, match="is itself an adapter"):
        load(adapter, base=adapter)


def test_load_from_the_hub(base, tmp_path, monkeypatch):
    expected = save_adapter(tmp_path / "adapter", base)
    checkpoint.convert(base, base, max_shard_size="20KB", overwrite=True)
    (base / "pytorch_model.bin").write_text("a second copy of the weights")
    with Hub(monkeypatch, tmp_path) as hub:
        commit = hub.add("org/base", base)
        hub.add("org/base", {"config.json": b"a later commit"})
        config = tmp_path / "adapter" / "adapter_config.json"
        edit_json(config, base_model_name_or_path="org/base", revision=commit)
        hub.add("org/adapter", tmp_path / "adapter")
        assert is_close(load("hf://org/adapter"), expected)
    assert "pytorch_model.bin" not in hub.downloaded()


def test_import_and_load_through_object_storage(base, expected, bucket):  # noqa: F811
    root = storage.Path(bucket.url, bucket.options)
    imported = import_checkpoint(base, root / "nemo")
    exported = export_checkpoint(imported, root / "hf")
    assert import_checkpoint(base, root / "nemo").cached
    assert torch.equal(outputs(load(imported)), expected)
    assert torch.equal(outputs(load(exported)), expected)
    assert ModelConnector(exported).tokenizer.encode("hello")


def test_loading_is_strict(base, tmp_path):
    save_adapter(tmp_path / "adapter", save_model(tmp_path / "deeper", num_hidden_layers=3))
    with pytest.raises(DataError, match=r"no place for 2 tensors: .*layers\.2"):
        load(base, adapter=tmp_path / "adapter")
    edit_json(base / "config.json", num_hidden_layers=3)
    with pytest.raises(DataError, match="lacks 9 of the model's weights"):
        load(base)
    with pytest.raises(UsageError, match="no use for `step`"):
        load(base, step=3)


def test_code_that_comes_with_a_model_is_never_run(base, expected, tmp_path):
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    edit_json(base / "config.json", auto_map=classes)
    edit_json(base / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "own.Tokenizer"]})
    assert torch.equal(outputs(load(base)), expected)
    ModelConnector(base).save_tokenizer(base)
    for fields in ({"architectures": ["Own"]}, {"architectures": None, "model_type": "own"}):
        edit_json(base / "config.json", **fields)
        with pytest.raises(UnsupportedError, match="is never run"):
            load(base)
    edit_json(base / "config.json", quantization_config={"quant_method": "mxfp4"})
    with pytest.raises(UnsupportedError, match="`quantization_config`"):
        load(base)
    assert not (tmp_path / "ran").exists()


def test_each_tokenizer_gets_a_folder_of_its_own(base, tmp_path, cache):
    other = shutil.copytree(base, tmp_path / "other" / "base")
    (other / "chat_template.jinja").write_text("another")
    connector = nemo.ModelConnector(base)
    first, second = (connector.save_hf_tokenizer_assets(it) for it in (base, other))
    read = transformers.AutoTokenizer.from_pretrained
    assert read(second).chat_template == "another" != read(first).chat_template
    assert first == connector.save_hf_tokenizer_assets(base)
    assert first.startswith(str(cache))
    assert read(connector.save_tokenizer(base, tmp_path / "chosen")).vocab == read(base).vocab


@pytest.mark.parametrize("to", ["hf", "nemo"])
def test_a_users_model_connector(to, base, expected):
    class Copier(ModelConnector):
        def init(self):
            config = transformers.AutoConfig.from_pretrained(self)
            config.architectures = None
            return self.setup(config)

        def apply(self, output_path, to):
            state = torch.get_rng_state()
            target = self.init()
            assert torch.equal(torch.get_rng_state(), state), "weights were initialised"
            assert target.lm_head.weight is target.model.embed_tokens.weight
            target.load_state_dict(self.load().state_dict())
            return self.save(output_path, target, to=to)

    path = Copier(base)(to=to)
    assert torch.equal(outputs(load(path)), expected)
    assert len(list(path.glob("**/tokenizer.json"))) == 1
    assert (path / "context" / "io.json").exists() == (to == "nemo")
    assert not list(path.glob(".*"))


def test_nemos_names_with_a_model_of_transformers(base, expected, tmp_path):
    lightning = oracle("lightning")

    class Importer(nemo.ModelConnector):
        def apply(self, output_path, dump_io=True):
            trainer = self.nemo_setup(self.load())
            assert isinstance(trainer, lightning.Trainer)
            self.nemo_save(output_path, trainer, dump_io)

    importer = Importer(f"hf://{base}")
    assert [it.name for it in importer(dump_io=False).iterdir()] == ["weights"]
    model, trainer = importer.nemo_load(path := importer())
    assert torch.equal(outputs(model), expected)
    assert trainer.lightning_module.model is model
    importer.on_import_ckpt(model)
    assert model.tokenizer is importer.tokenizer is not None

    (path / "weights" / "modelopt_state").mkdir()
    with pytest.raises(UnsupportedError, match="ModelOpt"):
        importer.nemo_load(path)


def test_nemos_names_with_a_lightning_module(tmp_path, bucket, monkeypatch):  # noqa: F811
    class Module(oracle("lightning").LightningModule):
        def configure_model(self):
            self.layer = torch.nn.Linear(3, 2)

    connector, model, state = nemo.ModelConnector(tmp_path), Module(), torch.get_rng_state()
    trainer = connector.nemo_setup(model)
    assert torch.equal(torch.get_rng_state(), state), "weights were initialised"
    model.load_state_dict({"layer.weight": torch.randn(2, 3), "layer.bias": torch.randn(2)})
    connector.nemo_save(tmp_path / "out", trainer)
    assert cli_report("verify", tmp_path / "out")
    loaded, _ = connector.nemo_load(tmp_path / "out", connector.nemo_setup(Module()))
    assert torch.equal(loaded.layer.weight, model.layer.weight)

    class Saver(nemo.ModelConnector):
        def apply(self, output_path):
            self.nemo_save(output_path, trainer)

    remote = storage.Path(f"{bucket.url}/out", bucket.options)
    loaded, _ = connector.nemo_load(Saver(tmp_path / "out")(remote), connector.nemo_setup(Module()))
    assert torch.equal(loaded.layer.weight, model.layer.weight)

    monkeypatch.chdir(tmp_path / "out" / "context")
    for save in (
        lambda url: connector.nemo_save(url, trainer),
        lambda url: connector.save(url, types.SimpleNamespace(save_pretrained=None)),
        lambda url: connector.save_tokenizer(EXAMPLE_TOKENIZER, url),
    ):
        for url in (remote, str(remote)):
            with pytest.raises(UsageError, match=f"cannot save to `{bucket.url}/out`: "):
                save(url)
    assert [file.name for file in Path().iterdir()] == ["model.yaml"]


@pytest.mark.full("connect")
def test_nemos_own_importer_runs_on_our_base_class(tmp_path):
    base = save_model(tmp_path / "base")
    shutil.copytree(EXAMPLE_TOKENIZER, base, dirs_exist_ok=True)
    edit_json(base / "config.json", torch_dtype="float32")
    edit_json(base / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    run_oracle_script("nemo", Path(__file__).with_name("nemos_importer.py"), base, tmp_path / "out")
    assert torch.equal(outputs(load(tmp_path / "out")), outputs(load_model(base)))
