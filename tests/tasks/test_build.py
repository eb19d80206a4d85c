"""`vignettes.build` and `vignettes.load`."""

import json
from collections import Counter
from itertools import pairwise

import pytest
from pydantic import ValidationError

from orchestrator import InputError
from tasks.vignettes.build import Build
from tasks.vignettes.load import Load

LENGTHS = [4, 26, 47, 99, 194, 435]


def build(**params):
    return Build.model_validate(params).vignettes()


@pytest.mark.parametrize("pool", ["arbitrary", "semantic"])
def test_conditions(pool):
    rows = build(nouns=pool, set_sizes=[3, 10])
    assert set(Counter((row["set_size"], row["condition"]) for row in rows).values()) == {230}
    assert len({noun for row in rows for noun in row["first"].split(", ")}) == 230
    for row in rows:
        first, second = row["first"].split(", "), row["second"].split(", ")
        assert len(first) == len(second) == row["set_size"]
        assert (first == second) == (row["condition"] == "repeat")
        assert len(set(first) & set(second)) == (0 if row["condition"] == "novel" else len(first))


@pytest.mark.parametrize("name", ["random_lists.json", "categorized_lists.json"])
def test_the_papers_files_give_the_papers_lists(shared, name):
    path = shared / "data/nouns" / name
    rows = build(nouns=str(path), set_sizes=[3, 5, 7, 10], conditions="repeat")
    assert [row["first"].split(", ") for row in rows] == [
        each for size in json.loads(path.read_text()).values() for each in size
    ]


@pytest.mark.parametrize("filler", ["intact", "scrambled", "incongruent"])
def test_lengths_are_near_their_names_in_gpt2_tokens(gpt2, filler):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(gpt2 / "tokenizer.json"))
    rows = build(lengths=LENGTHS, fillers=filler, conditions="repeat", sets=1, rotations=1)
    assert [len(tokenizer.encode(" " + row["between"]).ids) for row in rows] == pytest.approx(LENGTHS, rel=0.06)


def test_longer_stories_go_on_from_shorter_ones_and_scrambling_keeps_their_words():
    rows = build(lengths=[99, 435], fillers=["intact", "scrambled"], conditions="repeat", sets=1, rotations=1)
    short, _, long, scrambled = (row["between"] for row in rows)
    assert long.startswith(short.partition("Back at")[0])
    assert scrambled != long and sorted(scrambled.replace(".", "").split()) == sorted(long.replace(".", "").split())


def test_each_frame_differs_from_the_plain_one_in_its_own_way():
    rows = build(
        frames=["plain", "name", "comma", "shuffled-preface", "shuffled-prompt"],
        conditions="repeat",
        sets=1,
        rotations=1,
    )
    changed = [[part for part in ("preface", "between") if row[part] != rows[0][part]] for row in rows]
    assert changed == [[], ["between"], ["preface", "between"], ["preface"], ["between"]]


def test_designs_are_united_without_duplicates():
    rows = build(sets=2, designs=[{"set_sizes": [3, 10]}, {"lengths": [26, 99]}])
    assert Counter((row["set_size"], row["length"]) for row in rows) == {(3, 26): 60, (10, 26): 60, (10, 99): 60}
    assert [row["item"] for row in rows] == list(range(180))


def test_the_seed_decides_the_second_lists():
    assert build(seed=1) == build(seed=1)
    assert [row["second"] for row in build(seed=1)] != [row["second"] for row in build(seed=2)]


def test_ones_own_materials(project):
    rows = build(
        nouns={"mine": str(project.write("nouns.txt", "ice cream\nnull\n007\nNA\ncafé"))},
        set_sizes=2,
        conditions="repeat",
        lengths=12,
        frames={"list": {"preface": "Buy:", "prompt": "Again:"}},
        fillers={"walk": {"text": "We walked to the shop. It was far away. It rained."}},
    )
    assert [row["first"] for row in rows] == ["ice cream, null", "null, ice cream", "007, NA", "café, 007", "NA, café"]
    assert (rows[0]["preface"], rows[0]["between"]) == ("Buy:", "We walked to the shop. It was far away. Again:")


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"set_sizes": 11}, "only 10 nouns, fewer than the set size 11"),
        ({"nouns": [["a", "b"]], "set_sizes": 2}, "2 nouns make only one set of 2.*give 4 nouns"),
        ({"nouns": [["a", "b"], ["b", "a"]], "set_sizes": 2}, "another set that shares no noun"),
        ({"nouns": [["a", "a"]], "set_sizes": 2, "conditions": "permute"}, "permute needs two different nouns"),
        ({"lengths": 2000}, "give about"),
        ({"nouns": "semantik"}, "did you mean 'semantic'"),
    ],
)
def test_impossible_designs_are_refused(params, message):
    with pytest.raises((InputError, ValidationError), match=message):
        build(**params)


def test_load_keeps_items_and_other_columns(project):
    path = project.write(
        "v.csv", 'item,code,k,preface,first,between,second\nx7,007,1,Words:,"a,b , c d",Again:,"b, a"\nx8,NA,2,,a,,b'
    )
    assert Load(path=path).vignettes() == [
        {
            "item": "x7",
            "code": "007",
            "k": 1,
            "preface": "Words:",
            "first": "a, b, c d",
            "between": "Again:",
            "second": "b, a",
        },
        {"item": "x8", "code": "NA", "k": 2, "preface": "", "first": "a", "between": "", "second": "b"},
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("preface,first,second\na,b,c", "no column between"),
        ("preface,first,between,second\n", "no rows"),
        ("preface,first,between,second\nP,a, b,B,a, b", "v.csv:2: 6 cells under 4 column names"),
        ("preface,first,between,second\nP,a,B,a\nP,,B,a", "v.csv:3: first is not a list of nouns"),
        ("item,preface,first,between,second\n1,P,a,B,a\n1,P,b,B,b", "v.csv:3: the item 1 is also at"),
        ("preface,first,between,second\nP,owl lamp river,B,a", "v.csv:2: first has spaces and no commas"),
        ('preface,first,between,second\nP,"a, b",B,"owl, and lamp"', "v.csv:2: 'and lamp' would be one noun"),
        ("word,preface,first,between,second\n1,P,a,B,a", "a column 'word' of their own"),
    ],
)
def test_load_refuses_by_line(project, text, message):
    with pytest.raises(InputError, match=message):
        Load(path=project.write("v.csv", text)).vignettes()


def test_load_drops_a_lists_period_and_keeps_items_apart(project):
    path = project.write(
        "v.csv", "item;x;preface;first;between;second\n1.1;4,5;P;owl, lamp.;B;['a', 'b']\n1.10;NA;P;a;B;a"
    )
    rows = Load(path=path).vignettes()
    assert [(row["item"], row["x"]) for row in rows] == [("1.1", 4.5), ("1.10", None)]
    assert (rows[0]["first"], rows[0]["second"]) == ("owl, lamp", "a, b")


def test_too_many_vignettes_are_refused_before_any_is_built(monkeypatch):
    monkeypatch.setattr("tasks.vignettes.build.cross", None)
    with pytest.raises(InputError, match="this gives 2,484,000 vignettes"):
        Build(lengths=list(range(20, 420)), set_sizes=list(range(2, 11))).check()


def test_adjacent_pairs_are_counted_and_can_be_forbidden():
    def counts(**params):
        rows = build(set_sizes=5, conditions="permute", **params)
        kept = [
            sum(f" {a}, {b}," in f" {row['second']}," for a, b in pairwise(row["first"].split(", "))) for row in rows
        ]
        assert [row["adjacent_pairs"] for row in rows] == kept
        return kept

    assert sum(map(bool, counts())) > 90 and not any(counts(max_adjacent_pairs=0))


def test_pools_can_be_chosen_from_one_table(project):
    path = project.write("n.csv", "noun,Rating,kind\nowl,5,a\ncat,4,a\nrug,4,b\nidea,1,a\nhope,2,a\nluck,NA,a")
    pools = {"high": {"rating": {"min": 4}, "kind": "a"}, "low": {"rating": {"max": 2}}}
    nouns = {label: {"path": path, "where": where} for label, where in pools.items()}
    rows = build(nouns=nouns, set_sizes=2, conditions="repeat", rotations=1)
    assert [(row["nouns"], row["first"]) for row in rows] == [("high", "owl, cat"), ("low", "idea, hope")]


def test_a_filler_without_spaces_grows_with_its_length():
    fillers = {"rain": {"text": "今天下雨了。我们在家里看书。" * 30}}
    rows = Build(fillers=fillers, lengths=[26, 47], sets=1, rotations=1, conditions=["repeat"]).vignettes()
    assert [row["between"].count("。") for row in rows] == [2, 5]
