"""Files of nouns as people have them."""

import pytest

from orchestrator import File, InputError, run_task
from tasks.vignettes.build import Build
from tasks.vignettes.nouns import read_pool
from tasks.vignettes.score import Score

SETS = [["null", "ice cream"], ["007", "word"]]


def words(tmp_path, content, name="n.txt", size=2, column=None):
    (tmp_path / name).write_bytes(content.encode())
    return [[noun.word for noun in nouns] for nouns in read_pool(File.of(tmp_path / name), size, column)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("n.txt", "null\nice cream\n007\nword\n"),
        ("n.txt", "\ufeffnull \r\n\r\nice cream\r\n007\r\nword"),
        ("n.txt", "null, ice cream.\n007, word.\n"),
        ("n.txt", "# Pilot 2, stimuli\nnull\nice cream # cold\n007\nword\n"),
        ("n.txt", "Item\nnull\nice cream\n007\nword\n"),
        ("n.txt", "1. null\n2) ice cream\n3. 007\n4.word\n"),
        ("n.txt", "- null\n* ice cream\n• 007\n\u200bword\u200b\n"),
        ("n.txt", "-null\n•ice cream\na) 007\n'word'\n"),
        ("n.txt", "null，ice cream\n007、word\n"),
        ("n.csv", "item,target,set\n1,null,1\n2,ice cream,1\n3,007,2\n4,word,2\n"),
        ("n.csv", "null;ice cream;\n;;\n007;word;\n"),
        ("n.csv", "Noun\nnull\nice cream\n007\nword\n"),
        ("n.csv", "My nouns\n\nnoun\nnull\nice cream\n007\nword\n"),
        ("n.csv", "stimulus,freq\nnull,3\nice cream,NA\n007,1\nword,2\n"),
        ("n.csv", "Title\nconcept,freq\nnull,3\nice cream,1\n007,1\nword,2\n"),
        ("n.csv", '"","x"\n"1","null"\n"2","ice cream"\n"3","007"\n"4","word"\n'),
        ("n.csv", ",0\n0,null\n1,ice cream\n2,007\n3,word\n"),
        ("n.csv", ",word\n0,null\n1,ice cream\n2,007\n3,word\n"),
        ("n.csv", "#,item,noun\n1,a,null\n2,b,ice cream\n3,c,007\n4,d,word\n"),
        ("n.tsv", "WORD\tfrequency\nnull\t1\nice cream\t2\n007\t3\nword\t4\n"),
        ("n.csv", "Nouns\nSet;Noun\na;null\nb;007\na;ice cream\nb;word\n"),
        ("n.csv", "noun,category,rating\nnull,x,1\nice cream,x,2\n007,x,3\nword,y,4\n"),
        ("n.csv", "```csv\nNorms,Values,\nword,n,pos\nnull,1,Noun\nice cream,2,Noun\n007,3,Noun\nword,4,Noun\n```"),
        ("n.json", '{"a": ["null", "ice cream"], "b": ["007", "word"]}'),
        ("n.json", '{"noun": ["null", "ice cream", "007", "word"], "rating": [1, 2, 3, 4]}'),
    ],
)
def test_every_way_of_saving_nouns_reads_the_same(tmp_path, name, content):
    assert words(tmp_path, content, name) == SETS


@pytest.mark.parametrize("header", ["", "noun\n"])
def test_blank_lines_separate_sets(tmp_path, header):
    assert words(tmp_path, f"{header}a\nb\nc\n\nd\ne\nf\n") == [["a", "b", "c"], ["d", "e", "f"]]


def test_digits_and_names_are_nouns_too(tmp_path):
    assert words(tmp_path, "1\n2\n3\n4\n") == [["1", "2"], ["3", "4"]]
    assert words(tmp_path, "Oslo\nLima\nU.S.\nRome\n") == [["Oslo", "Lima"], ["U.S.", "Rome"]]


def test_a_column_can_be_named(tmp_path):
    assert words(tmp_path, "Dutch,English\nuil,owl\nkat,cat\n", column="english") == [["owl", "cat"]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\nb\nc, d\ne\n", "3: some lines have one noun and others several"),
        ("word,kind\ncat,animal\n", "1: 'word' could be a noun or a column's name"),
        ("Pilot 2 stimuli\nowl\nlamp\n", "1: 'Pilot 2 stimuli' could be a title"),
        ("word list\nowl\ncat\n", "1: 'word list' could be a title"),
        ("item,target\nA1,owl\nA2,cat\n", "1: 'item' could be a noun or a column's name"),
        ("owl, lamp, and river\n", "1: 'and river' would be one noun"),
        ("Animals\nowl\ncat\n", "1: 'Animals' could be a title"),
        ("list1,list2\nowl,lamp\ncat,desk\n", "1: 'list1, list2' could be a title or a header"),
        ("owl\t12\nlamp\t3\n", "1: numbers stand beside the nouns"),
        ("owl 12\nlamp 3\n", "1: numbers stand beside the nouns"),
        ("owl lamp river\ncat desk road\n", "1: 'owl lamp river' could be one noun or a set"),
        ("one: owl, lamp\ntwo: cat, desk\n", "1: a label with a colon"),
        ("a\nb\nc\n\nd\ne\n", "5: blank lines divide the nouns into groups of 3 and 2"),
        ("dutch,english,n\nuil,owl,1\n", "1: it is unclear which column"),
        ("# nothing\n", " there are no nouns"),
    ],
)
def test_what_is_ambiguous_is_refused_by_line(tmp_path, content, message):
    with pytest.raises(InputError, match=rf"n\.txt:{message}"):
        words(tmp_path, content)


def test_a_nouns_own_columns_are_carried_into_words(tiny_gpt2, tmp_path):
    (path := tmp_path / "n.csv").write_text("Word;Conc.M;length\nowl;4,5;3\nlamp;5;4\nidea;1,25;4\nhope;NA;4\n")
    vignettes = run_task(Build.model_validate({"nouns": path, "set_sizes": 2}), tmp_path)
    rows = run_task(Score.model_validate({"model": tiny_gpt2, "vignettes": vignettes}), tmp_path).table("words")
    assert {(row["word"], row["conc.m"], row["noun_length"], row["length"]) for row in rows.to_pylist()} == {
        ("owl", 4.5, 3, 26),
        ("lamp", 5, 4, 26),
        ("idea", 1.25, 4, 26),
        ("hope", None, 4, 26),
    }


@pytest.mark.parametrize(
    ("name", "count", "first"),
    [
        ("concreteness.txt", 2000, "angelfish"),
        ("nouns_arbitrary.txt", 478, "ABSENCE"),
        ("nouns_categorized.txt", 1024, "WINDOW"),
    ],
)
def test_published_pools(shared, name, count, first):
    nouns = [noun for nouns in read_pool(File.of(shared / "data/nouns" / name), 10) for noun in nouns]
    assert (len(nouns), nouns[0].word) == (count, first)
