"""Runs in Ludwig's environment: trains and predicts with its backend and with ours."""

import logging
import os
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from ludwig.api import LudwigModel
from ludwig.backend import LocalBackend as LudwigsBackend
from PIL import Image

import trainio
from trainio import backend
from trainio.compat.ludwig import LocalBackend

IMAGE = {
    "name": "image",
    "type": "image",
    "preprocessing": {"mode": "eager"},
    "encoder": {"type": "stacked_cnn", "num_conv_layers": 1, "output_size": 4},
}
CATEGORY = {
    "name": "colour",
    "type": "category",
    "encoder": {"type": "onehot"},
    "preprocessing": {"cache_encoder_embeddings": True},
}
calls = Counter()


def count_calls(name):
    real = getattr(backend.Backend, name)

    def counted(*args, **kwargs):
        calls[name] += 1
        return real(*args, **kwargs)

    setattr(backend.Backend, name, counted)


def make_rows(folder):
    draws, rows = np.random.default_rng(0), []
    for number in range(64):
        path = folder / f"{number}.png"
        Image.fromarray(draws.integers(0, 255, (12, 12, 3), np.uint8)).save(path)
        x, colour = draws.random(), "rgb"[number % 3]
        rows.append({"image": str(path), "colour": colour, "x": x, "y": 2 * x + number % 3})
    return pd.DataFrame(rows)


def train_and_predict(backend, rows, batch_size=8):
    config = {
        "input_features": [IMAGE, CATEGORY, {"name": "x", "type": "number"}],
        "output_features": [{"name": "y", "type": "number"}],
        "trainer": {"epochs": 2, "batch_size": batch_size, "eval_batch_size": batch_size},
    }
    model = LudwigModel(config, backend=backend, logging_level=logging.ERROR)
    model.train(dataset=rows.copy(), skip_save_processed_input=True, random_seed=1)
    calls["before predicting"] = calls["read_binary_files"]
    return model, model.predict(dataset=rows.copy())[0]


def main(folder):
    os.chdir(folder)
    rows = make_rows(folder)
    for name in ("read_binary_files", "batch_transform", "tune_batch_size"):
        count_calls(name)

    theirs, expected = train_and_predict(LudwigsBackend(), rows)
    assert not +calls
    ours, predictions = train_and_predict(LocalBackend(), rows)
    assert calls["batch_transform"] and calls["tune_batch_size"], calls
    assert 0 < calls["before predicting"] < calls["read_binary_files"], calls
    assert expected["y_predictions"].nunique() == len(rows)
    pd.testing.assert_frame_equal(predictions, expected, check_exact=True)
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict(), rtol=0, atol=0)

    searches = calls["tune_batch_size"]
    tuned, _ = train_and_predict(LocalBackend(), rows, batch_size="auto")
    assert calls["tune_batch_size"] == 2 * searches + 2, calls
    assert tuned.config_obj.trainer.batch_size in (1, 2, 4, 8)

    column = pd.Series([None, rows["image"][0], "missing.png", np.zeros(3)], [4, 3, 2, 1], name="a")
    size = Path(rows["image"][0]).stat().st_size
    assert LocalBackend(on_error="null").read_binary_files(column, len).to_dict() == {
        4: None,
        3: size,
        2: None,
        1: 3,
    }
    try:
        LocalBackend().read_binary_files(column)
    except trainio.NotFoundError as error:
        print("refused:", error)

    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    assert LocalBackend.shared_instance().get_available_resources().cpus == 1
    assert LocalBackend().max_concurrent_trials({"executor": {}}) == 1
    print("agreed")


main(Path(sys.argv[1]))
