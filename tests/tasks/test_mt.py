"""`mt.corpus`, `mt.evaluate` and `mt.report`."""

import csv
import gzip
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from models.translation.search import Search
from orchestrator import Gathered, InputError, run_task
from tasks.mt.corpus import Corpus
from tasks.mt.evaluate import Evaluate
from tasks.mt.metrics import tokenization_for
from tasks.mt.model import TranslationModel
from tasks.mt.pairs import read_table_of_pairs
from tasks.mt.report import Report
from tasks.mt.subwords import encode
from tasks.mt.train import Train


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A baseline and a model with memory, which have both learnt some of the toy language."""
    folder = tmp_path_factory.mktemp("mt")
    corpus = run_task(Corpus(source="generated", max_pairs=1500), folder)
    settings = {
        "model": {"layers": 1, "heads": 2, "width": 32, "feed_forward": 48},
        "learning_rate": 0.01,
        "schedule": {"kind": "constant", "warmup": 10},
    }
    plain = run_task(Train.model_validate({"corpus": corpus, "epochs": 3, **settings}), folder)
    memory = {"size": 2, "schedule": {"after": 1, "every": 1}}
    return plain, run_task(Train.model_validate({"continue_from": plain, "epochs": 4, "memory": memory}), folder)


def evaluate(model, **params):
    return run_task(Evaluate.model_validate({"model": model, **params}), model.folder.parents[1])


def test_lines_end_at_a_line_feed_alone_and_drops_are_reported(tmp_path):
    (tmp_path / "s.gz").write_bytes(
        gzip.compress("\ufeffum\rdois\r\ntrês\u2028quatro\n\ncinco\n[end] x\n".encode() + b"a b " * 30)
    )
    (tmp_path / "t").write_text("one two\nthree four\n\n\n[mem] x\nlong\n\n")
    result = run_task(
        Corpus.model_validate({"train": {"source": tmp_path / "s.gz", "target": tmp_path / "t"}}), tmp_path
    )
    assert result.table("pairs").to_pydict() == {
        "split": ["train"] * 3,
        "source": ["um\rdois", "três\u2028quatro", "[end] x"],
        "target": ["one two", "three four", "[mem] x"],
        "line": [1, 2, 5],
    }
    assert result.table("dropped").select(["line", "reason"]).to_pydict() == {
        "line": [4, 6],
        "reason": ["empty side", "too long"],
    }

    (tmp_path / "t").write_text("one\ntwo\n")
    with pytest.raises(InputError, match=r"has 6 lines and \S+ has 2"):
        Corpus.model_validate({"train": {"source": tmp_path / "s.gz", "target": tmp_path / "t"}}).check()


def test_the_ted_archive_and_folder_hold_the_same_pairs(shared):
    found = [
        [*Corpus.model_validate({"source": "ted", "pair": "pt-en", "path": shared / "data/ted" / name}).read()]
        for name in ("ted_hrlr_pt_to_en.tar.gz", ".", "pt_to_en")
    ]
    assert found[0] == found[1] == found[2]
    assert Counter(split for split, _ in found[0]) == {"train": 51785, "valid": 1193, "test": 1803}


PAIRS = [("Hi, you.", "Oi; tu"), ('Say "no"', "Diz não"), ("007", "NA")]
CSV = '"Hi, you.",Oi; tu\n"Say ""no""",Diz não\n007,NA\n'
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
NESTED = "\n".join(json.dumps({"id": 1, "translation": {"en": source, "pt": target}}) for source, target in PAIRS)


@pytest.mark.parametrize(
    ("name", "text", "columns"),
    [
        ("p.txt", TSV, None),
        ("p.csv", CSV, None),
        ("p.csv", "en,pt\n" + CSV, None),
        ("p.csv", "My pairs\nEnglish,Portuguese\n" + CSV, None),
        ("p.csv", "en,pt\n" + CSV, [1, 2]),
        ("p.tsv", "\ten\tpt\n" + "".join(f"{n}\t{line}" for n, line in enumerate(TSV.splitlines(True))), None),
        ("p.tsv", "B\tA\n" + "".join(f"{target}\t{source}\n" for source, target in PAIRS), ["A", "B"]),
        ("p.txt", TSV.replace("\n", "\tCC-BY, 2.0\n"), [1, 2]),
        ("p.jsonl", NESTED, None),
        ("p.json", NESTED, ["en", "pt"]),
        ("p.jsonl", NESTED, ["translation.en", "translation.pt"]),
        ("p.json", json.dumps(PAIRS), None),
    ],
)
def test_every_way_of_saving_pairs_reads_the_same(project, name, text, columns):
    (project.folder / name).write_text(text)
    read = Corpus.model_validate({"train": name, "columns": columns})
    assert [pair[1:] for _, pair in read.read()] == PAIRS


def test_three_columns_without_names_need_columns(project):
    with pytest.raises(InputError, match=r"p.txt:1: 3 cells.*`columns: \[1, 2\]`"):
        Corpus.model_validate({"train": project.write("p.txt", "a\tb\tc\n")}).check()


def test_a_seeded_part_is_held_out_with_equal_sources_together(project):
    path = project.write("p.tsv", "".join(f"s{number // 2}\tt{number}\n" for number in range(200)))

    def sources(**params):
        read = [*Corpus.model_validate({"train": path, "valid": 0.1, "test": 10, **params}).read()]
        return [[pair[1] for of, pair in read if of == split] for split in ("train", "valid", "test")]

    assert [len(each) for each in sources()] == [170, 20, 10] == [2 * len(set(each)) for each in sources()]
    assert sources() == sources() != sources(seed=1)
    with pytest.raises(InputError, match="would leave nothing to train on"):
        sources(valid=190)


def test_a_corpus_is_the_same_in_batches_of_any_size(project, monkeypatch):
    path = project.write("p.tsv", "".join(f"s{number % 70}\t{'t ' * (number % 9)}\n" for number in range(200)))
    task = Corpus.model_validate({"train": path, "valid": 0.1, "test": path, "max_length": 8})
    whole = run_task(task, project.folder / "whole")
    monkeypatch.setattr("tasks.mt.corpus.BATCH_PAIRS", 7)
    batched = run_task(task, project.folder / "batched")
    assert all(whole.table(name) == batched.table(name) for name in ("summary", "pairs", "dropped", "tokens/train"))
    assert whole.table("summary")["also_in_train"].to_pylist()[:2] == [None, 0]
    assert whole.table("pairs").num_rows + whole.table("dropped").num_rows == 400


@pytest.fixture
def chinese(project):
    """A model that knows its one training pair by heart. That is a validation pair too, beside a long one."""
    train = project.write("train.tsv", "I am here.\t我现在在这里。\n" * 4)
    valid = project.write("valid.tsv", f"{'a b ' * 30}\t这是很长的句子。\nI am here.\t我现在在这里。\n")
    corpus = run_task(Corpus.model_validate({"train": train, "valid": valid}), project.folder)
    model = {"layers": 1, "heads": 2, "width": 16, "feed_forward": 16, "dropout": 0}
    return run_task(Train.model_validate({"corpus": corpus, "model": model, "learning_rate": 0.03}), project.folder)


def test_chinese_is_scored_by_its_characters_and_never_by_meteor(chinese):
    (summary,) = evaluate(chinese, max_length=40).table("summary").to_pylist()
    assert summary["bleu"] == pytest.approx(100) and "tok:zh" in summary["bleu_signature"]
    assert evaluate(chinese, max_length=40, tokenize="13a").table("summary")["bleu"][0].as_py() == 0
    with pytest.raises(InputError, match="the references are in the CJK script"):
        Evaluate.model_validate({"model": chinese, "metrics": "meteor"}).check()


def test_tokenizers_by_script():
    texts = ["Olá, gente de 東京", "Привет", "안녕하세요", "你好 Tom 我在", "東京に行きます", "สวัสดี"]
    assert [tokenization_for([text]) for text in texts] == ["13a", "13a", "13a", "zh", "char", "char"]


def test_the_whole_split_is_scored_and_its_overlap_is_counted(chinese):
    assert [source[:3] for source in evaluate(chinese).table("translations")["source"].to_pylist()] == ["a b", "I a"]
    corpus = chinese.params.corpus
    assert corpus.table("summary")["also_in_train"].to_pylist() == [None, 1]
    assert "valid: 1 of 2 sources also occur in training" in (corpus.folder.parent / "notes.txt").read_text()


def test_the_best_weights_are_evaluated_by_default(trainings):
    trained = trainings.run("translator", epochs=12, learning_rate=0.05, dropout=0, best_by="loss")
    default, best, last = (
        evaluate(trained, checkpoint=which).table("translations")["hypothesis"] for which in (None, "best", "last")
    )
    assert default == best != last


def test_wordnets_refusal_is_passed_on(tmp_path):
    (tmp_path / "corpora/wordnet").mkdir(parents=True)
    (tmp_path / "corpora/wordnet").chmod(0o777)
    code = f"import nltk; nltk.data.path[:] = [{str(tmp_path)!r}]; from tasks.mt.metrics import *; require_wordnet()"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "METEOR needs WordNet (NLTK: Refused, writable by other accounts" in error


def test_scores_equal_those_of_the_sacrebleu_command(models, tmp_path):
    result = evaluate(models[1])
    rows, (summary,) = result.table("translations").to_pydict(), result.table("summary").to_pylist()
    for name in ("reference", "hypothesis"):
        (tmp_path / name).write_text("\n".join(rows[name]) + "\n")
    command = [
        sys.executable,
        "-m",
        "sacrebleu",
        tmp_path / "reference",
        "-i",
        tmp_path / "hypothesis",
        "-m",
        "bleu",
        "chrf",
        "-w",
        "6",
    ]
    for metric, expected in zip(["bleu", "chrf"], json.loads(subprocess.check_output(command)), strict=True):
        assert (summary[metric], summary[f"{metric}_signature"]) == (
            pytest.approx(expected["score"], abs=1e-5),
            expected["signature"],
        )
    assert 5 < summary["bleu"] < summary["bleu_subword"] < 100
    # Memory shows in its own columns, and nowhere else.
    assert summary["memory_fill"] == 1 and set(map(tuple, rows["memory_after"])) == {(1, 2)}
    first, second, *rest = rows["hypothesis"][0].split()
    assert rows["annotated"][0] == " ".join(
        [first, f"[{rows['memory'][0][0]}]", second, f"[{rows['memory'][0][1]}]", *rest]
    )
    assert not any("[" in hypothesis for hypothesis in rows["hypothesis"])


def test_meteor_equals_nltks(models, shared, monkeypatch):
    import nltk
    from nltk.translate.meteor_score import meteor_score

    monkeypatch.setattr(nltk.data, "path", [str(shared / "data/nltk_data")])
    result = evaluate(models[0], metrics="meteor")
    expected = np.mean(
        [
            meteor_score([row["reference"].split()], row["hypothesis"].split())
            for row in result.table("translations").to_pylist()
        ]
    )
    assert result.table("summary")["meteor"][0].as_py() == pytest.approx(100 * expected)


def test_a_translation_does_not_depend_on_its_batch(models):
    model = TranslationModel.load([models[1].folder / "weights/last"], "cpu", "float64")
    sources = encode(model.subwords.source, models[0].params.corpus.table("pairs")["source"].to_pylist()[:12])
    together = model.translate(sources, 0, Search())
    assert together == [model.translate([source], 0, Search())[0] for source in sources]
    assert together != model.translate(sources, 1, Search())


def test_the_test_time_controls(models):
    usual, swapped, off = (
        evaluate(models[1], ablation=ablation).table("translations")["memory"].to_pylist()
        for ablation in (None, "swapped", "off")
    )
    assert sorted(swapped) == sorted(usual) and swapped != usual
    assert not any(off)
    assert evaluate(models[0], ablation="hidden").key == evaluate(models[0]).key


def test_a_single_runs_captions_speak_of_no_replicates_and_memory_only_fills_up(models, tmp_path):
    result = run_task(
        Report.model_validate({"evaluations": {"a": evaluate(models[0]), "b": evaluate(models[1])}}), tmp_path
    )
    page = (result.folder / "report.html").read_text()
    assert "over replicates" not in page and "without memory." in page and "up to 2 sampled tokens" in page
    with next(result.folder.glob("figures/*where-memory*.csv")).open() as file:
        assert [float(row["writes"]) for row in csv.DictReader(file)] == [0, 1, 2, 2]


def test_a_lone_curve_has_no_legend(models, tmp_path):
    result = run_task(Report.model_validate({"evaluations": {"a": evaluate(models[0])}}), tmp_path)
    with next(result.folder.glob("figures/*validation-loss.csv")).open() as file:
        assert next(csv.reader(file)) == ["epoch", "valid_loss"]


def test_the_report_pairs_rows_with_their_baseline(models, tmp_path):
    cells = [
        replace(evaluate(model, seed=seed), axes={"row": row, "seed": seed})
        for row, model in zip(["plain", "<b>"], models, strict=True)
        for seed in (1, 2)
    ]
    published = [{"where": {"row": "plain"}, "value": {"bleu": 12.34}}]
    task = Report.model_validate(
        {"evaluations": Gathered(tuple(cells)), "over": "seed", "baseline": {"row": "plain"}, "published": published}
    )
    result = run_task(task, tmp_path)
    bleu = [cell.table("summary")["bleu"][0].as_py() for cell in cells]
    plain, memory = result.table("summary").to_pylist()
    assert (memory["bleu"], memory["bleu_sd"], plain["bleu_published"]) == pytest.approx(
        (np.mean(bleu[2:]), np.std(bleu[2:], ddof=1), 12.34)
    )
    difference = result.table("differences").to_pylist()[0]
    assert (difference["row"], difference["metric"], difference["replicates"]) == ("<b>", "bleu", 2)
    assert difference["difference"] == pytest.approx(memory["bleu"] - plain["bleu"])
    page = (result.folder / "report.html").read_text()
    assert "generated by rule" in page and "(12.34)" in page and "<b>" not in page
    assert len(list(result.folder.glob("figures/*.png"))) == 3


def test_a_baseline_of_several_replicates_is_averaged_and_a_cell_without_one_is_named(models, tmp_path):
    baselines = [replace(evaluate(models[1], seed=seed), label="base", axes={"seed": seed}) for seed in (1, 2)]
    others = [
        replace(evaluate(models[0], split=split), label="other", axes={"p": p})
        for p, split in [(0.5, "valid"), (0.9, "test")]
    ]
    params = {"evaluations": Gathered((*baselines, *others)), "baseline": {"label": "base"}}
    result = run_task(Report.model_validate(params | {"over": "seed"}), tmp_path)
    base, other, _ = result.table("summary")["bleu"].to_pylist()
    difference = result.table("differences").to_pylist()[0]
    assert (difference["p"], difference["difference"]) == pytest.approx((0.5, other - base))
    assert result.table("headline")["bleu less baseline"][2].as_py() == "no baseline"
    with pytest.raises(InputError, match="the baseline has several values of seed"):
        run_task(Report.model_validate(params), tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.jsonl", '{"meta": {"talk": 1, "year": 2}, "en": "a cat", "sw": "paka"}\n'),
        ("p.tsv", "English\tSwahili\na cat\tpaka\n"),
        ("p.tsv", "sentence\ttranslation\na cat\tpaka\n"),
    ],
)
def test_only_sentences_become_pairs(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    assert [pair[1:] for pair in read_table_of_pairs(tmp_path / name, None)] == [("a cat", "paka")]


def test_a_report_refuses_a_metric_or_a_baseline_that_is_not_there(trainings, tmp_path):
    evaluations = {"a": run_task(Evaluate(model=trainings.run("translator")), tmp_path)}
    for params, message in [
        ({"figures": [{"x": "label", "y": "meteor"}]}, "names 'meteor'"),
        ({"baseline": {"label": "A"}}, "label = A, which no row has"),
    ]:
        with pytest.raises(InputError, match=message):
            run_task(Report(evaluations=evaluations, **params), tmp_path)
