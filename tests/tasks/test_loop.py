"""The training loop, with every kind of model, in one process."""

import os
import shutil

import pytest
import torch
from pydantic import ValidationError

from orchestrator import Context, InputError, JobError, run_task
from orchestrator.task.context import JobFolder
from tasks.lm import transformer
from tasks.lm.perplexity import Perplexity
from tasks.training.settings import Moment, Schedule, choose
from tests.trainings import KINDS, crashing_at, weights


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_training_equals_an_undisturbed_one_bit_for_bit(trainings, kind, tmp_path, capsys):
    expected, task = trainings.run(kind), trainings.task(kind, checkpoint_seconds=1e-9)
    for step in (4, 13):
        with crashing_at(step):
            run_task(task, tmp_path)
    resumed = run_task(task, tmp_path)
    assert "Resuming after step 12" in capsys.readouterr().out
    assert resumed.table("history") == expected.table("history")
    for which in ("last", "best"):
        assert weights(resumed.folder, which) == weights(expected.folder, which)


@pytest.mark.parametrize("kind", KINDS)
def test_two_and_two_epochs_equal_four(trainings, kind):
    first = trainings.run(kind)
    continued = run_task(type(first.params).model_validate({"continue_from": first, "epochs": 4}), trainings.folder)
    straight = trainings.run(kind, epochs=4)
    assert continued.table("history") == straight.table("history")
    for which in ("last", "best"):
        assert weights(continued.folder, which) == weights(straight.folder, which)
    assert weights(continued.folder) != weights(first.folder)


def test_continuing_from_the_initialised_model_equals_starting_afresh(trainings):
    start = trainings.run("translator", epochs=0, memory=None)
    task = type(start.params).model_validate({"continue_from": start, "epochs": 2, "memory": {"size": 3}})
    assert weights(run_task(task, trainings.folder).folder) == weights(trainings.run("translator").folder)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulating_gradients_changes_nothing_but_rounding(trainings, kind, tmp_path):
    task = trainings.task(kind, dropout=0, precision="float64", epochs=1, epsilon=1e-4)
    whole = run_task(task, tmp_path / "a")
    in_parts = run_task(task.model_copy(update={"micro_batch_size": 1}), tmp_path / "b")
    torch.testing.assert_close(weights(in_parts.folder), weights(whole.folder), atol=1e-9, rtol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_bfloat16_learns_as_float32_does(trainings, kind):
    losses = [
        trainings.run(kind, precision=precision).table("history")["valid_loss"][-1].as_py()
        for precision in ("bfloat16", "float32")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=0.05) and losses[0] != losses[1]


@pytest.mark.long
@pytest.mark.parametrize("kind", [*KINDS, "vectors"])
def test_compiling_changes_nothing_but_rounding(trainings, kind, tmp_path):
    compiled = run_task(trainings.task(kind, dropout=0, compile=True), tmp_path)
    ours, plain = (
        each.table("history")["valid_loss"].to_pylist() for each in (compiled, trainings.run(kind, dropout=0))
    )
    assert ours == pytest.approx(plain, rel=1e-3)


def test_early_stopping_keeps_the_best_and_the_last_weights(trainings):
    result = trainings.run("gpt2", epochs=50, learning_rate=0.1, validate_every=4, patience=2, keep={"steps": [0, 2]})
    history = result.table("history").to_pydict()
    assert history["valid_loss"].index(min(history["valid_loss"])) == len(history["step"]) - 3
    best, last = history["step"][-3], history["step"][-1]
    assert {path.name for path in result.folder.glob("weights/step-*")} == {
        f"step-{step}" for step in (0, 2, best, last)
    }
    assert choose(result, "best")[0].folder.name == f"step-{best}"
    assert [snapshot.columns["step"] for snapshot in choose(result, "all")] == [0, 2, last]


def test_a_kept_epoch_is_what_a_shorter_training_ends_with(trainings):
    (kept,) = choose(trainings.run("gpt2", epochs=3, keep={"epochs": 2}), Moment(epoch=2))
    assert weights(kept.folder.parents[1], kept.folder.name) == weights(trainings.run("gpt2").folder)


def test_a_loss_that_is_no_number_fails_with_its_step(trainings):
    with pytest.raises(JobError, match=r"the loss became nan at step \d"):
        trainings.run("gpt2", learning_rate=1e30, clip=0)


def test_schedules():
    assert [Schedule().scale(step, 0, 9, 2) for step in (1, 2, 3)] == [0.5, 1, 1]
    assert [Schedule(kind="steps", epochs=[2, 3]).scale(9, epoch, 9, 0) for epoch in (1, 2, 3)] == pytest.approx(
        [1, 0.1, 0.01]
    )
    assert Schedule(kind="cosine").scale(5, 0, 9, 0) == pytest.approx(0.5)


def test_the_translators_default_rate_is_the_papers_on_a_corpus_of_teds_size(trainings):
    task = type(trainings.task("translator")).model_validate({"corpus": trainings.pairs})
    assert (
        type(task).model_validate({"corpus": trainings.pairs, "schedule": {"warmup": 9}}).schedule.kind
        == "inverse-sqrt"
    )
    for step in (1, 100, 4000, 9000):
        assert task.peak_rate(4000) * task.schedule.scale(step, 0, 0, task.warmup_steps(690)) == pytest.approx(
            128**-0.5 * min(step**-0.5, step * 4000**-1.5)
        )


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"epochs": 1}, "already has 2"),
        ({"model": {"layers": 2}}, "cannot change"),
        ({"keep": {"epochs": 1}}, "not among this training's 2 to 10"),
    ],
)
def test_what_a_continuation_cannot_do_is_refused(trainings, params, message):
    first = trainings.run("gpt2")
    with pytest.raises(ValidationError, match=message):
        type(first.params).model_validate({"continue_from": first} | params)


@pytest.mark.parametrize("params", [{"max_steps": 2}, {"keep": {"steps": 1}}, {"epochs": 0}])
def test_a_continuation_cannot_end_before_it_begins(trainings, params):
    first = trainings.run("gpt2", max_steps=3)
    with pytest.raises(InputError, match="`continue_from` ended at step 3"):
        run_task(type(first.params).model_validate({"continue_from": first} | params), trainings.folder)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("gpt2", r"is (\d{3}|\d\.\d+e\+)"), ("awd-lstm", "at step 30, and the loss began at 3.5")],
)
def test_a_diverged_training_fails_with_its_true_loss(trainings, kind, message):
    with pytest.raises(JobError, match=f"diverged: .*{message}"):
        trainings.run(kind, learning_rate=10)


def test_a_small_corpus_gets_through_its_default_warm_up(trainings, capsys):
    result = trainings.run("translator", schedule=None, learning_rate=None, epochs=8, memory=None)
    points = JobFolder(result.folder.parent).read_metrics()[0]
    rates = {step: point.value for (name, step), point in points.items() if name == "learning_rate"}
    assert max(rates.values()) == pytest.approx((16 * 4000) ** -0.5 / 2, rel=0.2) and rates[70] < max(rates.values())
    assert "warm-up" not in capsys.readouterr().out


def test_a_truncated_checkpoint_is_passed_over(trainings, tmp_path, capsys):
    task = trainings.task("gpt2", checkpoint_seconds=1e-9)
    with crashing_at(6):
        run_task(task, tmp_path)
    os.truncate(max(tmp_path.glob("*/checkpoints/*")) / "model.safetensors", 100)
    assert weights(run_task(task, tmp_path).folder) == weights(trainings.run("gpt2").folder)
    output = capsys.readouterr().out
    assert "000000000005/model.safetensors was damaged" in output and "Resuming after step 4" in output


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("lose", [shutil.rmtree, lambda folder: os.truncate(folder / "model.safetensors", 100)])
def test_a_lost_snapshot_is_written_again(trainings, kind, lose, tmp_path, capsys):
    task = trainings.task(kind, keep={"steps": [0, 3]}, checkpoint_seconds=1e-9)
    with crashing_at(6):
        run_task(task, tmp_path / "a")
    for step in (0, 3):
        lose(*tmp_path.glob(f"a/*/output/weights/step-{step}"))
    mended, expected = (run_task(task, tmp_path / name).folder for name in "ab")
    assert "weights/step-0, weights/step-3 had been deleted or damaged" in capsys.readouterr().out
    for which in ("step-0", "step-3", "best", "last"):
        assert weights(mended, which) == weights(expected, which)


@pytest.mark.parametrize("persistent", [True, False])
def test_a_networks_buffers_are_resumed(trainings, persistent, tmp_path, monkeypatch):
    def with_a_drift(*arguments, new=transformer.new_gpt2):
        network = new(*arguments)
        network.register_buffer("drift", torch.ones(()), persistent)
        network.transformer.ln_f.register_forward_hook(lambda _, __, output: output * network.drift.mul_(0.99).clone())
        return network

    monkeypatch.setattr(transformer, "new_gpt2", with_a_drift)
    task = trainings.task("gpt2", checkpoint_seconds=1e-9)
    with crashing_at(6):
        run_task(task, tmp_path / "a")
    resumed, expected = (weights(run_task(task, tmp_path / name).folder) for name in "ab")
    assert resumed == expected and ("drift" in resumed) == persistent


def test_a_resumed_training_takes_back_the_metrics_beyond_its_checkpoint(trainings, tmp_path):
    task = trainings.task("gpt2", validate_every=2, checkpoint_seconds=1e-9)
    with crashing_at(6):
        run_task(task, tmp_path)
    Context(*tmp_path.iterdir()).log({"valid_loss": 1}, 999)
    result = run_task(task, tmp_path)
    points, history = JobFolder(result.folder.parent).read_metrics()[0], result.table("history").to_pylist()
    logged = {step: point.value for (name, step), point in points.items() if name == "valid_loss"}
    assert logged == {row["step"]: row["valid_loss"] for row in history}


def test_the_lstm_never_runs_in_tf32(trainings, tmp_path, monkeypatch):
    seen, before, lstm = set(), torch.backends.cudnn.rnn.fp32_precision, torch.lstm

    def watched(*arguments):
        seen.add(("forward", torch.backends.cudnn.rnn.fp32_precision))
        if (outputs := lstm(*arguments))[0].requires_grad:
            outputs[0].register_hook(lambda _: seen.add(("backward", torch.backends.cudnn.rnn.fp32_precision)))
        return outputs

    monkeypatch.setattr(torch, "lstm", watched)
    run_task(Perplexity(model=run_task(trainings.task("awd-lstm", max_steps=1), tmp_path)), tmp_path)
    assert seen == {("forward", "ieee"), ("backward", "ieee")}
    assert torch.backends.cudnn.rnn.fp32_precision == before == "tf32"
