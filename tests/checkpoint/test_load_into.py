"""Loading into a model's own memory."""

import pytest

import trainio
from support.checkpoints import Net, flip_a_byte, frozen, nn, torch
from trainio import checkpoint


@pytest.fixture
def save(tmp_path):
    def save(tree):
        torch.save(tree, tmp_path / "a.pt")
        return tmp_path / "a.pt"

    return save


def prefixed(prefix, model):
    return {prefix + name: value for name, value in model.state_dict().items()}


def same(a, b):
    return frozen(a.state_dict()) == frozen(b.state_dict())


WRAPPERS = {"": lambda it: it, "parallel": nn.DataParallel, "compiled": torch.compile}


@pytest.mark.parametrize(
    "prefix", ["", "module.", "_orig_mod.", "module._orig_mod.", "module.module."]
)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_on_either_side(save, prefix, wrapper):
    source, target = Net(1), Net(2)
    places = [tensor.data_ptr() for tensor in target.state_dict().values()]
    report = checkpoint.load_into(WRAPPERS[wrapper](target), save(prefixed(prefix, source)))
    assert same(source, target) and report.loaded == list(source.state_dict())
    assert places == [tensor.data_ptr() for tensor in target.state_dict().values()]


def test_a_compiled_part_on_either_side(save):
    source, target = Net(1), Net(2)
    expected = frozen(source.state_dict())
    source.conv_module, parts = torch.compile(source.conv_module), target.module
    target.module = torch.compile(parts)
    checkpoint.load_into(target, save(source.state_dict()))
    target.module = parts
    assert frozen(target.state_dict()) == expected


def test_several_models_and_dotted_parts_read_only_their_own_tensors(save):
    first, second, other = Net(1), Net(2), torch.full([99], 7.0)
    models = {"first": prefixed("module.", first), "second": second.state_dict()}
    path = save({"state_dict": models, "other": other})
    flip_a_byte(path, other.numpy().tobytes())
    targets = {"first.conv_module": Net(3).conv_module, "second": Net(4)}
    report = checkpoint.load_into(targets, path, select="state_dict")
    assert same(targets["first.conv_module"], first.conv_module) and same(targets["second"], second)
    assert report.loaded[0] == "first.conv_module.0.weight"


def test_a_strict_load_changes_nothing_and_a_tolerant_one_reports(save, caplog):
    source, target = Net(1), Net(2)
    state = source.state_dict() | {"surplus": torch.ones(1), "module.bias": torch.ones(3)}
    state["conv_module.1.num_batches_tracked"] = torch.tensor(0.5)
    del state["weight"]
    with pytest.raises(trainio.DataError, match=r"1 missing: weight; 1 unexp.*saved as \[3\]"):
        checkpoint.load_into(target, save(state))
    assert same(target, Net(2))
    report = checkpoint.load_into(target, save(state), strict=False)
    assert (report.missing, report.unexpected) == (["weight"], ["surplus"])
    assert report.mismatched == ["module.bias", "conv_module.1.num_batches_tracked"]
    for name, value in target.state_dict().items():
        assert torch.equal(value, (source if name in report.loaded else Net(2)).state_dict()[name])
    assert len(report.loaded) == 9 and "1 missing" in caplog.text


def test_one_model_that_does_not_fit_stops_all(save):
    targets = {"a": Net(3), "b": Net(4, width=6)}
    with pytest.raises(trainio.DataError):
        checkpoint.load_into(targets, save({"a": Net(1).state_dict(), "b": Net(2).state_dict()}))
    assert same(targets["a"], Net(3))


def test_loading_nothing_is_an_error_that_finds_the_prefix(save):
    with pytest.raises(trainio.DataError, match=r"found under `state_dict\.net`"):
        checkpoint.load_into(Net(), save({"state_dict": prefixed("net.", Net())}), strict=False)


def test_tied_weights_need_one_name_and_must_agree(save):
    state = Net(1).state_dict()
    head = state.pop("head.weight")
    assert checkpoint.load_into(target := Net(2), save(state)).missing == []
    assert torch.equal(target.head.weight, head)
    checkpoint.load_into(Net(2), save(state | {"head.weight": head.clone()}))
    with pytest.raises(trainio.DataError, match=r"tied to embed\.weight"):
        checkpoint.load_into(Net(2), save(state | {"head.weight": head + 1}))


def test_a_meta_model_keeps_its_ties_and_says_what_is_left(save):
    with torch.device("meta"):
        target = Net()
        target.register_buffer("table", torch.ones(2), persistent=False)
    target.weight.requires_grad = False
    report = checkpoint.load_into(target, save(Net(1).state_dict()))
    assert same(target, Net(1)) and report.on_meta == ["table"]
    assert target.head.weight is target.embed.weight and isinstance(target.weight, nn.Parameter)
    assert (target.weight.requires_grad, target.module.weight.requires_grad) == (False, True)


def test_other_types_and_layouts_are_what_torch_would_load(save):
    def build():
        model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Embedding(3000, 3000))
        return model.to(torch.bfloat16, memory_format=torch.channels_last)

    ours, theirs = build(), build()
    state = {name: torch.randn(it.shape) for name, it in ours.state_dict().items()}
    theirs.load_state_dict(state)
    checkpoint.load_into(ours, save(state))
    assert same(ours, theirs) and not ours[0].weight.is_contiguous()


class Stateful(nn.Module):
    def __init__(self, value):
        super().__init__()
        self.value = value

    def get_extra_state(self):
        return self.value

    def set_extra_state(self, value):
        self.value = value


def test_extra_state_and_lazy_modules_go_through_torch(save):
    values = [{"scale": torch.ones(2), "mode": "a"}, "plain"]
    source = nn.Sequential(nn.Linear(2, 3), *map(Stateful, values))
    target = nn.Sequential(nn.LazyLinear(3), Stateful(None), Stateful(None))
    checkpoint.load_into(target, save(source.state_dict()))
    assert same(source, target)


def test_autograd_notices_a_load_and_storage_stays_resizable(save):
    target = Net(2)
    loss = target(torch.arange(4))
    checkpoint.load_into(target, save(Net(1).state_dict()))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    assert target.weight.untyped_storage().resizable()


class Growing(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("seen", torch.arange(size))

    def _load_from_state_dict(self, state, prefix, *others):
        self.seen = torch.empty_like(state[f"{prefix}seen"])
        super()._load_from_state_dict(state, prefix, *others)


@pytest.mark.parametrize("others", [0, 1])
def test_modules_that_follow_a_load_are_told(save, others):
    source, target = (nn.Sequential(Net(n), *[Growing(n)] * others) for n in (3, 0))
    target[0].register_load_state_dict_post_hook(
        lambda net, _: vars(net).update(sum=net.weight.sum())
    )
    state = {name: it for name, it in source.state_dict().items() if "num_batches" not in name}
    checkpoint.load_into(target, save(state))
    assert same(source, target) and target[0].sum == source[0].weight.sum()


def test_a_state_dict_that_shares_the_models_memory():
    model, before = Net(1), Net(1)
    state = model.state_dict()
    state["weight"], state["module.bias"] = state["module.bias"], state["weight"]
    checkpoint.load_into(model, state)
    assert torch.equal(model.weight, before.module.bias)
    assert torch.equal(model.module.bias, before.weight)
