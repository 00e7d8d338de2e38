"""Which of a machine's engines gets a group."""

from dataclasses import replace

import pytest

from tests import tiny
from vlm_grpo.engines.vllm.mailbox import Mailbox
from vlm_grpo.engines.vllm.messages import Folder
from vlm_grpo.families import family_from_pretrained
from vlm_grpo.records import Sampling

SAMPLING = Sampling(2, 4, ())


@pytest.fixture
def folders(tmp_path_factory):
    return [Folder(tmp_path_factory.mktemp("engine")) for _ in range(2)]


@pytest.fixture
def prompts(tiny_model):
    family = family_from_pretrained(tiny_model("text"))
    return [family.encode(tiny.example(f"Question {number}", [])) for number in range(5)]


def requests(folders):
    return [len(folder.names("request")) for folder in folders]


@pytest.mark.parametrize(("flowing", "wanted"), [(True, [1, 4]), (False, [3, 2])])
def test_groups_go_by_the_load_from_all_ranks_or_in_lockstep_by_turns(folders, prompts, flowing, wanted):
    engine = Mailbox(0, flowing)
    engine.connect(folders)
    folders[0].work().running = 3
    for prompt in prompts:
        engine.submit(prompt, SAMPLING, 0)
    assert engine.poll() == {} and requests(folders) == wanted


def test_later_turns_follow_their_prompt_and_new_engines_get_the_open_jobs(folders, prompts, tmp_path):
    engine = Mailbox(0, flowing=True)
    engine.connect(folders)
    for _ in range(3):
        engine.submit(replace(prompts[0]), SAMPLING, 0)
    assert engine.poll() == {} and requests(folders) == [3, 0]
    engine.connect([])
    engine.submit(prompts[1], SAMPLING, 0)
    engine.connect([Folder(tmp_path)])
    assert requests([Folder(tmp_path)]) == [4]
