import importlib.util
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import trainio
from support import cli, missing_oracle


def modules_after(code):
    script = f"import sys, trainio; {code}; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


@pytest.mark.parametrize("kind", trainio.errors.TrainioError.__subclasses__())
def test_an_error_has_its_message_and_hint_apart(kind):
    error = pickle.loads(pickle.dumps(kind("it broke", hint="mend it")))
    assert (str(error), error.message) == ("it broke\n\nhint: mend it", "it broke")
    assert (error.hint, kind("it broke").hint) == ("mend it", None)


def test_the_librarys_errors_have_them_too(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        trainio.checkpoint.convert(tmp_path / "absent", tmp_path / "a.pt")
    assert "absent" in caught.value.message and "hint" not in caught.value.message
    assert trainio.errors.StorageError(2, "gone").errno == 2


def test_the_command_starts_without_numpy():
    assert "numpy" not in modules_after("import trainio.__main__")


def test_every_public_name_loads_without_a_framework():
    loaded = modules_after("[getattr(trainio, name) for name in trainio.__all__]")
    assert "trainio._loader" in loaded
    assert not loaded & {"torch", "ray", "transformers", "lightning", "megatron"}


def test_the_extension_leaves_torch_its_static_thread_local_storage():
    """The area is small and fixed, and torch fails to load if others have used it up."""
    torch = importlib.util.find_spec("torch") or missing_oracle("torch is not installed")
    library = Path(torch.origin).parent / "lib" / "libtorch_global_deps.so"
    if not library.exists():
        pytest.skip("this torch does not load that library first")
    modules_after(f"import trainio._native, numpy, ctypes; ctypes.CDLL({str(library)!r})")


def test_the_command_and_the_package_have_one_version():
    assert cli("--version").stdout == f"trainio {trainio.__version__}\n"
