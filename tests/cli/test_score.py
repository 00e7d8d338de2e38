import io
import json

import pytest

from tests.data.samples import jsonl
from tests.rewards.judge.test_faults import mock as mock
from vlm_grpo.cli import main

ROWS = [
    {"id": "a", "completion": "<answer>2√3</answer>", "solution": "2√{3}", "note": "line\u2028separator"},
    {"id": 7, "completion": [{"role": "assistant", "content": "B"}], "solution": "A", "choices": ["x", "y"]},
    {"completion": "1", "solution": ""},
]


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r\n")])
def test_it_prints_a_line_a_row_and_a_summary(tmp_path, capsys, encoding, line_end):
    file = tmp_path / "rows.jsonl"
    file.write_bytes(line_end.join(json.dumps(row, ensure_ascii=False) for row in ROWS).encode(encoding))
    assert main(["score", str(file), "--reward", "accuracy"]) == 0
    out, err = capsys.readouterr()
    assert out == '{"id": "a", "reward": 1.0}\n{"id": 7, "reward": 0.0}\n{"id": 2, "reward": null}\n'
    assert "3 rows, mean 0.5000, 1 not graded" in err and "unreadable golds: 1" in err and "math 1, choice 1" in err


def test_a_users_function_gets_the_columns_and_its_failure_names_the_line(tmp_path, capsys, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text("def inverse(n, **kwargs): return [1 / value for value in n]")
    file = tmp_path / "rows.jsonl"
    command = ["score", str(file), "--reward", f"{tmp_path}/mine.py:inverse"]
    file.write_text('{"completion": "", "n": 4}\n')
    assert main(command) == 0 and json.loads(capsys.readouterr().out)["reward"] == 0.25
    file.write_text('{"completion": "", "n": 4}\n\n{"completion": "", "n": 0}\n')
    assert main(command) == 1 and "Line 3 of" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "no rows"),
        (b'{"completion": "1", "solution": 1}\n{"comp', "Line 2 of"),
        (b"[1]", "not an object"),
        (b'{"output": "1"}', "no `completion`. It has: output"),
        (b'{"completion": "1", "answer": 1}', "has `solution`"),
        (b'{"completion": ["1", "2"], "solution": 1}', "each completion a row"),
    ],
)
def test_a_bad_file_gets_a_message(tmp_path, capsys, content, message):
    if content is not None:
        (tmp_path / "rows.jsonl").write_bytes(content)
    assert main(["score", str(tmp_path / "rows.jsonl"), "--reward", "math"]) == 1
    out, err = capsys.readouterr()
    assert message in err and not out


def test_a_gold_keeps_its_spelling_from_any_source(tmp_path, capsys, monkeypatch):
    line = b'{"completion": "\\\\boxed{1.50}", "solution": 1.50}'
    (tmp_path / "rows.log").write_bytes(line)
    (tmp_path / "rows.csv").write_text("completion;solution\n\\boxed{1.50};1.50\n")
    (tmp_path / "recipe.yaml").write_text("reward_funcs: [format, boxed]\nlearning_rate: 1e-6\n")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(line)))
    monkeypatch.chdir(tmp_path)
    for source in ("-", "rows.log", "rows.csv"):
        assert main(["score", source, "--config", "recipe.yaml"]) == 0
        assert capsys.readouterr().out == '{"id": 0, "reward": 1.0}\n'


def test_accepted_answers_and_options_are_read_as_in_training(tmp_path, capsys):
    rows = [
        {"completion": "Teal", "answers": ["blue green", "teal"]},
        {"completion": "red", "answers": ["blue green", "teal"]},
        {"completion": "B", "solution": 1, "choices": ["red", "blue"]},
    ]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert main(["score", str(file), "--reward", "accuracy", "--gold_format", "index0"]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0, 1]


def test_headers_match_in_any_case(tmp_path, capsys):
    (file := tmp_path / "rows.csv").write_text("COMPLETION,SOLUTION\n7,7\n7,8\n")
    assert main(["score", str(file), "--reward", "accuracy"]) == 0
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0]


def test_golds_that_could_mean_two_things_get_a_warning(tmp_path, caplog):
    rows = [{"completion": "NYC", "solution": ["NYC", "New York"]}]
    assert main(["score", jsonl(tmp_path / "rows.jsonl", rows), "--reward", "accuracy"]) == 0
    assert "rename its column to `answers`" in caplog.messages[0]


def test_the_judge_gets_the_question_and_the_gold_or_the_user_is_told(tmp_path, capsys, caplog, mock):
    def score(**columns):
        caplog.clear()
        file = jsonl(tmp_path / "rows.jsonl", [{"completion": "a cat"} | columns])
        return main(["score", file, "--reward", "judge", "--judge_url", mock.url])

    for name in ("query", "Question", "PROMPT"):
        assert score(**{name: f"What {name}?"}, Solution="feline") == 0 and "the judge gets no" not in caplog.text
        sent = json.loads(mock.requests[-1]["messages"][-1]["content"])
        assert (sent["question"], sent["reference_answers"]) == (f"What {name}?", ["feline"])
    assert score(question="Q", answer="feline") == 1 and "If `answer` holds the gold" in capsys.readouterr().err
    assert score(question="Q", answer="a cat", solution="") == 0 and "the judge gets no gold" in caplog.text
    assert score(ask="Q", solution="feline") == 0 and "the judge gets no question" in caplog.text
