from collections import defaultdict

from tests.rewards.test_scorer import rollout
from vlm_grpo.distributed.ranks import Ranks
from vlm_grpo.rewards import Scorer
from vlm_grpo.training.rollout_metrics import fill_completions_table


def filled(*batches):
    table = defaultdict(list, rewards=defaultdict(list), extra=defaultdict(list))
    for texts, extras in batches:
        groups = Scorer(["format"]).score([rollout(0, "1", prompt="Plain")], [texts], "original", 8)
        fill_completions_table(table, groups, extras, False, Ranks())
    return table


def test_the_table_that_is_uploaded_holds_no_credentials(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "open-sesame")
    table = filled((["It is open-sesame", "2"], {"seen": ["open-sesame", ""]}))
    assert (table["completion"], table["extra"]["seen"]) == (["It is <REDACTED>", "2"], ["<REDACTED>", ""])


def test_a_column_that_a_rollout_does_not_log_stays_beside_its_rows():
    assert filled((["1", "2"], {"seen": ["a", "b"]}), (["3", "4"], {}))["extra"]["seen"] == ["a", "b", None, None]
