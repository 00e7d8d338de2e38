"""Published chat templates, with a perfect completion in each model's own style: from the row to its rewards."""

import json
from dataclasses import replace
from functools import cache

import pytest
from tokenizers.processors import TemplateProcessing

from tests import tiny
from tests.tools.scripted import TAGS, play, real_template
from tests.tools.test_dialects import echo, xml_call
from vlm_grpo.data import Examples, PromptStyle, load_rows, read_example
from vlm_grpo.errors import DataError
from vlm_grpo.families import load_family
from vlm_grpo.records import Completion, Group
from vlm_grpo.rewards import Scorer, find_answer, resolve_reward
from vlm_grpo.tools import Toolbox
from vlm_grpo.tools.recorded import Recordings
from vlm_grpo.training.sft.batches import Collator

SPECIAL = ["<|channel>", "<channel|>", "<|think|>", "<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", '<|"|>']
SPECIAL += ["<|begin_of_box|>", "<|end_of_box|>", "<|user|>", "<|assistant|>", "[THINK]", "[/THINK]"]
ANSWER, BOX = "<answer>3</answer>", "<|begin_of_box|>3<|end_of_box|>"
ROW = {"problem": "1 + 2?", "solution": "3"}
ONLY_TAGS = PromptStyle(question_template="{question} Put the answer in <answer> tags.")
THINKING_OFF = {"enable_thinking": False}


@cache
def built(kind):
    model, processor = tiny.build(kind)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.add_tokens(TAGS)
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    return model.config, processor


def family_of(template, kind="text", **options):
    options["chat_template"] = real_template(template)
    return load_family(*built(kind), chat_template_kwargs=options)


def rewards(family, group):
    scored = Scorer(["count", "format"]).score([group], family.decode([group]), "original", 100)[0]
    return list(zip(*scored.rewards.values(), strict=True))


def rewards_of(family, example, *texts):
    completions = [Completion.of(family.tokenizer.encode(text + "<|im_end|>"), None, False) for text in texts]
    return rewards(family, Group(family.encode(example), completions, 0))


def target(family, example):
    return family.tokenizer.decode(Collator(family, None, Recordings(family, None)).encode(example)[1].ids)


OPENED, OWN = f"It is 7 or 3.\n</think>\n\n{ANSWER}", f"<think>It is 7 or 3.</think>\n{ANSWER}"
CHANNEL = f"<|channel>thought\nIt is 7 or 3.<channel|>{ANSWER}"
STYLES = [
    *[(name, "assistant\n<think>\n", OPENED) for name in ("qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "qwen3_8")],
    *[(name, "assistant\n", OWN) for name in ("qwen2_5_vl", "qwen3_vl", "qwen3")],
    *[(name, "<|turn>model\n", CHANNEL) for name in ["gemma4", *(f"gemma4_v{number}" for number in range(2, 11))]],
    ("gemma3", "model\n", OWN),
    ("smolvlm", "Assistant:", f" {OWN}"),
    ("glm4moe", "<|assistant|>", f"<think>It is 7 or 3.</think><answer>Not 7. It is {BOX}.</answer>"),
    ("glm4moe", "<|assistant|>", f"\n<think>It is 7 or 3.</think>\nOf 7 sums, this gives {BOX}."),
    ("glm5", "<|assistant|><think>", f"It is 7 or 3.</think>{BOX}"),
    ("mistral_medium_3_5", "[/INST]", f"[THINK]It is 7 or 3.[/THINK]{ANSWER}"),
]


@pytest.mark.parametrize(("template", "end", "perfect"), STYLES, ids=[style[0] for style in STYLES])
def test_a_perfect_completion_and_the_taught_one_get_every_reward(template, end, perfect):
    family = family_of(template, "qwen3_vl" if template == "smolvlm" else "text")
    example = read_example(ROW | {"worked_answer": "<think>Add.</think>" + ANSWER}, 0)
    assert family.encode(example).text.endswith(end)
    unfinished = perfect[: perfect.index("It is")] + f"It is {ANSWER} {BOX}"
    texts = perfect, target(family, example), perfect.replace("3", "4"), unfinished
    assert rewards_of(family, example, *texts) == [(1, 1), (1, 1), (0, 1), (0, 0)]


@pytest.mark.parametrize("name", ["accuracy", "math", "boxed", "vqa", "anls", "relaxed"])
def test_graders_read_a_familys_markers_in_text_from_anywhere(name):
    right = [f"<think>7</think><answer>Of 7, it is {BOX}.</answer>", "<|channel>thought\nIt is 7<channel|>\\boxed{3}"]
    wrong = [text.replace("3", "4").replace("7", "3") for text in right]
    wrong += [f"<answer>{BOX} or 4</answer>", "<|channel>thought\n<answer>3</answer>"] * (name != "boxed")
    assert resolve_reward(name)(right + wrong, solution=["3"] * (2 + len(wrong))) == [1, 1] + [0] * len(wrong)
    assert list(map(find_answer, right)) == ["3", "3"]


def test_gemma_is_asked_and_taught_in_its_own_markers_unless_thinking_is_turned_off():
    example = read_example(ROW | {"worked_answer": "<think>Add.</think>" + ANSWER}, 0)
    family = family_of("gemma4")
    prompt = family.encode(example)
    assert "<|think|>" in prompt.text and "as <|channel>thought\nreasoning<channel|><answer>" in prompt.text
    assert family.tokenizer.convert_tokens_to_ids("<channel|>") in prompt.ids
    assert target(family, example) == f"<|channel>thought\nAdd.<channel|>{ANSWER}<|im_end|>"
    family = family_of("gemma4", **THINKING_OFF)
    assert "<think>reasoning</think>" in family.encode(example).text
    assert target(family, example) == f"<think>Add.</think>{ANSWER}<|im_end|>"


@pytest.mark.parametrize("template", ["qwen3_5_nothink", "qwen3_5_think", "qwen3", "gemma4_v10", "glm5"])
def test_a_closed_think_block_is_neither_asked_for_nor_taught_nor_rewarded_again(template):
    family, worked = family_of(template, **THINKING_OFF), {"worked_answer": "<think>Add.</think>" + ANSWER}
    for refused in (read_example(ROW, 0), read_example(ROW | worked, 0, ONLY_TAGS)):
        with pytest.raises(DataError, match="Row 0.*has closed that already.*enable_thinking"):
            target(family, refused)
    example = read_example(ROW, 0, ONLY_TAGS)
    assert rewards_of(family, example, target(family, example), OWN) == [(1, 1), (1, 0)]


def test_a_prompt_that_asks_for_no_think_block_leaves_the_template_as_it_is():
    example = read_example(ROW, 0, ONLY_TAGS)
    assert family_of("qwen3_5_nothink").encode(example).text.endswith("<think>\n\n</think>\n\n")
    assert target(family_of("qwen3_5_think"), example) == f"\n</think>\n\n{ANSWER}<|im_end|>"


GEMMA_CALL = '<|tool_call>call:echo{text:<|"|>hi<|"|>}<tool_call|>'


@pytest.mark.parametrize(
    ("template", "turns"),
    [
        ("qwen3_5_nothink", ["Hm.\n</think>\n\n" + xml_call("hi", "echo", "text"), f"So.\n</think>\n\n{ANSWER}"]),
        ("gemma4", [f"<|channel>thought\nHm.<channel|>{GEMMA_CALL}", f"<|channel>thought\nSo.<channel|>{ANSWER}"]),
        ("gemma4_v10", [f"<|channel>thought\nHm.<channel|>{GEMMA_CALL}", f"So.<channel|>{ANSWER}"]),
    ],
)
def test_every_turn_of_an_episode_thinks_as_the_prompt_asks(template, turns):
    family = family_of(template)
    group = play(family, [turns], [echo], example=read_example(ROW, 0))
    (live,) = group.completions
    assert [made.result for made in live.calls] == ["hi"] and rewards(family, group) == [(1, 1)]
    assert "</think>" not in family.template.decode(live.replies[0].ids)
    recorded = Recordings(family, None).completion(replace(group.example, episode=live.messages), [])
    assert [family.template.decode(each.ids).count("</think>") for each in recorded.turns] == [1, 1]


def test_a_tools_think_tag_does_not_become_gemmas_marker():
    family = family_of("gemma4")
    script = [GEMMA_CALL.replace("hi", "<think></think>"), "3"]
    (completion,) = play(family, [script], [echo], example=read_example(ROW, 0)).completions
    assert "<think></think>" in family.tokenizer.decode(completion.replies[0].ids)


def begun(words, question="1 + 2? Reason in <think> tags."):
    turns = [{"role": "user", "content": question}, {"role": "assistant", "content": words}]
    return read_example({"prompt": turns, "solution": "3"}, 0)


@pytest.mark.parametrize(
    ("template", "example", "end", "perfect"),
    [
        ("qwen3_vl", begun("Step by step.\n<think>"), "assistant\nStep by step.\n<think>", f"Add.</think>{ANSWER}"),
        ("qwen3_vl", begun("<think>Let me"), "assistant\n<think>Let me", f" add.</think>{ANSWER}"),
        ("qwen3_vl", begun("<think>Add.</think><answer>"), "</think><answer>", "3</answer>"),
        ("qwen3_5_nothink", begun("<think>Let me", "1 + 2?"), "assistant\n<think>\nLet me", f" add.</think>{ANSWER}"),
        ("qwen3_5_think", begun("Let me"), "assistant\n<think>\nLet me", f" add.</think>{ANSWER}"),
        ("qwen3_5_think", begun("<answer>", "1 + 2?"), "<think>\n\n</think>\n\n<answer>", "3</answer>"),
        ("gemma4", begun("<think>Let me"), "model\n<|channel>thought\nLet me", f" add.<channel|>{ANSWER}"),
        ("smolvlm", begun("<think>"), "Assistant: <think>", f"Add.</think>{ANSWER}"),
    ],
)
def test_the_model_goes_on_from_a_final_assistant_turn(template, example, end, perfect):
    family = family_of(template, "qwen3_vl" if template == "smolvlm" else "text")
    assert family.encode(example).text.endswith(end)
    assert rewards_of(family, example, perfect, "3") == [(1, 1), (0, 0)]


def test_a_files_prompt_keeps_a_final_assistant_turn_only_if_it_ends_by_opening_a_block(tmp_path):
    turns = [
        [{"role": "user", "content": "1 + 2?"}, {"role": "assistant", "content": said}] for said in ("So:<think>", OWN)
    ]
    (tmp_path / "rows.json").write_text(json.dumps([{"prompt": each, "answer": "3"} for each in turns]))
    family, examples = family_of("qwen3_vl"), Examples(load_rows(str(tmp_path / "rows.json")))
    assert [family.encode(each).text.partition("assistant\n")[2] for each in examples] == ["So:<think>", ""]
    with pytest.raises(DataError, match="has no answer to train on"):
        target(family, examples[0])


@pytest.mark.parametrize(("words", "right"), [(f"<think>Add.</think>{ANSWER}", ANSWER), ("It is \\boxed{", "3}")])
def test_only_what_the_model_wrote_of_an_answer_counts(words, right):
    found = rewards_of(family_of("qwen3_vl"), begun(words), right, "", "4}")
    assert [accuracy for accuracy, _ in found] == [1, 0, 0]


@pytest.mark.parametrize(("kind", "template"), [("qwen3_vl", "qwen3_vl"), ("smolvlm", "smolvlm")])
def test_a_prompt_that_the_processor_has_templated_is_used_as_it_is(kind, template):
    family, plain = family_of(template, kind), tiny.example(images=[tiny.noise_image(0), tiny.noise_image(1)])
    wanted = family.encode(plain)
    row = {"prompt": wanted.text, "images": plain.images}
    found = family.encode(read_example(row, 0))
    assert (found.ids, found.engine_ids) == (wanted.ids, wanted.engine_ids)
    Toolbox.of(None, [echo]).attach(family)
    for example in (read_example(row, 0), begun("So")):
        with pytest.raises(DataError, match="tools need the chat template to write the whole prompt"):
            family.encode(example)


CHAT = "<|im_start|>user\n{}1 + 2?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "style"),
    [
        ({"problem": CHAT.format("")}, None),
        ({"prompt": CHAT.format("")}, PromptStyle(system_prompt="Be brief.")),
        ({"prompt": CHAT.format(""), "image": tiny.noise_image(0)}, None),
        ({"prompt": CHAT.format("<image>"), "image": tiny.noise_image(0)}, None),
        ({"problem": "<start_of_turn>user\n1 + 2?<end_of_turn>\n<start_of_turn>model\n"}, PromptStyle(None, "")),
    ],
)
def test_any_other_templated_question_is_refused(row, style):
    with pytest.raises(DataError, match="Row 0.*already in a chat template"):
        family_of("qwen3_vl", "qwen3_vl").encode(read_example(row, 0, style))


def test_a_question_that_quotes_a_chat_stays_text():
    family = family_of("qwen3_vl")
    ids = family.encode(read_example({"problem": "Explain " + CHAT.format("")}, 0)).ids
    assert ids.count(family.tokenizer.eos_token_id) == 1


def test_a_templated_string_gets_no_second_start_token():
    model, tokenizer = tiny.build("text")
    tokenizer.bos_token = start = "<|im_start|>"
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        f"{start} $A", None, [(start, tokenizer.bos_token_id)]
    )
    family = load_family(model.config, tokenizer)
    for text in ("Hi", start + "Hi"):
        assert tokenizer.decode(family.encode(read_example({"prompt": text}, 0)).ids) == start + "Hi"
