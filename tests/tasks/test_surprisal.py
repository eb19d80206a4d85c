"""`surprisal.score` and `surprisal.pairs`, against plain passes and published values."""

import csv
import json
import math
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from orchestrator import InputError, run_task
from orchestrator.storage import sha256_of
from tasks.lm.perplexity import Perplexity
from tasks.loading.hub import find_model
from tasks.surprisal import pairs as pairs_module
from tasks.surprisal.pairs import Pairs
from tasks.surprisal.score import Score

BIT = math.log(2)
ODD = ['She said "café"  twice 🙂👍🏽.', "他们在家里看书。", "a"]


@pytest.fixture(scope="module")
def bert():
    return find_model("google-bert/bert-base-cased", None).folder()


def score(folder, model, content, name="t.txt", **params):
    (folder / name).write_text(content)
    return run_task(Score.model_validate({"model": model, "texts": folder / name, **params}), folder)


def plain(folder, tokens):
    with torch.no_grad():
        return (
            AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([tokens]))
            .logits[0]
            .double()
            .log_softmax(1)
            .numpy()
        )


def test_words_against_a_plain_pass(tiny_gpt2, tmp_path):
    result, tokenizer = score(tmp_path, tiny_gpt2, "\n".join(ODD)), AutoTokenizer.from_pretrained(tiny_gpt2)
    words = result.table("words").to_pylist()
    assert [row["word"] for row in words] == " ".join(ODD).split()
    spaced = [number for token, number in tokenizer.get_vocab().items() if token.startswith("Ġ")]
    for number, text in enumerate(ODD):
        tokens = [50256, *tokenizer.encode(" ".join(text.split()))]
        logs, at = plain(tiny_gpt2, tokens), 0
        shares = np.exp(logs)
        for row in (row for row in words if row["text"] == number):
            end = at + row["pieces"]
            assert tokenizer.decode(tokens[at + 1 : end + 1]).strip() == row["word"] and row["context"] == at
            bits = -sum(logs[place, tokens[place + 1]] for place in range(at, end)) / BIT
            before = shares[at, [*spaced, 50256]].sum() if at else 1 - shares[0, spaced].sum()
            corrected = bits - np.log2(shares[end, [*spaced, 50256]].sum() / before)
            entropy = -(shares[at] * logs[at]).sum() / BIT
            assert (row["surprisal"], row["corrected_surprisal"], row["entropy"]) == pytest.approx(
                (bits, corrected, entropy), abs=1e-3
            )
            at = end
        total = -logs[range(at), tokens[1:]].sum() / BIT
        assert result.table("texts")["surprisal"][number].as_py() == pytest.approx(total, abs=1e-3)


def test_rows_come_back_one_for_one_in_any_shape(tiny_gpt2, tmp_path):
    whole = score(tmp_path, tiny_gpt2, "The old man, the boats.\nIt rains.").table("words")["surprisal"].to_pylist()
    rows = "Item;Zone;Word;meanRT;text\n2;2;rains.;4,5;x\n1;2;old man,;NA;007\n"
    rows += "1;10;the boats.;3;y\n1;1;The;1;z\n2;1;It;2;NA\n"
    words = score(tmp_path, tiny_gpt2, rows, "t.csv").table("words").to_pydict()
    assert (words["Zone"], words["meanRT"], words["own_text"]) == (
        [2, 2, 10, 1, 1],
        [4.5, None, 3, 1, 2],
        ["x", "007", "y", "z", "NA"],
    )
    assert words["surprisal"] == pytest.approx(
        [whole[6], sum(whole[1:3]), sum(whole[3:5]), whole[0], whole[5]], abs=1e-3
    )
    result = score(
        tmp_path,
        tiny_gpt2,
        'before,sentence,at\nThe old,"man, the boats.",boats\n',
        "u.csv",
        prefix="before",
        critical="at",
    )
    assert result.table("words")["surprisal"].to_pylist() == pytest.approx(whole[2:5], abs=1e-3)
    assert result.table("summary")["surprisal"].to_pylist() == pytest.approx(whole[4:5], abs=1e-3)
    unspaced = score(tmp_path, tiny_gpt2, "word\n他们\n看书\n", "v.csv").table("texts")["surprisal"].to_pylist()
    assert unspaced == pytest.approx(score(tmp_path, tiny_gpt2, "他们看书").table("texts")["surprisal"].to_pylist())


def test_a_long_text_is_scored_in_windows(tiny_gpt2, tmp_path):
    text = " ".join(["one", "two", "<b>", "four", "five"] * 60)
    result = score(tmp_path, tiny_gpt2, text)
    words, tokens = result.table("words").to_pydict(), AutoTokenizer.from_pretrained(tiny_gpt2).encode(text)
    assert len(words["word"]) == 300 and min(words["surprisal"]) > 0 and 60 <= min(words["context"][100:]) < 70
    assert words["surprisal"][-1] == pytest.approx(
        -plain(tiny_gpt2, [50256, *tokens[-127:-1]])[-1, tokens[-1]] / BIT, abs=1e-3
    )
    assert "&lt;b&gt;" in (page := (result.folder / "report.html").read_text()) and "<b>" not in page


@pytest.mark.parametrize("kind", ["awd-lstm", "gpt2"])
def test_trainings_with_all_their_checkpoints(trainings, kind, tmp_path):
    model, line = trainings.run(kind, keep={"epochs": 1}), "Alice copied the list"
    result = score(tmp_path, model, f"{line} qwerty\n", checkpoint="all")
    words = result.table("words").to_pydict()
    assert len(set(words["step"])) == 2 and words["surprisal"] == words["corrected_surprisal"]
    assert [bits is None for bits in words["surprisal"]] == [False, False, False, False, True] * 2
    (tmp_path / "p.csv").write_text(f"good,bad\n{line},{line}\n{line},qwerty\n")
    pairs = (
        run_task(Pairs(model=model, checkpoint="last", pairs=tmp_path / "p.csv"), tmp_path).table("pairs").to_pydict()
    )
    assert pairs["good_surprisal"][0] == pytest.approx(sum(words["surprisal"][5:9]), abs=1e-4)
    assert pairs["right"] == [False, None]


@pytest.mark.parametrize(
    ("content", "params", "message"),
    [
        ("sentence,x\na b,1\n,2\n", {}, "3: the sentence is empty"),
        ("a,b\nc d,e\n", {}, "1: no column sentence, text or word"),
        ("sentence,at\na b,1\n", {"critical": "att"}, "2: no column att; did you mean 'at'"),
        ("sentence,at\na b,1\nc d,2\n", {"critical": "at"}, "3: the critical position 2 is not within 0 to 1"),
        ("word,zone\na,1\nb,2\nc,2\n", {}, "4: this place in its text is also at line 3"),
        ("item,zone,word\n1,1,a\n,2,b\n1,3,c\n", {}, "3: the item is empty"),
        ("condition,zone,word\nx,1,a\ny,2,b\nx,3,c\n", {}, "3: this row fills a hole in the text above it"),
        ("region,content\n1,a b\n2,c\n", {}, "2: the column for texts has only numbers"),
        ("word,item\na,1\nb,2\nc,1\n", {}, "4: this text has come before"),
    ],
)
def test_bad_input_is_refused_by_line(tiny_gpt2, tmp_path, content, params, message):
    (tmp_path / "t.csv").write_text(content)
    with pytest.raises(InputError, match=f"t.csv:{message}"):
        Score(model=tiny_gpt2, texts=tmp_path / "t.csv", **params).check()


@pytest.mark.parametrize(
    ("rows", "texts"),
    [
        ("condition,sentence/nonword,A dax./word,A fig.", ["A dax.", "A fig."]),
        ("token,zone/The,1/word,2/sentence,3", ["The word sentence"]),
        ("word/The/word/was", ["The word was"]),
        ("item,region,text/1,2,ran off./1,1,The dog", ["The dog ran off."]),
        ("item,region,text/1,NP,The dog/1,VP,ran.", ["The dog ran."]),
        ("sentence,text/1,A dog./2,A cat.", ["A dog.", "A cat."]),
        ("sentence,word/A dog ran.,ran/A cat ran.,ran/A dog ran.,dog", ["A dog ran.", "A cat ran.", "A dog ran."]),
        ("sentence,word/A dog.,A/A dog.,dog.", ["A dog."]),
        ("sentence,position/Stop!,0/Run!,0", ["Stop!", "Run!"]),
        ("text/ฉันกินข้าว/เขาอ่านหนังสือ", ["ฉันกินข้าว", "เขาอ่านหนังสือ"]),
        ("subject,item,word/1,1,It/1,1,ran./2,1,It/2,1,ran.", ["It ran.", "It ran."]),
        ("item,word_id,word/1,1,It/1,2,ran./2,3,So/2,4,long.", ["It ran.", "So long."]),
    ],
)
def test_what_a_table_means(tiny_gpt2, tmp_path, rows, texts):
    (tmp_path / "t.csv").write_text(rows.replace("/", "\n"))
    assert [" ".join(text.units) for text in Score(model=tiny_gpt2, texts=tmp_path / "t.csv").read().texts] == texts


def test_fillers_need_no_critical_word_and_no_column_is_merged_or_lost(tiny_gpt2, tmp_path):
    rows = "item,word,at,text,own_text\n1.1,It,0.0,a,b\n1.1,ran.,1.0,a,b\n1.10,So,0.0,c,d\n1.10,long.,0.0,c,d\n"
    result = score(tmp_path, tiny_gpt2, rows, "t.csv", critical="at")
    words = result.table("words").select(["item", "offset", "own_own_text", "own_text"]).to_pylist()
    assert [[*row.values()] for row in words[1:3]] == [["1.1", 0, "a", "b"], ["1.10", None, "c", "d"]]
    assert result.table("critical")["word"].to_pylist() == ["ran."]


def test_own_pairs_keep_their_groups_and_get_the_usual_wilson_interval(gpt2, tmp_path):
    rows = ["agr,He is.,He are."] * 2 + ["agr,He are.,He is."] * 2 + ["npi,He is.,He are."]
    (tmp_path / "p.csv").write_text(
        "uid,condition,phenomenon,good,bad\n" + "\n".join(f"{n},0,{row}" for n, row in enumerate(rows))
    )
    one, two = run_task(Pairs(model=gpt2, pairs=tmp_path / "p.csv", max_pairs=3), tmp_path).table("summary").to_pylist()
    assert (one["paradigm"], one["n"], two["n"], round(one["low"], 1), round(one["high"], 1)) == ("0", 3, 1, 20.8, 93.9)


def test_a_masked_model_gives_the_published_values_and_hides_the_rest_of_a_word(bert, trainings, tmp_path):
    tokens = score(tmp_path, bert, "Hello world!", masking="token").table("tokens").to_pydict()
    assert [bits * BIT for bits in tokens["surprisal"]] == pytest.approx([6.127, 5.501, 0.783], abs=2e-3)
    assert tokens["method"][0] == "pseudo-log-likelihood, token"
    ids = AutoTokenizer.from_pretrained(bert).encode("a souvenir")
    with torch.no_grad():
        copies = torch.tensor([[*ids[:at], *[103] * (len(ids) - 1 - at), 102] for at in range(2, len(ids) - 1)])
        logs = AutoModelForMaskedLM.from_pretrained(bert)(copies).logits.log_softmax(-1).numpy()
    expected = -sum(logs[row, row + 2, ids[row + 2]] for row in range(len(copies))) / BIT
    result = score(tmp_path, bert, "a souvenir\n" + "a souvenir of Rome " * 4, window=12).table("words").to_pydict()
    assert len(copies) > 1 and result["surprisal"][1] == pytest.approx(expected, abs=1e-3)
    assert len(result["word"]) == 18 and min(result["surprisal"]) > 0 and max(result["context"]) == 9
    with pytest.raises(InputError, match="this is a masked model"):
        Perplexity(model=bert, corpus=trainings.text).check()


def test_blimp_is_downloaded_and_summarised_by_paradigm_and_phenomenon(gpt2, tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "BLiMP.zip", "w") as archive:
        archive.writestr("__MACOSX/data/._one.jsonl", b"\0")
        for name, sides in {"one": ("He is here.", "He are here."), "two": ("They is here.", "They are here.")}.items():
            record = dict(
                zip(("sentence_good", "sentence_bad"), sides, strict=True), UID=name, linguistics_term="number"
            )
            archive.writestr(f"data/{name}.jsonl", f"{json.dumps(record)}\n" * 5)
    monkeypatch.setenv("ORCHESTRATOR_CACHE", str(tmp_path))
    monkeypatch.setattr(
        pairs_module, "BLIMP", replace(pairs_module.BLIMP, sha256=sha256_of(tmp_path / "BLiMP.zip"), urls=[])
    )
    result = run_task(Pairs(model=gpt2, source="blimp", max_pairs=4), tmp_path)
    one, two = result.table("summary").to_pylist()
    assert (one["paradigm"], one["accuracy"], one["n"], two["accuracy"], round(one["low"])) == ("one", 100, 4, 0, 51)
    assert result.table("phenomena").select(["phenomenon", "accuracy"]).to_pylist() == [
        {"phenomenon": "number", "accuracy": 50}
    ]


def test_provo_as_published(gpt2, shared, tmp_path):
    words = run_task(Score(model=gpt2, texts=shared / "data/reading/provo.txt"), tmp_path).table("words").to_pylist()
    with (shared / "data/reading/provo-gpt2.tsv").open() as file:
        published = list(csv.DictReader(file, delimiter="\t"))
    for ours, theirs in (("surprisal", "surprisal_buggy"), ("corrected_surprisal", "surprisal")):
        assert [row[ours] * BIT for row in words] == pytest.approx([float(row[theirs]) for row in published], abs=0.005)
