# Sourced by the other scripts: builds Python environments, and keeps them between runs.

cd "$(dirname "${BASH_SOURCE[0]}")/.."
export UV_SYSTEM_CERTS=1 UV_PYTHON_DOWNLOADS=never
# Many tests start a process that imports torch, which takes far longer without cached bytecode.
unset PYTHONDONTWRITEBYTECODE
MAIN_PYTHONS=(3.11 3.12 3.13)

# The path of the first of the Python VERSIONs that is on PATH or in pyenv.
find_python() {
    local version candidate
    for version in "$@"; do
        for candidate in "python$version" python3 \
            "${PYENV_ROOT:-$HOME/.pyenv}/versions/$version".*/bin/python; do
            "$candidate" -c "import sys; assert sys.version.startswith('$version.')
print(sys.executable)" 2>/dev/null && return
        done
    done
    echo "error: Python $1 is needed, and is neither on PATH nor in pyenv" >&2
    return 1
}

# Makes FOLDER an environment that holds requirements/NAME.txt, on one of the Python VERSIONs.
make_environment() {
    local folder=$1 name=$2 python
    python=$(find_python "${@:3}")
    if [ ! -x .venvs/uv/bin/uv ]; then
        "$python" -m venv .venvs/uv
        .venvs/uv/bin/pip install --quiet uv==0.13.15
    fi
    [ -x "$folder/bin/python" ] || .venvs/uv/bin/uv venv --quiet --python "$python" "$folder"
    local install=(.venvs/uv/bin/uv pip install --quiet --python "$folder/bin/python")
    "${install[@]}" --requirement "requirements/$name.txt"
    if [ -f "requirements/$name-no-deps.txt" ]; then
        "${install[@]}" --no-deps --requirement "requirements/$name-no-deps.txt"
    fi
}

# Makes and activates .venv, the environment of the tests and benchmarks.
activate_main_environment() {
    make_environment .venv test "${MAIN_PYTHONS[@]}"
    export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PWD/.venvs/uv/bin:$PATH
    # With these two, cargo and maturin share one build of PyO3.
    export PYO3_PYTHON=$VIRTUAL_ENV/bin/python PYO3_BUILD_EXTENSION_MODULE=1
}
