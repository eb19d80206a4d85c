"""`lm.corpus`, `lm.train` and `lm.perplexity`."""

import gzip
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pydantic import ValidationError
from tokenizers import Tokenizer, normalizers
from tokenizers.models import BPE, WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from tokenizers.trainers import BpeTrainer
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from orchestrator import InputError, run_task
from tasks.analysis.vignette import write_out
from tasks.data.tokenizers import Vocabulary, respace
from tasks.data.tokens import read_tokens
from tasks.lm.architectures import AwdLstm, Gpt2
from tasks.lm.corpus import Corpus
from tasks.lm.lstm import new_lstm
from tasks.lm.perplexity import Perplexity
from tasks.lm.train import Train
from tasks.lm.transformer import new_gpt2
from tasks.vignettes.score import Score
from tests.models.architectures import tiny
from tests.tasks.test_score import load

TEXT = "The café opened in 1984.\nIt sold tea, and <eos> cake.\n"


def corpus(folder, **params):
    return run_task(Corpus.model_validate(params), folder)


def test_text_gzip_and_parquet_give_the_same_tokens(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "b.txt.gz").write_bytes(gzip.compress(("\ufeff" + TEXT.replace("\n", " \r\n\r\n")).rstrip().encode()))
    pq.write_table(pa.table({"Text": [*TEXT.splitlines(True), ""]}), tmp_path / "c.parquet")
    results = [corpus(tmp_path, train=tmp_path / name) for name in ("a.txt", "b.txt.gz", "c.parquet")]
    tokens = read_tokens(results[0].folder, "train").tolist()
    assert all(read_tokens(result.folder, "train").tolist() == tokens for result in results)
    assert tokens.count(0) == 3
    assert Vocabulary.of(results[0].folder / "tokenizer").tokenizer.decode(tokens) == TEXT.replace("\n", "")
    assert read_tokens(corpus(tmp_path, train=tmp_path / "a.txt", max_tokens=4).folder, "train").tolist() == tokens[:5]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'id,Text\n1,The café opened in 1984.\n2,"It sold tea, and <eos> cake."\n'),
        ("t.tsv", "text\n" + TEXT),
        ("t.json", json.dumps([{"id": 1, "text": line} for line in TEXT.splitlines()], indent=1)),
        ("t.json", "\n".join(json.dumps({"text": line}) for line in TEXT.splitlines())),
        ("t.json", json.dumps({"text": dict(enumerate(TEXT.splitlines()))})),
    ],
)
def test_only_the_column_text_of_a_table_is_text(project, name, content):
    assert list(Corpus.model_validate({"train": project.write(name, content)}).lines("train")) == TEXT.splitlines()


def test_lines_are_held_out_and_overlap_is_counted(project):
    path = project.write("t.txt", "".join(f"line {number // 2}\n" for number in range(100)))
    task = Corpus.model_validate({"train": path, "valid": 0.2, "test": path})
    train, valid = list(task.lines("train")), list(task.lines("valid"))
    assert (len(train), len(valid)) == (80, 20) and not {*train} & {*valid}
    assert run_task(task, project.folder).table("summary")["also_in_train"].to_pylist() == [None, 0, 80]


@pytest.mark.parametrize("line", [TEXT.replace("\n", "  "), "我在这里。你好，世界！"], ids=["spaced", "unspaced"])
def test_a_long_line_is_tokenized_in_pieces_with_the_same_tokens(gpt2, line):
    line = (line * (300_000 // len(line))).strip()
    sentencepiece = Tokenizer(BPE())
    sentencepiece.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    sentencepiece.train_from_iterator(line[:99].split(), BpeTrainer(show_progress=False))
    for vocabulary in [Vocabulary.of(gpt2), *[Vocabulary(sentencepiece, 0, None, None, "plain", None)] * (" " in line)]:
        assert max(map(len, vocabulary._pieces(line))) < len(line) / 2
        assert list(vocabulary.encode_lines([line, "a"])) == [
            each for text in (line, "a") for each in vocabulary.tokenizer.encode(text + "\n").ids
        ]


def test_a_pretrained_model_is_trained_gently_and_can_stay_the_best(tiny_gpt2, trainings, tmp_path):
    files = {split: trainings.folder / split for split in ("train", "valid")}
    given = {"corpus": corpus(tmp_path, **files, tokenizer={"name": tiny_gpt2}), "model": {"pretrained": tiny_gpt2}}
    task = Train.model_validate(given)
    assert (task.learning_rate, task.warmup_steps(50), task.warmup_steps(10**6)) == (2e-5, 5, 100)
    assert Train.model_validate(given | {"model": None}).learning_rate == 3e-4
    spoilt = run_task(Train.model_validate(given | {"learning_rate": 1e-30, "max_steps": 1, "batch_size": 1}), tmp_path)
    assert spoilt.table("history")["step"].to_pylist() == [0, 1]
    assert (spoilt.folder / "weights/best").readlink().name == "step-0"


def test_wikitext_2_has_its_published_sizes(shared, tmp_path):
    summary = (
        corpus(tmp_path, source="wikitext-2", path=shared / "data/wikitext-2", tokenizer="word")
        .table("summary")
        .to_pydict()
    )
    assert (summary["tokens"], summary["vocabulary"][0], summary["spacing"][0]) == (
        [2088628, 217646, 245569],
        33278,
        "wikitext",
    )


@pytest.mark.parametrize(
    ("layers", "heads", "count"), [(1, 3, 29_716_992), (3, 3, 43_892_736), (6, 6, 65_156_352), (12, 12, 107_683_584)]
)
def test_the_papers_transformers_have_their_sizes(layers, heads, count):
    with torch.device("meta"):
        assert sum(each.numel() for each in new_gpt2(Gpt2(layers=layers, heads=heads), 28439).parameters()) == count


def test_the_papers_lstm_has_its_size():
    with torch.device("meta"):
        model = new_lstm(AwdLstm(), 267_735)
    count = sum(each.numel() for each in model.parameters())
    assert 154.5e6 < count < 154.6e6
    assert round((count + sum(layer.from_state.numel() for layer in model.layers)) / 1e6, 1) == 182.3


@torch.no_grad()
def plain_nats(model, ids, window, stride):
    """The sliding window of the `transformers` manual, with every token after the first scored once."""
    total, scored = 0.0, 0
    for end in [*range(window, len(ids) - 1, stride), len(ids) - 1]:
        inputs = torch.tensor([ids[max(0, end - window) : end + 1]])
        nats = torch.nn.functional.cross_entropy(model(inputs[:, :-1]).logits[0], inputs[0, 1:], reduction="none")
        total, scored = total + nats[scored - end :].sum().item(), end
    return total


def test_gpt2s_perplexity_equals_a_plain_computation(gpt2, tmp_path):
    from tasks.data.text import MATERIALS

    text = "".join((MATERIALS / "story.txt").read_text().splitlines(True)[:8])
    (tmp_path / "test.txt").write_text(text)
    held_out = corpus(tmp_path, test=tmp_path / "test.txt", tokenizer={"name": "openai-community/gpt2"})
    task = Perplexity.model_validate(
        {"model": "openai-community/gpt2", "corpus": held_out, "context": 64, "stride": 48}
    )
    (row,) = run_task(task, tmp_path).table("summary").to_pylist()
    ids = [50256, *AutoTokenizer.from_pretrained(gpt2).encode(text)]
    nats = plain_nats(AutoModelForCausalLM.from_pretrained(gpt2), ids, 64, 48)
    assert row["perplexity"] == pytest.approx(math.exp(nats / (len(ids) - 1)), rel=1e-4)
    assert row["word_perplexity"] == pytest.approx(math.exp(nats / (len(text.split()) + 8)), rel=1e-4)


def test_transformers_loads_a_trained_model_and_its_tokenizer(trainings):
    trained = trainings.run("gpt2")
    model, report = AutoModelForCausalLM.from_pretrained(trained.folder / "weights/best", output_loading_info=True)
    tokenizer = AutoTokenizer.from_pretrained(trained.folder / "weights/best")
    assert "attn_implementation" not in (trained.folder / "weights/best/config.json").read_text()
    assert not report["missing_keys"] and not report["unexpected_keys"]
    ids = [0] + [
        each for line in (trainings.folder / "test").read_text().splitlines() for each in [*tokenizer.encode(line), 0]
    ]
    (row,) = run_task(Perplexity(model=trained), trainings.folder).table("summary").to_pylist()
    assert row["perplexity"] == pytest.approx(math.exp(plain_nats(model, ids, 64, 32) / (len(ids) - 1)), rel=1e-4)


@pytest.mark.parametrize("unknown", [0, 1])
def test_unknown_words_are_counted_whatever_their_id(unknown, tmp_path):
    words = Tokenizer(WordLevel({"<unk>": unknown, "<s>": 1 - unknown, "cat": 2}, "<unk>"))
    words.pre_tokenizer = WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, unk_token="<unk>", bos_token="<s>").save_pretrained(tmp_path / "lm")
    tiny("llama").save_pretrained(tmp_path / "lm")
    (tmp_path / "test.txt").write_text("cat yak cat gnu emu\n")
    text = corpus(tmp_path, test=tmp_path / "test.txt", tokenizer={"name": tmp_path / "lm"})
    result = run_task(Perplexity.model_validate({"model": tmp_path / "lm", "corpus": text}), tmp_path)
    assert result.table("summary")["unknown"].to_pylist() == [3]


def test_the_lstms_perplexity_is_near_its_validation_loss(trainings):
    trained = trainings.run("awd-lstm")
    (row,) = run_task(Perplexity(model=trained, split="valid"), trainings.folder).table("summary").to_pylist()
    assert row["perplexity"] == pytest.approx(min(trained.table("history")["valid_perplexity"].to_pylist()), rel=0.1)


def test_training_can_start_from_the_first_layers_of_a_pretrained_model(tiny_gpt2, trainings, tmp_path):
    text = corpus(tmp_path, train=trainings.folder / "train", tokenizer={"name": tiny_gpt2})
    trained = run_task(
        Train.model_validate({"corpus": text, "model": {"pretrained": tiny_gpt2, "layers": 1}, "epochs": 0}), tmp_path
    )
    ours, theirs = (
        AutoModelForCausalLM.from_pretrained(folder) for folder in (trained.folder / "weights/last", tiny_gpt2)
    )
    assert ours.config.n_layer == 1
    assert all(torch.equal(weight, theirs.get_parameter(name)) for name, weight in ours.named_parameters())


def test_respacing():
    assert (
        respace("Alice's well-known list: 1,000 (or 2.5), too.", "wikitext")
        == "Alice 's well @-@ known list : 1 @,@ 000 ( or 2 @.@ 5 ) , too ."
    )


@pytest.mark.parametrize(("kind", "tokenizer"), [("gpt2", "bpe"), ("awd-lstm", "word")])
def test_a_model_trained_on_wikitext_gets_its_vignettes_spaced_alike(trainings, kind, tokenizer, tmp_path):
    spaced = " Her list : cat , dog . It 's here : dog , cat ."
    (tmp_path / "train.txt").write_text(f"{spaced} \n" * 20)
    text = corpus(tmp_path, train=tmp_path / "train.txt", tokenizer=tokenizer)
    trained = run_task(trainings.task(kind, corpus=text, keep={"steps": 0}), tmp_path)
    row = {"preface": "Her list:", "first": "cat, dog", "between": "It's here:", "second": "dog, cat"}
    written = write_out(row)
    (encoded,) = Vocabulary.of(trained.folder / "weights/last").tokenize([written.text], [written.spans[:-1]])
    assert encoded.tokens == read_tokens(text.folder, "train")[: len(encoded.tokens)].tolist()
    assert list(map(len, encoded.spans)) == [1] * 4

    vignettes = load(tmp_path, [row, row | {"second": "dog, yak"}])
    result = run_task(Score.model_validate({"model": trained, "checkpoint": "all", "vignettes": vignettes}), tmp_path)
    summary = result.table("summary").to_pylist()
    assert [each["epoch"] for each in summary] == [0, 2]
    assert (summary[0]["n"], summary[0]["left_out"]) == ((1, 1) if tokenizer == "word" else (2, 0))


def test_bad_corpora_and_models_are_refused_before_training(trainings, tmp_path):
    (tmp_path / "empty.txt").write_text("\n \n")
    with pytest.raises(InputError, match="the train text is empty"):
        Corpus.model_validate({"train": tmp_path / "empty.txt"}).check()
    for kind in ("gpt2", "awd-lstm"):
        with pytest.raises(InputError, match="fewer than the context"):
            trainings.run(kind, model={"kind": kind, "context": 5000})
    with pytest.raises(ValidationError, match="5 heads do not divide the width 768"):
        trainings.task("gpt2", model={"heads": 5})
    with pytest.raises(ValidationError, match=r"does not keep epoch 1; give it `keep: \{epochs: \[1\]\}`"):
        Perplexity.model_validate({"model": trainings.run("gpt2"), "checkpoint": {"epoch": 1}})
