import errno
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from support import TINY, checkpoint_steps, flags, train_tiny, train_until_killed

import shoestring
from shoestring import InputError
from shoestring.store.checkpoints import Checkpoints
from shoestring.utils.hashing import file_sha256

OFTEN = {"checkpoint.every": "2steps"}


def test_state_comes_back_as_it_was():
    tied = torch.randn(3, 4)
    state = {"a": tied, "b": {"tied": tied, "turned": tied.T, "more": [1, 0.1, None, "x"]}}
    checkpoints = Checkpoints(Path("checkpoints"))
    checkpoints.save(7, state | {"updater": {"optimizer": {}, "methods": {}}, "clock": {}})
    loaded = checkpoints.load(7)
    del loaded["updater"], loaded["clock"]
    assert loaded["b"].pop("more") == state["b"].pop("more")
    torch.testing.assert_close(loaded, state | {"version": 1}, rtol=0, atol=0)
    assert {path.suffix for path in checkpoints.path(7).iterdir()} == {".json", ".safetensors"}


@pytest.fixture(scope="module")
def expected(corpus, tmp_path_factory):
    return train_tiny(corpus, out=tmp_path_factory.mktemp("unbroken")).summary["weights_sha256"]


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[-10] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["tensors.safetensors", "state.json", "checksums.json"])
@pytest.mark.parametrize("damage", [flip_a_byte, lambda path: os.truncate(path, 20), Path.unlink])
def test_a_damaged_checkpoint_is_set_aside(corpus, expected, caplog, name, damage):
    train_until_killed(9, corpus, settings=OFTEN)
    damage(Path("run/checkpoints/step-00000008", name))
    summary = train_tiny(corpus).summary
    assert (summary["resumed_from_step"], summary["weights_sha256"]) == (6, expected)
    assert "step-00000008 is damaged" in caplog.text
    assert any(Path("run/checkpoints/damaged-1-step-00000008").iterdir())


def test_half_a_save_is_no_obstacle(corpus):
    train_until_killed(9, corpus, settings=OFTEN)
    Path("run/checkpoints/step-00000008").rename("run/checkpoints/.step-00000009.partial")
    assert train_tiny(corpus).summary["resumed_from_step"] == 6
    assert not list(Path("run/checkpoints").glob(".*"))


def test_a_full_disk_leaves_the_last_checkpoint(cli, corpus, monkeypatch):
    def fill_the_disk(tensors, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    train_until_killed(5, corpus, settings=OFTEN)
    with monkeypatch.context() as patch:
        patch.setattr("shoestring.store.checkpoints.save_file", fill_the_disk)
        result = cli("train", "--out", "run", "--json")
    assert result.status == 1
    assert str(Path("run/checkpoints")) in result.json["error"]
    assert "No space left" in result.json["error"]
    assert cli("train", "--out", "run", "--json").json["resumed_from_step"] == 4


def test_a_missing_key_is_an_error(corpus):
    train_until_killed(5, corpus, settings=OFTEN)
    checkpoints = Checkpoints(Path("run/checkpoints"))
    state = checkpoints.load(4)
    del state["updater"]["weights"]["model.head.weight"]
    checkpoints.save(4, state)
    with pytest.raises(InputError, match=r"head\.weight"):
        train_tiny(corpus)


@pytest.mark.parametrize("compiled_first", [True, False])
def test_checkpoints_pass_between_compiled_and_plain(corpus, compiled_first):
    settings = OFTEN | {"model.dropout": 0}
    expected = train_tiny(corpus, out="plain", settings=settings).summary["valid"]["loss"]
    train_until_killed(5, corpus, settings=settings | {"compile": compiled_first})
    summary = train_tiny(corpus, settings={"compile": not compiled_first}).summary
    assert summary["resumed_from_step"] == 4
    assert summary["valid"]["loss"] == pytest.approx(expected, abs=1e-4)


def test_pruning_goes_by_step():
    checkpoints = Checkpoints(Path("checkpoints"))
    for step in (9, 10, 100):
        checkpoints.save(step, {"x": torch.zeros(1)})
        os.utime(checkpoints.path(step), (1e9 - step, 1e9 - step))
    checkpoints.prune(keep=2, spared=())
    assert checkpoints.steps() == [10, 100]


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({}, [3, 6, 8, 10]),  # 3 is the last before the decay
        ({"checkpoint.keep": 2}, [3, 8, 10]),
        ({"checkpoint.keep": "all"}, [0, 2, 3, 4, 6, 8, 10]),
        ({"checkpoint.enabled": False}, []),
    ],
)
def test_which_checkpoints_stay(corpus, settings, steps):
    assert checkpoint_steps(train_tiny(corpus, settings=OFTEN | settings)) == steps


def test_the_best_checkpoint_stays():
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    train, valid = [torch.tensor([20.0])], [torch.tensor([5.0])]  # step 5 passes the valid target
    settings = {"eval.every": "1steps", "checkpoint.keep": 2, "checkpoint.keep_best": True}
    trainer = shoestring.Trainer(
        model,
        lambda model, target: (model.weight[0] - target).abs(),
        train,
        "12steps",
        valid=valid,
        optimizer=torch.optim.SGD(model.parameters(), lr=1),
        settings=settings | OFTEN | {"schedule.cooldown": 0},
        out="run",
    )
    list(trainer)
    assert checkpoint_steps("run") == [5, 10, 12]


def test_a_newer_format_is_refused_and_left_alone(corpus):
    train_until_killed(5, corpus, settings=OFTEN)
    folder = Path("run/checkpoints/step-00000004")
    state = json.loads((folder / "state.json").read_bytes()) | {"version": 99}
    (folder / "state.json").write_bytes(json.dumps(state).encode())
    sums = {name: file_sha256(folder / name) for name in ("state.json", "tensors.safetensors")}
    (folder / "checksums.json").write_bytes(json.dumps(sums).encode())
    with pytest.raises(InputError, match=r"version 99.*Upgrade"):
        train_tiny(corpus)
    assert folder.exists()


def test_an_unfinished_run_can_be_used(cli, corpus):
    command = ["train", corpus, "--budget", "10steps", *flags(TINY)]
    assert cli(*command, "--out", "run", "--pause-after", "6steps").status == 75
    cli(*command, "--out", "capped", "--set", "max_steps=6")
    assert cli("export", "run", "copy").status == 0
    weights = (Path(model, "model.safetensors").read_bytes() for model in ("copy", "capped/model"))
    assert len(set(weights)) == 1
    assert shoestring.evaluate("run", corpus) == shoestring.evaluate("capped", corpus)
    assert shoestring.generate("run", "The") == shoestring.generate("capped", "The")


def test_a_lost_model_is_trained_again(corpus):
    first = train_tiny(corpus)
    shutil.rmtree(first.model)
    with pytest.raises(InputError, match="train the rest again"):
        shoestring.generate(first, "The")
    again = train_tiny(corpus).summary
    assert (again["resumed_from_step"], again["valid"]) == (3, first.summary["valid"])
    assert file_sha256(first.model / "model.safetensors") == first.summary["weights_sha256"]


def test_starting_again_is_never_silent(corpus, caplog):
    train_tiny(corpus, pause_after="5steps")
    shutil.rmtree("run/checkpoints")
    assert train_tiny(corpus).summary["resumed_from_step"] is None
    assert "starts from the beginning" in caplog.text
