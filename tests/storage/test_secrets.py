"""Workers get credentials. Strings and saved files do not."""

# ruff: noqa: PTH118

import base64
import copy
import io
import json
import multiprocessing
import os
import pickle
import re
import subprocess
import sys
from multiprocessing.reduction import ForkingPickler

import pytest

import trainio
from support import oracle
from support.runs import gpt, numbered_corpus, write_packs
from trainio import storage
from trainio.backend import LocalBackend, resolve_backend

SECRET = "made-up-secret"


def holds(data, secret=SECRET):
    """Whether the secret is in `data`, plainly or in base64 at any offset."""
    data = data.encode() if isinstance(data, str) else data
    words = [word[start:] for word in re.findall(rb"[\w-]{16,}", data) for start in range(4)]
    decoded = [base64.urlsafe_b64decode(word[: len(word) // 4 * 4] + b"==") for word in words]
    return any(secret[:-2].encode() in it for it in [data, *decoded])


def saved_forms(value):
    torch, buffer = oracle("torch"), io.BytesIO()
    torch.save(value, buffer)
    picklers = [pickle, oracle("dill"), oracle("ray").cloudpickle]
    return [buffer.getvalue(), pickle.dumps(value, 0), *(it.dumps(value) for it in picklers)]


@pytest.fixture
def data(bucket, root, tmp_path):
    numbered_corpus(tmp_path)
    write_packs(tmp_path / "packs.parquet", 8)
    bucket.put_folder("data", tmp_path)
    return root / "data"


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("s3://bucket/a", {"key": "id", "secret": SECRET}),
        ("s3://bucket/a", {"key": "id", "secret": "other", "token": SECRET}),
        ("s3://bucket/a", {"anon": True, "sse_customer_key_base64": SECRET}),
        ("s3://bucket/a", {"anon": True, "proxy_url": f"http://me:{SECRET}@proxy.test"}),
        ("s3://bucket/a", {"endpoint": f"http://me:{SECRET}@store.test"}),
        ("s3://bucket/a", {"container_authorization_token": SECRET}),
        ("gs://bucket/a", {"token": {"private_key": SECRET}}),
        ("gs://bucket/a", {"service_account": json.dumps({"private_key": SECRET})}),
        ("az://bucket/a", {"connection_string": f"AccountName=a;AccountKey={SECRET}"}),
        ("az://bucket/a", {"sas_token": f"sig={SECRET}"}),
        ("az://bucket/a", {"client_secret": SECRET}),
        ("https://host.test/a", {"headers": {"x-pass": SECRET}}),
        (f"https://me:{SECRET}@host.test/a", {}),
        (f"https://{SECRET}@host.test/a", {}),
        (f"https://host.test/a?sig={SECRET}", {}),
    ],
)
def test_no_string_or_pickle_of_a_path_holds_a_secret(url, options):
    path = storage.Path(url, options)
    name, backend = os.fspath(path), LocalBackend(credentials={"defaults": options})
    texts = [os.path.join(path, "b"), name + "", json.dumps(name), os.fsencode(path), repr(path)]
    assert not any(map(holds, [*texts, *saved_forms([path, path.parent / "b", name, backend])]))
    assert pickle.loads(pickle.dumps(path)) == copy.deepcopy(path) == path
    assert storage.Path(os.path.join(path, "b")) == path / "b"
    assert pickle.loads(pickle.dumps(backend)).storage.cache.path(url) == path
    assert holds(bytes(ForkingPickler.dumps(path)))


def test_no_saved_dataset_loader_or_data_module_holds_a_secret(bucket, data, tmp_path):
    lightning = oracle("lightning")
    from trainio.lightning import GPTPreTrainingDataModule, PackedFineTuningDataModule

    dataset, packs = gpt(data / "web"), trainio.PackedDataset(data / "packs.parquet")
    loader = trainio.Loader(dataset, micro_batch_size=1)
    modules = [
        GPTPreTrainingDataModule([data / "web"], seq_length=8),
        PackedFineTuningDataModule(data / "packs.parquet"),
    ]
    everything = [dataset, packs, loader, loader.state_dict(), trainio.TokenFile(data / "web")]
    lightning.pytorch.core.saving.save_hparams_to_yaml(tmp_path / "a.yaml", {"paths": [data]})
    for saved in [*saved_forms([*everything, *modules]), (tmp_path / "a.yaml").read_bytes()]:
        assert not holds(saved, bucket.server.secret) and not holds(saved, bucket.server.key)
    assert next(iter(pickle.loads(pickle.dumps(loader))))["tokens"].shape == (1, 8)


def test_nor_does_one_that_was_given_a_url_with_a_password(web, tmp_path):
    oracle("lightning")
    from trainio.lightning import GPTPreTrainingDataModule, PackedFineTuningDataModule

    numbered_corpus(tmp_path)
    write_packs(tmp_path / "packs.parquet", 8)
    for file in tmp_path.iterdir():
        web.add(f"/{file.name}", file.read_bytes())
    folder = web.endpoint.replace("//", f"//me:{SECRET}@")
    corpus, packs = f"{folder}/web", f"{folder}/packs.parquet"
    everything = [gpt(corpus), trainio.TokenFile(corpus), trainio.PackedDataset(packs)]
    everything += [
        GPTPreTrainingDataModule([corpus], seq_length=8),
        PackedFineTuningDataModule(packs),
    ]
    assert not any(map(holds, saved_forms(everything)))
    assert len(pickle.loads(pickle.dumps(everything))[0]) == len(everything[0])


def test_a_saved_path_needs_its_credentials_again(bucket, data):
    def outcome(code, **variables):
        start = "import pickle, sys; from trainio.storage import Path; saved = sys.stdin.buffer; "
        done = subprocess.run(
            [sys.executable, "-c", f"{start}options = {bucket.options}; {code}"],
            input=pickle.dumps(data / "web.idx") + pickle.dumps(gpt(data / "web")),
            env=os.environ | variables,
            capture_output=True,
        )
        return done.stderr.decode()

    use = "pickle.load(saved).read_bytes(); pickle.load(saved)[0]"
    assert "lacks the credentials" in outcome(use)
    assert "lacks the credentials" in outcome(use, **bucket.env | {"AWS_ACCESS_KEY_ID": "other"})
    assert outcome(use, **bucket.env) == ""
    assert outcome(f"Path('s3://any', options); {use}") == ""
    other = "Path(pickle.load(saved), options | {'access_key_id': 'other'}).read_bytes()"
    assert "InvalidAccessKeyId" in outcome(other)


def test_a_path_that_0_1_0_pickled_opens_and_is_saved_without_its_secret(bucket):
    bucket.put("a", b"a")
    options = {f"aws_{name}": value for name, value in bucket.options.items()}
    spelled = base64.urlsafe_b64encode(json.dumps(options).encode()).decode().rstrip("=")
    old = (
        "ctrainio.storage\nPath\n(ccopy_reg\n_reconstructor\n(ctrainio._values\nPrivateName\n"
        f"c__builtin__\nunicode\nVs3+options={spelled}://{bucket.name}/a\ntRtR."
    )
    path = pickle.loads(old.encode())
    assert path.read_bytes() == b"a"
    assert holds(old, bucket.server.secret) and not holds(pickle.dumps(path), bucket.server.secret)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_pool_gets_credentials(bucket, root, web, method):
    bucket.put("a", b"a")
    joined = os.path.join(root, "a")
    with multiprocessing.get_context(method).Pool(1) as pool:
        assert pool.apply(storage.read_files, ([joined],)) == [b"a"]
        late = storage.Path(web.add(f"/b?sig={method}", b"b"))
        assert pool.apply(storage.Path.read_bytes, (late,)) == b"b"


def test_a_spawned_rank_passes_on_its_own_credentials(bucket, tmp_path):
    bucket.put("a", b"a")
    (tmp_path / "train.py").write_text(f"""
import multiprocessing, os
from trainio import storage

context = multiprocessing.get_context("spawn")

def rank():
    joined = os.path.join(storage.Path({bucket.url!r}, {bucket.options}), "a")
    with context.Pool(1) as pool:
        print(pool.apply(storage.read_files, ([joined],)))

if __name__ == "__main__":
    context.Process(target=rank).start()
""")
    assert subprocess.check_output([sys.executable, tmp_path / "train.py"]) == b"[b'a']\n"


@pytest.mark.full("loader")
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_the_workers_of_a_data_loader_get_credentials(data, method):
    torch = oracle("torch")
    both = [gpt(data / "web", 2), trainio.PackedDataset(data / "packs.parquet")]
    dataset = torch.utils.data.ConcatDataset(both)
    options = {"batch_size": None, "num_workers": 1, "multiprocessing_context": method}
    assert len([*torch.utils.data.DataLoader(dataset, **options)]) == len(dataset)


@pytest.mark.full("backend")
def test_rays_tasks_and_actors_get_credentials_and_save_none(bucket, data, web, ray_cluster):
    ray = oracle("ray")
    resolve_backend({"type": "ray", "address": ray_cluster.address}).initialize()
    argument, captured, held = (storage.Path(web.add(f"/{it}?sig={it}", b"a")) for it in "xyz")

    class Actor:
        def read(self):
            return held.read_bytes()

        def save(self, value):
            return ray.cloudpickle.dumps(value)

    actor = ray.remote(num_cpus=0)(Actor).remote()
    tasks = [
        ray.remote(lambda path: path.read_bytes()).remote(argument),
        ray.remote(lambda: captured.read_bytes()).remote(),
        actor.read.remote(),
    ]
    assert ray.get(tasks) == [b"a"] * 3
    assert ray.get(ray.remote(lambda it: len(it[0]["tokens"])).remote(gpt(data / "web"))) == 8
    assert not holds(ray.get(actor.save.remote(data)), bucket.server.secret)


@pytest.mark.full("backend")
def test_ray_trains_workers_get_credentials(bucket, data, web, ray_cluster):
    backend = resolve_backend({"type": "ray", "address": ray_cluster.address, "num_workers": 1})
    joined = os.path.join(storage.Path(web.add("/a/b?sig=train", b"b")).parent, "b")

    def train(worker, dataset):
        return len(dataset[0]["tokens"]), storage.read_files([joined])

    result = backend.create_trainer(None, None, train_fn=train).train(gpt(data / "web"))
    assert result.values == [(8, [b"b"])]
