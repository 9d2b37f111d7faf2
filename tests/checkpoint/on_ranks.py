"""Runs under DDP and FSDP2 on gloo. Each scenario prints its name when its checks have held."""

import logging
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import trainio
from support.checkpoints import Net, frozen, nn, torch
from support.ranks import run_ranks
from trainio import checkpoint
from trainio.compat import megatts


def whole(tree):
    if isinstance(tree, dict):
        return {key: whole(value) for key, value in tree.items()}
    return tree.full_tensor() if isinstance(tree, DTensor) else tree


def train(folder, wrap, num_steps, seed):
    model = wrap(Net(seed))
    torch.manual_seed(seed + distributed.get_rank())
    state = {"model": model, "optimizer": (optimizer := torch.optim.Adam(model.parameters(), 0.1))}
    with checkpoint.Run(folder) as run:
        for step in range((run.restore(state) or 0) + 1, num_steps + 1):
            model(torch.randint(7, [6])).backward()
            optimizer.step()
            optimizer.zero_grad()
            run.save(step, state)
    return frozen(whole({name: thing.state_dict() for name, thing in state.items()}))


def ddp(model):
    return nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)


def fsdp(model, shape=None):
    shape = shape or (distributed.get_world_size(),)
    return fully_shard(
        model, mesh=init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
    )


def resumes_exactly(folder, wrap):
    run_ranks(2, train, folder / "broken", wrap, 2, 0)
    unbroken = run_ranks(2, train, folder / "unbroken", wrap, 4, 0)
    assert run_ranks(2, train, folder / "broken", wrap, 4, 1) == unbroken
    # Each rank has its own statistics and its own random numbers.
    means = [
        result["model"][next(k for k in result["model"] if "_mean" in k)] for result in unbroken
    ]
    assert means[0] != means[1]
    return unbroken[0]


def ddp_resumes_and_writes_each_tensor_once(folder):
    expected = resumes_exactly(folder, ddp)
    step = folder / "unbroken/step-000000004"
    places = dcp.FileSystemReader(step).read_metadata().storage_data
    files = [it.relative_path for key, it in places.items() if key.fqn.startswith("model.")]
    assert len(files) == 12 and set(files) == {"__0_0.distcp", "__1_0.distcp"}
    own = {key.fqn for key in places if key.fqn.startswith("trainio_rank_1.buffers.")}
    assert {name.rpartition(".")[2] for name in own} == {"running_mean", "running_var"}
    checkpoint.load_into(model := Net(5), step, select="model")
    assert frozen(model.state_dict(prefix="module.")) == expected["model"]
    assert checkpoint.inspect(step).tensors[11]["tied_to"] == "model.embed.weight"


def fsdp_resumes_and_restores_on_other_ranks(folder):
    expected = resumes_exactly(folder, fsdp)
    for size, wrap in ((3, fsdp), (1, lambda it: it), (4, lambda it: fsdp(it, (2, 2)))):
        assert run_ranks(size, train, folder / "unbroken", wrap, 4, 7)[0] == expected
    # Five rows on four ranks leave one with nothing, and a 2 x 2 mesh has replicas.
    for name, wrap in {"four": fsdp, "hybrid": lambda it: fsdp(it, (2, 2))}.items():
        expected = run_ranks(4, train, folder / name, wrap, 1, 0)[0]
        assert run_ranks(2, train, folder / name, fsdp, 1, 3)[0] == expected
        state = {"model": Net(9).state_dict()}
        dcp.load(state, checkpoint_id=folder / name / "step-000000001")
        assert frozen(state["model"]) == expected["model"]


def torchs_own_shards_are_read(folder):
    grid = torch.arange(35.0).reshape(5, 7)
    layouts = {"both": [Shard(0), Shard(1)], "columns": [Replicate(), Shard(1)]}

    def save():
        mesh = init_device_mesh("cpu", (2, 2))
        state = {name: distribute_tensor(grid, mesh, it) for name, it in layouts.items()}
        dcp.save(state, checkpoint_id=folder / "together")
        dcp.save(state, checkpoint_id=folder / "apart", use_collectives=False)
        return "saved"

    assert run_ranks(4, save) == ["saved"] * 4
    for name in ("together", "apart"):
        assert frozen(checkpoint.open(folder / name).load()) == frozen(dict.fromkeys(layouts, grid))


def ranks_that_differ_are_refused_together(folder):
    def attempt():
        rank, run = distributed.get_rank(), checkpoint.Run(folder, per_rank=["sampler"])
        cases = [
            (0, {"model": Net(rank)}, "differs between ranks 0 and 1"),
            (0, {"config": {"lr": rank}}, r"`config\.lr` differs"),
            (0, {f"count{rank}": 1}, "do not save the same names"),
            (rank, {}, "different steps"),
            (0, {"odd": Path() if rank else 1}, "pathlib"),
        ]
        for step, state, cause in cases:
            with pytest.raises(trainio.TrainioError, match=cause):
                run.save(step, state)
        run.save(1, {"model": Net(), "sampler": {"seen": [torch.ones(rank + 1)] * (rank + 1)}})
        run.wait()

        for victim in (0, 1):
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6 if rank == victim else -1, limits[1]))
            run.save(2, {"sampler": {"large": torch.ones(10**6)}})
            with pytest.raises(trainio.StorageError):
                run.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        sampler = {}
        assert run.restore({"sampler": sampler}) == 1
        return [len(it) for it in sampler["seen"]]

    assert run_ranks(2, attempt) == [[1], [2, 2]]
    assert [entry.name for entry in folder.iterdir()] == ["step-000000001"]
    with pytest.raises(trainio.DataError, match="kept per rank"):
        checkpoint.Run(folder).restore({"sampler": {}})


def optimizers_follow_names_between_wrappers(folder):
    def make(wrap, seed, order):
        model = wrap(Net(seed))
        parameters = list(model.parameters())[::order]
        kinds = [[it for it in parameters if (it.ndim == 2) == is_matrix] for is_matrix in (1, 0)]
        optimizers = [torch.optim.Adam(kinds[0], 0.1), torch.optim.SGD(kinds[1], 0.1, 0.9)]
        return model, optimizers

    def moments(model, optimizers):
        return frozen(whole(get_optimizer_state_dict(model, optimizers)["state"]))

    def save():
        model, optimizers = make(fsdp, 0, 1)
        model(torch.arange(6)).backward()
        for optimizer in optimizers:
            optimizer.step()
        with checkpoint.Run(folder) as run:
            run.save(1, {"models": {"policy": model}, "optimizers": optimizers})
            run.add_metrics(1, {"loss": distributed.get_rank()})
            assert run.metrics(1) == {"loss": 0}
        return moments(model, optimizers)

    def restore(wrap):
        model, optimizers = make(wrap, 1, -1)
        checkpoint.Run(folder).restore({"models": {"policy": model}, "optimizers": optimizers})
        return moments(model, optimizers)

    def read_with_torch():
        state = {"optimizers": get_optimizer_state_dict(*make(fsdp, 2, 1))}
        dcp.load(state, checkpoint_id=folder / "step-000000001")
        return frozen(whole(state["optimizers"]["state"]))

    expected = run_ranks(2, save)[0]
    assert len(expected) == 8
    assert run_ranks(3, restore, fsdp) == [expected] * 3
    assert run_ranks(2, restore, ddp) == run_ranks(2, read_with_torch) == [expected] * 2


def a_refusal_on_one_rank_changes_no_model(folder):
    class Picky:
        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            if distributed.get_rank() == 1:
                raise trainio.DataError("not my position")

    def work():
        with checkpoint.Run(folder) as run:
            run.save(1, {"model": Net(1), "loader": Picky()})
        with pytest.raises(trainio.DataError, match="not my position"):
            run.restore({"model": (model := Net(2)), "loader": Picky()})
        return frozen(model.state_dict()) == frozen(Net(2).state_dict())

    assert run_ranks(2, work) == [True, True]


def some_ranks_act_alone(folder):
    def work():
        rank, groups = distributed.get_rank(), [distributed.new_group([it]) for it in (0, 1)]
        for name, options in {"group": {"group": groups[rank]}, "alone": {"alone": True}}.items():
            with checkpoint.Run(folder / f"{name}{rank}", **options) as run:
                run.save(rank, {"model": Net(rank)})
        if rank == 0:
            return "no barrier"
        with megatts.dist_load(run.path(1)) as local:
            assert local.startswith("/dev/shm/")
            loaded = megatts.torch_load_dist(local)
        return frozen(loaded["model"]) == frozen(Net(1).state_dict())

    assert run_ranks(2, work) == ["no barrier", True]


def each_rank_keeps_its_own_dict_of_generators(folder):
    def work():
        old, new = torch.Generator().manual_seed(distributed.get_rank()), torch.Generator()
        with checkpoint.Run(folder) as run:
            run.save(1, {"generators": {"noise": old}})
            run.restore({"generators": {"noise": new}})
        return new.initial_seed()

    assert run_ranks(2, work) == [0, 1]


class Stage(nn.ModuleDict):
    """Some of four layers, under the names that they have in the whole model."""

    def __init__(self, layers, seed=0):
        super().__init__()
        for at in layers:
            torch.manual_seed(seed + at)
            self[f"layer{at}"] = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


def training_of(stage, num_steps=0):
    groups = [{"params": [it for it in stage.parameters() if it.ndim == n]} for n in (1, 2)]
    optimizer = torch.optim.AdamW([groups[0] | {"weight_decay": 0.0}, groups[1]], 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(num_steps):
        sum(layer(torch.eye(3)).pow(3).sum() for layer in stage.values()).backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return {"model": stage, "optimizer": optimizer, "scheduler": scheduler}


def by_name(state):
    moments = {n: state["optimizer"].state[it] for n, it in state["model"].named_parameters()}
    return frozen([state["model"].state_dict(), moments, state["scheduler"].state_dict()])


def pipeline_stages_save_one_step_and_restore_in_another_split(folder):
    def save():
        # Two stages, each on two ranks.
        first = distributed.get_rank() // 2 * 2
        with checkpoint.Run(folder) as run:
            run.save(1, training_of(Stage([first, first + 1]), 2))

    def restore(*splits):
        layers, warned = splits[distributed.get_rank()], []
        logging.getLogger("trainio").addFilter(warned.append)
        state = training_of(Stage(layers, seed=9))
        try:
            checkpoint.Run(folder).restore(state)
        except trainio.DataError as error:
            return str(error)
        return not warned and by_name(state) == by_name(training_of(Stage(layers), 2))

    assert run_ranks(4, save) == [None] * 4
    assert run_ranks(2, restore, [3], [0, 1, 2]) == [True, True]
    assert run_ranks(1, restore, range(4)) == [True]
    assert all("layer1" in refusal for refusal in run_ranks(2, restore, [0], [2, 3]))
    names = Stage(range(4)).state_dict()
    assert list(checkpoint.open(folder, select="model")) == list(names)


def stages_may_have_their_own_entries_and_buffers(folder):
    def work():
        rank, run = distributed.get_rank(), checkpoint.Run(folder)
        stage = min(rank, 1)

        def state_of(seed, num_steps):
            state = training_of(Stage([0], seed + stage), num_steps)
            return {f"{name}{stage}": state[name] for name in ("model", "optimizer")}

        old, new = state_of(0, 1), state_of(5, 0)
        old[f"model{stage}"]["layer0"][1].running_mean.fill_(rank)
        run.save(1, old)
        run.restore(new)
        run.save(1, new)
        run.wait()
        with pytest.raises(trainio.DataError, match="give their layers different names"):
            run.save(2, {"model": Stage([0], seed=rank)})
        lopsided = training_of(Stage([rank]))
        if rank:
            lopsided["optimizer"].param_groups.pop()
        with pytest.raises(trainio.DataError, match="1 groups on one rank and 2 on another"):
            run.save(2, lopsided)
        return [frozen(old[it].state_dict()) == frozen(new[it].state_dict()) for it in old]

    assert run_ranks(3, work) == [[True, True]] * 3


def stages_may_have_lists_and_their_own_schedulers(folder):
    def with_lists(stage, num_steps):
        by_ndim = [[it for it in stage.parameters() if it.ndim == n] for n in (1, 2)]
        optimizers = [torch.optim.AdamW(by_ndim[0]), torch.optim.SGD(by_ndim[1], momentum=0.9)]
        for optimizer in optimizers * num_steps:
            sum(layer(torch.eye(3)).pow(3).sum() for layer in stage.values()).backward()
            optimizer.step()
        return {"model": stage, "optimizers": optimizers}

    def work():
        rank = distributed.get_rank()

        def states(seed, num_steps):
            apart = training_of(Stage([rank], seed), num_steps * (rank + 1))
            apart[f"optimizer{rank}"] = apart.pop("optimizer")
            return [
                with_lists(Stage([rank], seed), num_steps),
                # The first stage's optimizers have no state yet.
                with_lists(Stage([rank], seed), num_steps * rank),
                {"model": [Stage([at], seed) for at in [[0], [1, 2]][rank]]},
                apart,
            ]

        def content(state):
            parts = [it if isinstance(it, list) else [it] for it in state.values()]
            return frozen([it.state_dict() for part in parts for it in part])

        equal = []
        for at, (old, new) in enumerate(zip(states(0, 1), states(9, 0), strict=True)):
            with checkpoint.Run(f"{folder}/{at}", per_rank=["scheduler"]) as run:
                run.save(1, old)
                run.restore(new)
            equal.append(content(old) == content(new))
        return equal

    assert run_ranks(2, work) == [[True] * 4] * 2


SCENARIOS = [
    stages_may_have_lists_and_their_own_schedulers,
    pipeline_stages_save_one_step_and_restore_in_another_split,
    stages_may_have_their_own_entries_and_buffers,
    each_rank_keeps_its_own_dict_of_generators,
    some_ranks_act_alone,
    ddp_resumes_and_writes_each_tensor_once,
    fsdp_resumes_and_restores_on_other_ranks,
    torchs_own_shards_are_read,
    optimizers_follow_names_between_wrappers,
    a_refusal_on_one_rank_changes_no_model,
    ranks_that_differ_are_refused_together,
]

if __name__ == "__main__":
    # Optimizers import this at their first use, which would be once in every forked rank.
    import torch._dynamo

    for scenario in SCENARIOS:
        scenario(Path(sys.argv[1], scenario.__name__))
        print(scenario.__name__)
