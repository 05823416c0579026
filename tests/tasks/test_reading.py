import csv
import gzip
import json
import shutil

import pyarrow.parquet
import pytest

from robertax import UserError
from robertax.recipes import override
from robertax.settings import Settings
from robertax.tasks.catalog import TASKS, find_tasks
from robertax.tasks.dataset import Example, content_hash
from robertax.tasks.kinds import read_examples
from robertax.tasks.labels import learn_labels, named_outputs, require_labels
from robertax.tasks.sets import hold_out, read_sets
from robertax.tasks.splits import find_splits
from tests.task_builders import GLUE, labelled, write_glue, write_race, write_records, write_squad


def read(name, path, needs_gold=True, **overrides):
    return read_examples(TASKS[name], [path], override(Settings(), overrides), needs_gold)


@pytest.mark.parametrize("title", GLUE)
def test_glue_is_read_from_its_official_files_in_which_a_quote_is_text(title, tmp_path):
    (task,), _ = find_tasks(title), write_glue(tmp_path / "glue_data", title, 5)
    splits = find_splits(task, [str(tmp_path)])
    train, test = read(task.name, *splits["train"]), read(task.name, *splits["test"], needs_gold=False)
    texts = [(f'"{record["text"]}', "is a")[: 1 + (title not in ("CoLA", "SST-2"))] for record in labelled(5)]
    assert [example.texts for example in train] == [example.texts for example in test] == texts
    first_two = [0.5, 5.0] if title == "STS-B" else list(task.labels[:2])
    assert [example.gold for example in train[:2]] == first_two
    assert [(example.id, example.gold) for example in test] == [(str(n), None) for n in range(5)]
    assert ("mismatched" in splits) == (title == "MNLI")


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize("title", ["CoLA", "MRPC"])
def test_glue_reads_alike_once_a_spreadsheet_has_quoted_it(title, quoting, tmp_path):
    path = write_glue(tmp_path, title) / "train.tsv"
    official, lines = read(title.lower(), path), path.read_text("utf-8-sig").splitlines()
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter="\t", quoting=quoting).writerows(line.split("\t") for line in lines)
    assert read(title.lower(), path) == official


def test_a_quotation_and_all_of_qqp_keep_their_quotes(tmp_path):
    (tmp_path / "a.tsv").write_text('sentence\tlabel\n"Go."\t1\n')
    assert read("sst2", tmp_path / "a.tsv")[0].texts == ('"Go."',)
    (tmp_path / "a.tsv").write_text('question1\tquestion2\tis_duplicate\n"Why ""a""?"\tb\t1\n')
    assert read("qqp", tmp_path / "a.tsv")[0].texts == ('"Why ""a""?"', "b")


def test_parquet_is_read_by_any_name_and_whatever_its_dates(tmp_path):
    table = pyarrow.table({"text": ["a"], "label": [1], "until": pyarrow.array([2**31 - 1], "date32")})
    pyarrow.parquet.write_table(table, tmp_path / "a.pq")
    assert [(*e.texts, e.gold) for e in read("classify", tmp_path / "a.pq")] == [("a", "1")]
    pyarrow.parquet.write_table(table.append_column("text", [["b"]]), tmp_path / "a.pq")
    with pytest.raises(UserError, match="could each be 'text'"):
        read("classify", tmp_path / "a.pq")


def test_only_qqp_drops_a_broken_line(tmp_path):
    for title in ("QQP", "RTE"):
        with (write_glue(tmp_path, title) / "train.tsv").open("a") as file:
            file.write("\nthe rest of a question\t0\n")
    assert len(read("qqp", tmp_path / "QQP" / "train.tsv")) == 6
    with pytest.raises(UserError, match=r"train.tsv:8: 2 field"):
        read("rte", tmp_path / "RTE" / "train.tsv")


def test_mnli_with_the_hubs_numbers_is_mnli_with_names(tmp_path):
    named = read("mnli", write_glue(tmp_path, "MNLI") / "train.tsv")
    records = [{"premise": e.texts[0], "hypothesis": e.texts[1], "label": n % 2} for n, e in enumerate(named)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "train.parquet")
    for path in (write_records(tmp_path / "train.jsonl", records), tmp_path / "train.parquet"):
        assert content_hash(read("mnli", path)) == content_hash(named) != content_hash(named[1:])


def test_a_models_outputs_are_matched_by_name_and_never_by_a_number_that_is_ambiguous():
    sst2, mnli, numbers = TASKS["sst2"], TASKS["mnli"], ("LABEL_0", "LABEL_1", "LABEL_2")
    assert named_outputs(sst2, numbers[:2], None) == ("negative", "positive")
    assert named_outputs(mnli, numbers, "neutral, contradiction,entailment")[1] == "contradiction"
    with pytest.raises(UserError, match=r"task\.labels"):
        require_labels(mnli, named_outputs(mnli, numbers, None), [], "the model")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffReview ,Stars\r\n"good, ""very""",5\r\n,3\r\n1984,1\r\n\r\n'),
        ("a.csv", 'Stars;Review\n5.0;"good, ""very"""\n 1 ;1984\n'),
        ("a.json", '[{"review": "good, \\"very\\"", "stars": 5},\n {"review": "1984", "stars": 1}]'),
        ("a.tsv", 'review\tstars\ngood, "very"\t5\n1984\t1'),
        ("a.txt", 'review\tstars\ngood, "very"\t5\n1984\t1'),
        ("a.jsonl.gz", '{"review": "good, \\"very\\" ", "stars": 5.0}\n\n{"review": 1984, "stars": "1"}\n'),
    ],
)
def test_the_users_file_reads_alike_however_it_was_saved(name, content, tmp_path):
    (tmp_path / name).write_bytes(
        gzip.compress(content.encode()) if name.endswith("gz") else content.encode()
    )
    examples = read("classify", tmp_path / name, **{"data.text_field": "review", "task.label_field": "stars"})
    assert [(*e.texts, e.gold) for e in examples] == [('good, "very"', "5"), ("1984", "1")]


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("classify", "a.csv", "text,label\na,x\nb,\n", "a.csv:3: the example has no label"),
        ("classify", "a.csv", "text,kind\na,x\n", "no field 'label' among .* --label-field"),
        ("classify", "a.csv", "text,label,label\na,x,y\n", "two columns are named 'label'"),
        ("classify", "a.csv", "text,label\n", "a.csv has no examples"),
        ("classify", "a.txt", "Just some words.\n", "neither JSON Lines nor a table"),
        ("classify", "a.jsonl", '{"text": "a", "label": ["x", "y"]}', "a.jsonl:1: 'label' must be a string"),
        ("sst2", "a.tsv", "sentence\tlabel\na\t2\n", "a.tsv:2: sst2 has no label '2'"),
        ("stsb", "a.tsv", "sentence1\tsentence2\tscore\na\tb\t3,5\n", "a.tsv:2: the score '3,5' is not"),
        ("squad", "a.json", '{"data": [{"paragraphs": [{"qas": [{}]}]}]}', "'context' is missing"),
        ("squad", "a.json", '{"data": [', "a.json:1: not valid JSON"),
        *(
            ("squad2", "a.jsonl", json.dumps({"question": "a", "context": "b", "answer": answer}), message)
            for answer, message in [
                ({"text": None, "answer_start": 5}, "a.jsonl:1: the answer at 5 has no text"),
                ({"text": "b", "answer_start": float("inf")}, "wrong type, at or after .*a.jsonl:1"),
            ]
        ),
        ("squad", "a.jsonl", '{"question": "a", "context": "b", "answers": []}', "only --task squad2 allows"),
        (
            "race",
            "a.txt",
            '{"article": "a", "questions": ["b"], "options": [["c", "d"]], "answers": ["D"]}',
            "question 1 lacks",
        ),
    ],
)
def test_bad_examples_are_refused_by_file_and_line(task, name, content, message, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read(task, tmp_path / name)


def test_labels_are_learned_whatever_their_case_and_a_wrong_column_is_refused():
    def learn(*labels):
        return learn_labels(TASKS["classify"], [Example("a.csv:2", ("a",), label) for label in labels])

    assert learn("Spam", "ham", "spam", "Spam") == ("ham", "Spam")
    assert learn("café", "cafe\u0301", "café", "tea") == ("café", "tea")
    assert learn("f", "e\u0301", "LABEL_2", "1") == ("1", "LABEL_2", "e\u0301", "f")
    with pytest.raises(UserError, match="nothing to learn"):
        learn("a", "A")
    with pytest.raises(UserError, match="--label-field the right one"):
        learn(*map(str, range(300)))


@pytest.mark.parametrize(
    ("label", "doubt"),
    [("yes.", "'yes'"), ("ｙｅｓ", "'yes'"), ("1.00", "'1'"), ("NaN", "a missing"), ("#DIV/0!", "a missing")],
)
def test_a_label_that_may_be_a_slip_is_flagged_with_its_line(label, doubt, capsys):
    labels = ["yes", "yes", "1", "1", "-1", "C", "C++", label]
    learn_labels(TASKS["classify"], [Example(f"a.csv:{n}", ("a",), x) for n, x in enumerate(labels, 2)])
    [warning] = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert f"a.csv:9: {label!r}" in warning and f"looks like {doubt}" in warning


def test_squads_articles_may_come_without_their_wrapper(tmp_path):
    write_squad(tmp_path / "a.json", [("a", "b", "b")])
    write_records(tmp_path / "a.jsonl", json.loads((tmp_path / "a.json").read_text())["data"])
    assert content_hash(read("squad", tmp_path / "a.jsonl")) == content_hash(
        read("squad", tmp_path / "a.json")
    )


def test_a_held_out_set_shares_no_text_with_training():
    examples = [Example("", (str(number % 50),), "x") for number in range(200)]
    train, dev = hold_out(TASKS["classify"], examples)
    assert (len(train), len(dev)) == (180, 20) and not {e.texts for e in train} & {e.texts for e in dev}


def test_both_squads_may_share_a_folder_and_a_folder_of_something_else_is_refused(tmp_path):
    for name in ("train-v1.1", "dev-v1.1", "dev-v2.0"):
        write_squad(tmp_path / f"{name}.json", [("a", "b", "b")])
    assert find_splits(TASKS["squad2"], [str(tmp_path)]) == {"dev": [tmp_path / "dev-v2.0.json"]}
    assert list(find_splits(TASKS["squad"], [str(tmp_path)])) == ["train", "dev"]
    with pytest.raises(UserError, match="different sets, and would be mixed"):
        find_splits(TASKS["race"], [str(tmp_path)])


@pytest.mark.parametrize(
    ("task", "files", "data", "message"),
    [
        ("classify", ["train.csv", "dev.csv"], "*.csv", "would be mixed"),
        ("classify", ["Train_data.csv", "Test_data.csv"], ".", "would be mixed"),
        ("race", ["train/high/1.txt", "test/high/1.txt"], "*", "would be mixed"),
        ("mnli", ["dev.tsv", "dev_matched.tsv"], ".", "may be the same examples"),
        ("wnli", ["RTE/train.tsv"], "RTE", "another task"),
    ],
)
def test_sets_are_never_mixed_or_doubled(task, files, data, message, tmp_path):
    for name in files:
        write_records(tmp_path / name, [])
    with pytest.raises(UserError, match=message):
        find_splits(TASKS[task], [str(tmp_path / data)])


def test_a_test_set_is_scored_whole_or_not_at_all_and_a_dev_set_brings_no_labels_of_its_own(tmp_path):
    def sets():
        return read_sets(TASKS["classify"], find_splits(TASKS["classify"], [str(tmp_path)]), Settings())

    write_records(tmp_path / "train.json", labelled(20))
    write_records(tmp_path / "test.jsonl", [{"text": "a"}])
    assert {split: len(some) for split, some in sets().labelled.items()} == {"train": 18, "dev": 2}
    write_records(tmp_path / "test.jsonl", [*labelled(2), {"text": "a", "label": ""}])
    with pytest.raises(UserError, match=r"test\.jsonl:3: the example has no label"):
        sets()
    (tmp_path / "test.jsonl").unlink()
    write_records(tmp_path / "dev.jsonl", [{"text": "a", "label": 0}])
    with pytest.raises(UserError, match="the training set has no label '0', only noun, verb"):
        sets()


def test_an_answer_whose_start_is_a_little_off_is_found(tmp_path):
    record = {"question": "?", "context": "😀 a b a", "answers": {"text": ["a", "z"], "answer_start": [7, 0]}}
    assert read("squad", write_records(tmp_path / "a.jsonl", [record]))[0].gold == (("a", 6), ("z", None))


def test_korquad_2_is_a_folder_of_files_of_pages(tmp_path):
    answer = {"text": "<li>둘</li>", "answer_start": 4, "html_answer_text": "x", "html_answer_start": 99}
    page = {"title": "t", "url": "u", "context": "<ul><li>둘</li></ul>", "raw_html": "<x>"}
    for name in ("KorQuAD_v1.0_dev", "korquad2.1_dev_00", "korquad2.1_dev_01", "korquad2.1_train_00"):
        (tmp_path / f"{name}.json").write_text(
            json.dumps({"data": [page | {"qas": [{"question": "?", "id": name[-1], "answer": answer}]}]})
        )
    examples = read_examples(
        TASKS["korquad2"], find_splits(TASKS["korquad2"], [str(tmp_path)])["dev"], Settings()
    )
    assert [(e.id, e.gold) for e in examples] == [(id, (("<li>둘</li>", 4),)) for id in "01"]
    shutil.copy(tmp_path / "korquad2.1_dev_00.json", tmp_path / "korquad2.0_dev_00.json")
    with pytest.raises(UserError, match="the same question"):
        read_examples(TASKS["korquad2"], find_splits(TASKS["korquad2"], [str(tmp_path)])["dev"], Settings())


def test_race_keeps_each_questions_level(tmp_path):
    splits = find_splits(TASKS["race"], [str(write_race(tmp_path, 3))])
    examples = read_examples(TASKS["race"], splits["test"], Settings())
    assert [(e.group, e.options[e.gold]) for e in examples] == [
        ("high", "class"),
        ("high", "class"),
        ("middle", "class"),
    ]
