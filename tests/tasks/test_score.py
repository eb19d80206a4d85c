"""`vignettes.score` on real models."""

import json
import math
import os
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator import InputError, run_task
from tasks.loading.hub import find_model
from tasks.vignettes.build import Build
from tasks.vignettes.load import Load
from tasks.vignettes.score import Score

ODD_NOUNS = ["ice cream", "1984", "café", "дом", "猫", "apple", "apple", "<|endoftext|>x"]


def load(folder, rows):
    path = folder / "vignettes.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return run_task(Load(path=path), folder)


def score(folder, **params):
    return run_task(Score.model_validate(params), folder)


def test_gpt2_matches_the_reference(shared, gpt2, tmp_path):
    vignettes, expected = (
        [json.loads(line) for line in (shared / "reference" / name).read_text().splitlines()][::23]
        for name in ("vignettes.jsonl", "gpt2-surprisal.jsonl")
    )
    result = score(tmp_path, model="openai-community/gpt2", vignettes=load(tmp_path, vignettes))
    assert result.table("words")["surprisal"].to_pylist() == pytest.approx(
        [bits for row in expected for bits in row["first"] + row["second"]], abs=0.002
    )
    items = result.table("items").to_pydict()
    assert items["item"] == [row["item"] for row in expected]
    assert items["repeat_surprisal"] == pytest.approx([row["repeat_surprisal"] for row in expected], abs=0.01)
    assert set(items["between_tokens"]) == {26}
    assert result.table("summary")["condition"].to_pylist() == ["repeat", "permute", "novel"]


@pytest.mark.parametrize(
    "name", ["openai-community/gpt2", "EleutherAI/pythia-70m", "HuggingFaceTB/SmolLM2-135M-Instruct"]
)
def test_odd_nouns_get_the_surprisal_of_their_pieces_and_leading_space(name, tmp_path):
    row = {
        "preface": "Words:",
        "first": ", ".join(ODD_NOUNS),
        "between": "Again:",
        "second": ", ".join(ODD_NOUNS[::-1]),
    }
    words = score(tmp_path, model=name, precision="float64", vignettes=load(tmp_path, [row])).table("words").to_pydict()

    folder = find_model(name, None).folder()
    tokenizer = AutoTokenizer.from_pretrained(folder, split_special_tokens=True)
    text = f"Words: {row['first']}. Again: {row['second']}."
    tokens = [tokenizer.bos_token_id, *tokenizer.encode(text, add_special_tokens=False)]
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)(torch.tensor([tokens])).logits[0]
    bits = -logits[:-1].log_softmax(-1)[range(len(tokens) - 1), tokens[1:]] / math.log(2)
    # Here every noun's tokens lie between two punctuation marks.
    marks = [at for at, token in enumerate(tokens[1:]) if tokenizer.decode([token]) in (":", ",", ".")]
    spans = [(start + 1, end) for start, end in pairwise(marks)]
    del spans[len(ODD_NOUNS)]

    assert words["word"] == ODD_NOUNS + ODD_NOUNS[::-1]
    assert words["pieces"] == [end - start for start, end in spans]
    assert words["surprisal"] == pytest.approx([bits[start:end].sum().item() for start, end in spans], abs=1e-3)


def test_a_vignette_longer_than_the_context_is_refused_by_name(tiny_gpt2, tmp_path):
    rows = [
        {"item": name, "preface": "A:", "first": "a, b", "between": "word " * count, "second": "a, b"}
        for name, count in [("short", 5), ("epic", 200)]
    ]
    with pytest.raises(InputError, match="item epic has 211 tokens, and the model's context is 128"):
        score(tmp_path, model=tiny_gpt2, vignettes=load(tmp_path, rows))


def test_an_earlier_releases_scores_are_redone_only_in_half_precision(tiny_gpt2, tmp_path):
    given = {"model": tiny_gpt2, "vignettes": run_task(Build(sets=2, rotations=1), tmp_path)}
    flaws = [Score.model_validate(given | {"precision": each}).flaw_in(tmp_path) for each in ("float32", "bfloat16")]
    assert flaws == [None, "rounded the logits to bfloat16"]


def test_where_and_ablations(tiny_gpt2, tmp_path):
    vignettes = run_task(Build(set_sizes=[3, 5], sets=2, rotations=2), tmp_path)
    ablations = [
        None,
        {"kind": "random-weights", "seed": 1},
        {"kind": "random-weights", "seed": 2},
        "shuffle-qk",
        "shuffle-qk-within-heads",
        {"kind": "silence", "layers": 0},
        {"kind": "silence", "heads": [[0, 1]]},
    ]
    common = {"model": tiny_gpt2, "vignettes": vignettes, "where": {"set_size": 3, "condition": ["repeat", "novel"]}}
    results = [score(tmp_path, ablation=ablation, **common).table("items") for ablation in ablations]
    assert {table.num_rows for table in results} == {8}
    assert len({tuple(table["repeat_surprisal"].to_pylist()) for table in results}) == len(ablations)
    assert score(tmp_path / "again", ablation=ablations[1], **common).table("items") == results[1]
    with pytest.raises(InputError, match="set_size = 4, which no row has; there is 3, 5"):
        score(tmp_path, **common | {"where": {"set_size": 4}})


def test_a_model_that_sees_ahead_is_refused(gpt2, tmp_path):
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(
        vocab_size=50257,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        initializer_range=0.5,
    )
    BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    AutoTokenizer.from_pretrained(gpt2).save_pretrained(tmp_path / "bert")
    with pytest.raises(InputError, match="this is a masked model"):
        score(tmp_path, model=tmp_path / "bert", vignettes=run_task(Build(sets=1), tmp_path))


@pytest.mark.parametrize("route", ["remote code", "pickle"])
def test_nothing_that_comes_with_a_model_is_run(tiny_gpt2, tmp_path, route):
    folder, proof = Path(shutil.copytree(tiny_gpt2, tmp_path / "model")), tmp_path / "it ran"
    if route == "pickle":

        class Payload:
            def __reduce__(self):
                return os.mkdir, (str(proof),)

        (folder / "model.safetensors").unlink()
        torch.save({"weight": Payload()}, folder / "pytorch_model.bin")
    else:
        (folder / "own.py").write_text(f"import os\nos.mkdir({str(proof)!r})")
        (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    with pytest.raises(InputError, match="cannot load"):
        score(tmp_path, model=folder, vignettes=run_task(Build(sets=1), tmp_path))
    assert not proof.exists()
