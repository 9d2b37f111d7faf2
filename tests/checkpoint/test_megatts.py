"""MegaTTS3's functions, without their defects."""

import inspect

import pytest

import trainio
from support.checkpoints import Net, frozen, nn, torch
from trainio.compat import megatts


def trained(seed):
    model = Net(seed)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(4)).backward()
    optimizer.step()
    return model, optimizer


def write(path, step):
    (model, optimizer), (other, other_optimizer) = trained(step), trained(step + 100)
    tree = {
        "state_dict": {"model": model.state_dict(prefix="module."), "disc": other.state_dict()},
        "optimizer_states": [optimizer.state_dict(), other_optimizer.state_dict()],
        "global_step": step,
    }
    torch.save(tree, path, _use_new_zipfile_serialization=False)


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "exp [1] $(x)").mkdir()
    for step in (0, 9, 10):
        write(folder / f"model_ckpt_steps_{step}.ckpt", step)
    (folder / "model_ckpt_steps_best.ckpt").write_text("not a step")
    return folder


def same(a, b):
    return frozen(a.state_dict()) == frozen(b.state_dict())


def test_signatures():
    def signature(name):
        parameters = inspect.signature(getattr(megatts, name)).parameters.values()
        return " ".join(
            it.name + ("" if it.default is it.empty else f"={it.default!r}") for it in parameters
        )

    assert {name: signature(name) for name in megatts.__all__} == {
        "dist_load": "path",
        "torch_load_dist": "path map_location='cpu'",
        "get_all_ckpts": "work_dir steps=None",
        "get_last_checkpoint": "work_dir steps=None",
        "load_ckpt": "cur_model ckpt_base_dir model_name='model' force=True strict=True "
        "silent=False load_opt=False opts=None steps=None checkpoint=None ckpt_path='' "
        "delete_unmatch=True",
        "load_with_size_mismatch": "model state_dict prefix=''",
    }


def test_steps_are_numbers_and_zero_is_one(folder):
    assert [it.rpartition("_")[2] for it in megatts.get_all_ckpts(folder)] == [
        "10.ckpt",
        "9.ckpt",
        "0.ckpt",
    ]
    loaded, path = megatts.get_last_checkpoint(folder, steps=0)
    assert (
        frozen(loaded) == frozen(torch.load(path, weights_only=False))
        and loaded["global_step"] == 0
    )
    assert megatts.get_last_checkpoint(folder, steps=5) == (None, None)


def test_the_model_only_file_yields_to_a_step_and_to_optimizers(folder):
    write(folder / "model_only_last.ckpt", 5)
    assert megatts.load_ckpt(model := Net(), folder) == 5 and same(model, trained(5)[0])
    assert megatts.load_ckpt(model, folder, steps=0) == 0 and same(model, trained(0)[0])
    assert megatts.load_ckpt(model, folder, load_opt=True, opts=[None, None]) == 10


def test_lists_wrappers_dotted_names_and_a_missing_optimizer(folder):
    part, (model, optimizer) = Net().conv_module, trained(50)
    models, names = [part, nn.DataParallel(model)], ["model.conv_module", "disc"]
    assert megatts.load_ckpt(models, folder, names, load_opt=True, opts=[None, optimizer]) == 10
    assert same(part, trained(10)[0].conv_module)
    assert same(model, trained(110)[0]) and same(optimizer, trained(110)[1])
    wrong = torch.optim.Adam([model.weight])
    with pytest.raises(trainio.DataError, match="groups of"):
        megatts.load_ckpt(model, folder, load_opt=True, opts=[wrong, None])


def test_a_cut_off_newest_file_is_passed_over(folder, caplog):
    newest = folder / "model_ckpt_steps_10.ckpt"
    newest.write_bytes(newest.read_bytes()[:-9])
    assert megatts.load_ckpt(Net(), folder) == 9 and "steps_10" in caplog.text
    assert megatts.get_last_checkpoint(folder)[0]["global_step"] == 9
    with pytest.raises(trainio.DataError, match="cut off"):
        megatts.load_ckpt(Net(), folder, steps=10, force=False)


def test_missing_checkpoints_and_models_without_parameters(tmp_path, capsys):
    with pytest.raises(FileNotFoundError):
        megatts.load_ckpt(Net(), tmp_path)
    assert megatts.load_ckpt(Net(), tmp_path, force=False) is None
    assert "no checkpoint" in capsys.readouterr().out
    given = {"state_dict": {"model": {}}, "global_step": 3, "other": object()}
    assert megatts.load_ckpt(nn.ReLU(), "", checkpoint=given, silent=True) == 3
    with pytest.raises(trainio.DataError, match="nothing in the checkpoint fits"):
        megatts.load_ckpt(Net(), "", checkpoint=given, strict=False)


def test_other_shapes(folder):
    model = Net(width=6)
    assert megatts.load_ckpt(model, folder, strict=False) == 10
    assert same(model.conv_module[1], trained(10)[0].conv_module[1])
    for options in ({}, {"strict": False, "delete_unmatch": False}):
        with pytest.raises(trainio.DataError, match="mismatched"):
            megatts.load_ckpt(model, folder, **options)

    state = Net(1).state_dict(prefix="module.") | {"surplus": torch.ones(1)}
    state["module.weight"] = torch.ones(2)
    report = megatts.load_with_size_mismatch(model := Net(2), state, prefix="module.")
    assert (report.mismatched, report.unexpected) == (["weight"], ["surplus"])
    assert same(model.conv_module, Net(1).conv_module) and same(model.module, Net(1).module)
