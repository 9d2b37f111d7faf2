"""Optimizers, schedulers, collections and ties come back by name, or are refused."""

import collections
import copy
import json
import shutil
from pathlib import Path

import pytest

import trainio
from support import oracle
from support.checkpoints import Net, frozen, nn, torch
from trainio import checkpoint

optim, schedules = torch.optim, torch.optim.lr_scheduler
pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")


def layers(seed=0):
    """Every weight has one shape, so only names can tell them apart."""
    torch.manual_seed(seed)
    return nn.Sequential(*(nn.Linear(3, 3) for _ in range(3)))


def train(model, *steppers, num_steps=3):
    for _ in range(num_steps):
        model.zero_grad()
        model(torch.arange(6.0).reshape(2, 3)).square().sum().backward()
        for stepper in steppers:
            stepper.step()


def grouped(model, *groups):
    """Each group is the numbers of its layers and its settings."""
    return [
        {"params": [it for at in numbers for it in model[at].parameters()], **settings}
        for numbers, settings in groups
    ]


def moments(model, optimizer):
    named = model.named_parameters()
    return frozen({name: optimizer.state[it] for name, it in named if it in optimizer.state})


def saved(folder, **state):
    with checkpoint.Run(folder) as run:
        run.save(1, state)
    return checkpoint.Run(folder)


@pytest.fixture
def trained(tmp_path):
    model = layers()
    train(model, optimizer := optim.AdamW(model.parameters(), 0.1, weight_decay=0.2))
    return saved(tmp_path, model=model, optimizer=optimizer), moments(model, optimizer)


@pytest.mark.parametrize("groups", [[[2, 1, 0]], [[1], [2, 0]], [[2], [], [0], [1]], [[2, 1]]])
def test_moments_follow_their_parameters(trained, groups, caplog):
    (run, expected), model = trained, layers(1)
    optimizer = optim.AdamW(grouped(model, *((it, {}) for it in groups)))
    run.restore({"optimizer": optimizer, "model": model})
    kept = {name: it for name, it in expected.items() if int(name[0]) in sum(groups, [])}  # noqa: RUF017
    assert moments(model, optimizer) == kept
    assert {(it["lr"], it["weight_decay"]) for it in optimizer.param_groups if it["params"]} == {
        (0.1, 0.2)
    }
    assert ("no longer trains 0.weight, 0.bias" in caplog.text) == (len(kept) == 4)


def test_parameters_that_had_no_state_start_with_none(tmp_path, caplog):
    old, new = layers(), layers(1)
    old[1].requires_grad_(False)
    train(old, before := optim.Adam(grouped(old, ([0, 1], {}))))
    train(new, after := optim.Adam(grouped(new, ([2, 1, 0], {}))))
    saved(tmp_path, model=old, optimizer=before).restore({"model": new, "optimizer": after})
    assert moments(new, after) == moments(old, before) and len(after.state) == 2
    assert "no saved state for model.2.weight, model.2.bias" in caplog.text


def test_wrappers_do_not_change_names(trained):
    (run, expected), model = trained, layers(1)
    optimizer = optim.AdamW(list(model.parameters())[::-1])
    wrapped = nn.DataParallel(torch.compile(model, backend="eager"))
    run.restore({"model": wrapped, "optimizer": optimizer})
    assert moments(model, optimizer) == expected


def test_an_optimizer_is_restored_without_its_model(trained):
    run, expected = trained
    for load_first in (run.restore, lambda it: checkpoint.load_into(it, run.folder)):
        model = layers(1)
        optimizer = optim.AdamW(list(model.parameters())[::-1])
        with pytest.raises(trainio.DataError, match="put the model in the state"):
            run.restore({"optimizer": optimizer})
        load_first({"model": model})
        run.restore({"optimizer": optimizer})
        assert moments(model, optimizer) == expected


def test_torchs_param_names_serve_where_there_is_no_model(tmp_path):
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 6):
        pytest.skip("optimizers take names from torch 2.6 on")
    old, new = layers(), layers(1)
    train(old, before := optim.Adam(old.named_parameters()))
    after = optim.Adam(named := list(new.named_parameters())[::-1])
    saved(tmp_path, optimizer=before).restore({"optimizer": after})
    assert moments(new, after) == moments(old, before)
    assert after.param_groups[0]["param_names"] == [name for name, _ in named]


def test_parameters_in_several_modules_and_in_none(tmp_path):
    def make(seed, order):
        model, scale, loose = layers(seed), *(nn.Parameter(torch.rand(3)) for _ in range(2))
        optimizer = optim.Adam(parameters := [*model.parameters(), scale, loose][::order])
        state = {"nets": {"a": model[0], "rest": [model[1], model[2]]}, "extra": {"scale": scale}}
        return state | {"optimizer": optimizer}, parameters[::order]

    (old, before), (new, after) = make(0, 1), make(1, -1)
    for parameter in before:
        parameter.grad = torch.rand_like(parameter)
    old["optimizer"].step()
    saved(tmp_path, **old).restore(new)
    assert frozen(before[:-1]) == frozen(after[:-1])
    assert frozen([old["optimizer"].state[it] for it in before]) == frozen(
        [new["optimizer"].state[it] for it in after]
    )


class Holder:
    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


@pytest.mark.parametrize("hold", [Holder, nn.Module.state_dict])
def test_a_state_dict_names_parameters_as_its_module_does(tmp_path, hold):
    old, new = layers(), layers(1)
    train(old, before := optim.Adam(old.parameters()))
    after = optim.Adam(list(new.parameters())[::-1])
    saved(tmp_path, model=hold(old), optimizer=before).restore(
        {"model": hold(new), "optimizer": after}
    )
    assert moments(new, after) == moments(old, before)


def scheduled(seed, make_scheduler, *groups):
    model = layers(seed)
    optimizer = optim.AdamW(grouped(model, *groups))
    return {"model": model, "optimizer": optimizer, "scheduler": make_scheduler(optimizer)}


def rates(optimizer, factor=1):
    return [factor * group.get("initial_lr", group["lr"]) for group in optimizer.param_groups]


class Floored(schedules.LRScheduler):
    """Has a list for each group under a name that torch does not use."""

    def __init__(self, optimizer):
        self.floors, self.turns = rates(optimizer, 0.5), [2, 100]
        super().__init__(optimizer)

    def get_lr(self):
        return self.floors if self.turns[0] < self.last_epoch < self.turns[1] else self.base_lrs


SCHEDULERS = {
    "lambda": lambda it: schedules.LambdaLR(it, lambda step: step / 10),
    "cosine": lambda it: schedules.CosineAnnealingLR(it, 10),
    "one cycle": lambda it: schedules.OneCycleLR(it, rates(it, 2), total_steps=10),
    "cyclic": lambda it: schedules.CyclicLR(it, rates(it), rates(it, 3), 2, cycle_momentum=False),
    "sequential": lambda it: schedules.SequentialLR(
        it, [schedules.LinearLR(it, 0.1), schedules.CosineAnnealingLR(it, 10)], [4]
    ),
    "custom": Floored,
}
FAST, SLOW = {"lr": 0.1, "weight_decay": 0.3}, {"lr": 0.01, "weight_decay": 0.0}
LAYOUTS = {
    "swapped": [([2], SLOW), ([1, 0], FAST)],
    "split": [([1], FAST), ([2], SLOW), ([0], FAST)],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", SCHEDULERS)
def test_training_goes_on_the_same_after_a_regrouping(tmp_path, kind, layout):
    old = scheduled(0, SCHEDULERS[kind], ([0, 1], FAST), ([2], SLOW))
    new = scheduled(1, SCHEDULERS[kind], *LAYOUTS[layout])
    train(*old.values())
    saved(tmp_path, **old).restore(new)
    train(*old.values())
    train(*new.values())
    assert frozen(new["model"].state_dict()) == frozen(old["model"].state_dict())


def test_a_scheduler_is_restored_without_its_optimizer(tmp_path):
    old = scheduled(0, SCHEDULERS["cosine"], ([0, 1], FAST), ([2], SLOW))
    train(*old.values())
    run, model = saved(tmp_path, **old), layers(1)

    def restore(optimizer):
        run.restore({"model": model, "scheduler": (scheduler := SCHEDULERS["cosine"](optimizer))})
        return scheduler.last_epoch, scheduler.base_lrs

    assert restore(optim.AdamW(grouped(model, *LAYOUTS["swapped"]))) == (3, [0.01, 0.1])
    assert restore(optim.SGD(grouped(model, ([0, 1], FAST), ([2], SLOW)))) == (3, [0.1, 0.01])
    with pytest.raises(trainio.DataError, match="saved for 2 parameter groups"):
        restore(optim.SGD(model.parameters()))


def test_settings_that_tell_the_new_groups_apart_stay(tmp_path, caplog):
    old = scheduled(0, SCHEDULERS["cosine"], ([0, 1, 2], FAST | {"eps": 0.5}))
    new = scheduled(1, SCHEDULERS["cosine"], ([0], FAST), ([1, 2], FAST | {"weight_decay": 0}))
    train(*old.values())
    saved(tmp_path, **old).restore(new)
    [rate] = old["scheduler"].get_last_lr()
    found = [(it["lr"], it["eps"], it["weight_decay"]) for it in new["optimizer"].param_groups]
    assert found == [(rate, 0.5, 0.3), (rate, 0.5, 0)]
    assert "keeps its own weight_decay" in caplog.text


class Refusing:
    def state_dict(self):
        return {"position": 0}

    def load_state_dict(self, _):
        raise trainio.DataError("another batch size")


def with_optimizer(make):
    return lambda state: {"optimizer": make(state["model"])}


MISFITS = {
    "from `AdamW`, and is now `SGD`": with_optimizer(lambda it: optim.SGD(it.parameters())),
    "none of those is among": with_optimizer(lambda it: optim.AdamW(it[2].parameters())),
    "are in no module": with_optimizer(lambda _: optim.AdamW(layers(5).parameters())),
    "no schedule for group 1": lambda _: scheduled(
        1, SCHEDULERS["cosine"], ([0], FAST), ([1], SLOW)
    ),
    "another batch size": lambda _: {"loader": Refusing()},
}


@pytest.mark.parametrize("cause", MISFITS)
def test_what_does_not_fit_is_refused_and_changes_nothing(tmp_path, cause):
    old, new = (scheduled(seed, SCHEDULERS["cosine"], ([0, 1], FAST)) for seed in (0, 1))
    train(*old.values())
    run = saved(tmp_path, **old, loader=Refusing())
    new |= MISFITS[cause](new)
    before = frozen({name: it.state_dict() for name, it in new.items()})
    with pytest.raises(trainio.DataError, match=cause):
        run.restore(new)
    assert frozen({name: it.state_dict() for name, it in new.items()}) == before


def test_a_resized_parameter_starts_afresh_only_on_request(trained):
    (run, expected), model = trained, layers(1)
    model[2] = nn.Linear(3, 4)
    state = {"model": model, "optimizer": optim.AdamW(model.parameters())}
    with pytest.raises(trainio.DataError, match="mismatched"):
        run.restore(state)
    run.restore(state, strict=False)
    assert moments(*state.values()) == {k: it for k, it in expected.items() if k[0] != "2"}


def test_one_history_for_all_parameters_cannot_be_reordered(tmp_path):
    model = layers()
    run = saved(tmp_path, model=model, optimizer=optim.LBFGS(model.parameters()))
    with pytest.raises(trainio.DataError, match="same order"):
        run.restore({"model": model, "optimizer": optim.LBFGS(list(model.parameters())[::-1])})


def two_optimizers(seed, first=(0,), second=(1, 2)):
    model = layers(seed)
    optimizers = [optim.Adam(grouped(model, (it, {})), 0.1) for it in (first, second)]
    schedulers = tuple(schedules.StepLR(it, 2) for it in optimizers)
    return {"model": model, "optimizers": optimizers, "schedulers": schedulers}


def train_both(state):
    train(state["model"], *state["optimizers"], *state["schedulers"])
    return frozen(state["model"].state_dict())


def test_lists_of_optimizers_and_schedulers(tmp_path):
    old, new = two_optimizers(0), two_optimizers(1, second=(2, 1))
    train_both(old)
    run = saved(tmp_path, **old)
    run.restore(new)
    assert train_both(new) == train_both(old)
    misfits = {
        r"was trained by `optimizers\.1`": two_optimizers(1, (0, 1), (2,)),
        "none of those is among": two_optimizers(1, (1, 2), (0,)),
        "has 1 items, and was saved with 2": new | {"optimizers": new["optimizers"][:1]},
        "as the scheduler of": new | {"schedulers": new["schedulers"][::-1]},
    }
    for cause, state in misfits.items():
        with pytest.raises(trainio.DataError, match=cause):
            run.restore(state)


def test_a_dict_of_modules_and_values(tmp_path):
    run = saved(tmp_path, nets={"policy": Net(1), "value": Net(2), "epoch": 3})
    nets = {"value": Net(5), "epoch": 0, "policy": Net(6)}
    run.restore({"nets": nets})
    assert nets["epoch"] == 3 and frozen(nets["value"].state_dict()) == frozen(Net(2).state_dict())
    run.restore({"nets": (joined := nn.ModuleDict({"policy": Net(7), "value": Net(8)}))})
    assert frozen(joined["policy"].state_dict()) == frozen(Net(1).state_dict())
    with pytest.raises(trainio.DataError, match="has no `critic`"):
        run.restore({"nets": {"critic": Net()}})


def test_torch_reads_an_optimizer_and_trains_on(tmp_path, dcp):
    api = oracle("torch.distributed.checkpoint.state_dict")
    old, new = Net(1), Net(2)
    before, after = optim.AdamW(old.parameters(), 0.3), optim.AdamW(new.parameters())
    old(torch.arange(4)).backward()
    before.step()
    run = saved(tmp_path, model=torch.compile(old, backend="eager"), optimizer=before)
    state = {"optimizer": api.get_optimizer_state_dict(new, after)}
    dcp.load(state, checkpoint_id=run.path(1))
    api.set_optimizer_state_dict(new, after, optim_state_dict=state["optimizer"])
    assert moments(new, after) == moments(old, before) and after.param_groups[0]["lr"] == 0.3


def test_torch_reads_a_list_of_optimizers_apart_and_joined(tmp_path, dcp):
    get = oracle("torch.distributed.checkpoint.state_dict").get_optimizer_state_dict
    train_both(old := two_optimizers(0))
    step = saved(tmp_path, **old).path(1)
    for form in (get, lambda model, optimizers: [get(model, it) for it in optimizers]):
        new = two_optimizers(1)
        state = {"optimizers": form(new["model"], new["optimizers"])}
        dcp.load(state, checkpoint_id=step)
        assert frozen(state["optimizers"]) == frozen(form(old["model"], old["optimizers"]))


def test_an_optimizer_of_the_first_release_is_matched_by_position(tmp_path):
    fixture = Path(__file__).parents[1] / "compatibility/fixtures/0.1.0/run"
    shutil.copytree(fixture, tmp_path, dirs_exist_ok=True)
    assert json.loads(next(tmp_path.glob("*/trainio.json")).read_text())["version"] == 1
    stored = checkpoint.open(tmp_path, select="optimizer").load()["state"]
    parameters = [nn.Parameter(torch.zeros_like(it["exp_avg"])) for it in stored.values()]
    checkpoint.Run(tmp_path).restore({"optimizer": (optimizer := optim.AdamW(parameters))})
    assert frozen(optimizer.state_dict()["state"]) == frozen(stored)
    with pytest.raises(trainio.DataError, match="groups of"):
        checkpoint.Run(tmp_path).restore({"optimizer": optim.AdamW(parameters[1:])})


def untied(model):
    model.head.weight = copy.deepcopy(model.head.weight)
    return model


def test_a_broken_tie_is_refused(tmp_path, caplog):
    run, model = saved(tmp_path, model=Net(1)), untied(Net(2))
    with pytest.raises(trainio.DataError, match=r"`model\.head\.weight` was saved tied"):
        run.restore({"model": model})
    assert frozen(model.state_dict()) == frozen(Net(2).state_dict())
    run.restore({"model": model}, strict=False)
    assert frozen(model.state_dict()) == frozen(Net(1).state_dict()) and "tied" in caplog.text
    with torch.device("meta"):
        model = Net(3)
    run.restore({"model": model})
    assert model.head.weight is model.embed.weight and not model.head.weight.is_meta


def test_ties_between_the_parts_of_a_state(tmp_path):
    def parts(model):
        return {"embed": model.embed, "heads": [model.head]}

    for name, (old, new) in {"a": (Net(1), untied(Net(2))), "b": (Net(1), Net(2))}.items():
        if name == "b":
            untied(old).head.weight.data += 1
        with pytest.raises(trainio.DataError, match=r"heads\.0\.weight.* tied to `embed\.weight`"):
            saved(tmp_path / name, **parts(old)).restore(parts(new))
    shared = torch.ones(2)
    state = {"a": {}, "b": None}
    saved(tmp_path / "c", a={"x": shared, "y": shared}, b=[shared]).restore(state)
    assert state["a"]["x"] is state["a"]["y"] is state["b"][0]


def test_parameters_with_no_names_cannot_be_regrouped(tmp_path):
    old, new = layers(), layers(1)
    train(old, before := optim.Adam(old.parameters()))
    after = optim.Adam(grouped(new, ([2], {}), ([0, 1], {})))
    with pytest.raises(trainio.DataError, match=r"groups of \[6\].*now has \[2, 4\]"):
        saved(tmp_path, optimizer=before).restore({"optimizer": after})


@pytest.mark.filterwarnings("ignore:.*duplicate parameters")
@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1], [1, 0]])
def test_a_tied_parameter_that_a_group_lists_twice(tmp_path, order, caplog):
    old, new = layers(), layers(1)
    for model in (old, new):
        model[2] = model[0]
    train(old, before := optim.Adam(grouped(old, ([0, 1, 2], {}))))
    after = optim.Adam(grouped(new, (order, {})))
    saved(tmp_path, model=old, optimizer=before).restore({"model": new, "optimizer": after})
    assert moments(new, after) == moments(old, before) and not caplog.text


def test_a_list_of_parameters_is_filled_in_place(tmp_path):
    old, new = layers(), layers(1)
    train(old, before := optim.Adam(old.parameters()))
    after = optim.Adam(grouped(new, ([2, 1, 0], {})))
    run = saved(tmp_path, weights=list(old.parameters()), optimizer=before)
    run.restore({"weights": list(new.parameters()), "optimizer": after})
    assert frozen(new.state_dict()) == frozen(old.state_dict())
    assert moments(new, after) == moments(old, before)


@pytest.mark.parametrize("hold", [list, tuple, lambda it: {"all": tuple(it)}])
@pytest.mark.parametrize("make", [nn.Parameter, torch.Tensor.requires_grad_])
def test_whatever_an_optimizer_may_train_is_filled_in_place(tmp_path, hold, make):
    old, new = ([make(torch.randn(3)) for _ in range(2)] for _ in range(2))
    run = saved(tmp_path, weights=hold(old))
    run.restore({"weights": hold(new)})
    assert all(map(torch.equal, old, new))
    with pytest.raises(trainio.DataError, match="has 3 items"):
        run.restore({"weights": hold([*new, make(torch.randn(3))])})


def test_torchs_dict_of_an_optimizer_is_restored_by_name(tmp_path):
    old, new = layers(), layers(1)
    train(old, before := optim.Adam(old.parameters()))
    named = oracle("torch.distributed.checkpoint.state_dict").get_optimizer_state_dict(old, before)
    run = saved(tmp_path, model=old, optimizer=named)
    after = optim.Adam(grouped(new, ([2, 1, 0], {})))
    run.restore({"model": new, "optimizer": after})
    assert moments(new, after) == moments(old, before)
    with pytest.raises(trainio.DataError, match="other parameters"):
        run.restore({"model": new, "optimizer": optim.Adam(new[0].parameters())})


class Container(optim.Optimizer):
    def __init__(self, model):
        super().__init__(model.parameters(), {})
        self.inner = optim.Adam(model.parameters())

    def state_dict(self):
        return {"inner": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["inner"])


def test_an_optimizer_with_its_own_form_of_state(tmp_path):
    old, new = layers(), layers(1)
    before, after = Container(old), Container(new)
    train(old, before.inner)
    saved(tmp_path, model=old, optimizer=before).restore({"model": new, "optimizer": after})
    assert moments(new, after.inner) == moments(old, before.inner)


def test_an_optimizer_with_its_own_form_cannot_be_reordered(tmp_path):
    old, new = layers(), layers(1)
    run = saved(tmp_path, model=old, optimizer=Container(old))
    with pytest.raises(trainio.DataError, match="would give the state"):
        run.restore({"model": new, "optimizer": Container(new[::-1])})


def test_a_fresh_weight_is_not_taken_for_a_frozen_one(tmp_path):
    def make():
        model = nn.Sequential(nn.RMSNorm(3).requires_grad_(False), nn.RMSNorm(3), nn.Linear(3, 2))
        return model, optim.Adam(model[1:].parameters())

    old, before = make()
    train(old, before)
    with pytest.raises(trainio.DataError, match="in no module"):
        saved(tmp_path, model=old, optimizer=before).restore({"optimizer": make()[1]})


def test_a_scheduler_inside_another_object_cannot_be_regrouped(tmp_path):
    class Schedulers:
        def __init__(self, optimizer):
            inner = schedules.LambdaLR(optimizer, lambda step: 0.5**step)
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    def make(*groups):
        model = layers()
        optimizer = optim.Adam(grouped(model, *groups))
        return {"model": model, "optimizer": optimizer, "schedulers": Schedulers(optimizer)}

    fast, slow = ([0], {"lr": 0.1}), ([1, 2], {"lr": 0.01})
    run = saved(tmp_path, **make(fast, slow))
    assert run.restore(make(fast, slow)) == 1
    with pytest.raises(trainio.DataError, match="holds a scheduler"):
        run.restore(make(slow, fast))


def test_lowered_rates_are_continued_after_a_regrouping(tmp_path):
    old, new = layers(), layers(1)
    before = optim.Adam(grouped(old, ([0, 1], {"lr": 0.1}), ([2], {"lr": 0.01})))
    for group in before.param_groups:
        group["lr"] *= 0.1
    after = optim.Adam(grouped(new, ([0], {"lr": 0.1}), ([1, 2], {"lr": 0.01})))
    saved(tmp_path, model=old, optimizer=before).restore({"model": new, "optimizer": after})
    assert [it["lr"] for it in after.param_groups] == pytest.approx([0.01, 0.001])


def test_a_parameter_cannot_join_a_group_that_keeps_more_state(tmp_path):
    old, new = layers(), layers(1)
    train(old, before := optim.Adam(grouped(old, ([0], {"amsgrad": True}), ([1, 2], {}))))
    after = optim.Adam(grouped(new, ([0, 1], {"amsgrad": True}), ([2], {})))
    with pytest.raises(trainio.DataError, match="has `amsgrad`"):
        saved(tmp_path, model=old, optimizer=before).restore({"model": new, "optimizer": after})


def test_a_wrapper_of_an_optimizer_needs_the_saved_order(tmp_path):
    class Wrapper:
        def __init__(self, model, order):
            self.optimizer = inner = optim.Adam(grouped(model, (order, {})))
            self.state_dict, self.load_state_dict = inner.state_dict, inner.load_state_dict

    old, new = layers(), layers(1)
    train(old, (before := Wrapper(old, [0, 1, 2])).optimizer)
    run = saved(tmp_path, model=old, wrapper=before)
    with pytest.raises(trainio.DataError, match=r"`model.0.weight` to `model.2.weight`"):
        run.restore({"model": new, "wrapper": Wrapper(new, [2, 1, 0])})
    run.restore({"model": new, "wrapper": (after := Wrapper(new, [0, 1, 2]))})
    assert moments(new, after.optimizer) == moments(old, before.optimizer)


def test_an_object_that_holds_the_model_finds_it_restored(tmp_path):
    class Reference:
        def __init__(self, model):
            self.model = model

        def state_dict(self):
            return {"step": 1}

        def load_state_dict(self, _):
            self.weights = frozen(self.model.state_dict())

    old, new = layers(), layers(1)
    run = saved(tmp_path, reference=Reference(old), model=old)
    run.restore({"reference": (reference := Reference(new)), "model": new})
    assert reference.weights == frozen(old.state_dict())


def test_saving_again_drops_no_member_of_a_dict(tmp_path):
    models = {"generator": layers(), "critic": layers(1)}
    fewer = {"models": {"generator": models["generator"]}}
    with checkpoint.Run(tmp_path) as run:
        run.save(1, {"models": models})
        with pytest.raises(trainio.UsageError, match=r"drop its `models.critic`"):
            run.save(1, fewer)
    with checkpoint.Run(tmp_path) as run, pytest.raises(trainio.UsageError, match="critic"):
        run.save(run.restore(fewer), fewer)


def test_a_tuple_with_a_gap(tmp_path):
    old, new = layers(), layers(1)
    saved(tmp_path, models=(old, None)).restore({"models": (new, None)})
    assert frozen(new.state_dict()) == frozen(old.state_dict())


def test_a_tuple_of_parameters_and_plain_values_keeps_its_parameters(tmp_path):
    def state(value):
        flat, nested = (nn.Parameter(torch.full([2], float(value))) for _ in range(2))
        return {"flat": (flat, value), "nested": ((nested, value),)}

    run, live = saved(tmp_path, **state(3)), state(0)
    parameters = live["flat"][0], live["nested"][0][0]
    with pytest.raises(trainio.DataError, match="`flat` has 3 items, and was saved with 2"):
        run.restore({"flat": (parameters[0], 0, 0)})
    run.restore(live)
    for parameter, (restored, plain) in zip(
        parameters, [live["flat"], *live["nested"]], strict=True
    ):
        assert restored is parameter
        assert (parameter.tolist(), plain) == ([3.0, 3.0], 3)


def test_a_named_tuple_keeps_its_type_and_one_that_cannot_be_replaced_is_refused(tmp_path):
    scaled = collections.namedtuple("scaled", "weight scale")
    pairs = [(nn.Parameter(torch.full([2], float(value))), value) for value in (3, 0)]
    run = saved(tmp_path, pair=pairs[0], beside=(layers(), pairs[0]))
    live = {"pair": scaled(*pairs[1])}
    run.restore(live)
    assert (live["pair"].weight is pairs[1][0], live["pair"].scale) == (True, 3)
    with pytest.raises(trainio.UsageError, match=r"`beside\.1` holds a plain value"):
        run.restore({"beside": (layers(), pairs[1])})
