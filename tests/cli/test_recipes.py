import pytest

from tests.launching import ROOT
from vlm_grpo.cli.recipes import parse_command
from vlm_grpo.cli.trainers import parse_flags, read_flags
from vlm_grpo.config.defaults import choose_validation
from vlm_grpo.config.policy import PolicyFlags
from vlm_grpo.errors import ConfigError
from vlm_grpo.training.build import FLAG_GROUPS
from vlm_grpo.training.inputs import completed


@pytest.fixture
def recipe(tmp_path):
    def write(text, encoding="utf-8"):
        (tmp_path / "recipe.yaml").write_bytes(text.encode(encoding))
        return ["--config", str(tmp_path / "recipe.yaml")]

    return write


MEANT = {
    "reward_weights: [1, 1e-1]": [1.0, 0.1],
    "max_steps: 2.0": 2,
    "max_pixels: 1e6": 1_000_000,
    "max_completion_length: 1_024": 1024,
    "max_tokens_per_micro_batch: 1.6e4": 16_000,
    "pad_to_multiple_of: auto": "auto",
    "eval_dataset_name:": [],
    "seed: 010": 10,
    "data_seed: 0x10": 16,
    "learning_rate: 1e-6": 1e-6,
    "max_grad_norm: .inf": float("inf"),
    "output_dir: 2026-12-25": "2026-12-25",
    "run_name: 1.10": "1.10",
    "model_revision: 0123456": "0123456",
    "dataset_name: 2024": ["2024"],
    "dataset_config: no": "no",
    "vllm_device: 7": "7",
    "save_strategy: no": "no",
    "eval_strategy: false": "no",
    "report_to: off": "none",
    "use_vllm: on": True,
    "share_prompt: 'false'": False,
    "scale_rewards: false": False,
    "resume_from_checkpoint: no": False,
    "deepspeed: false": None,
    "max_prompt_length: null": None,
    "system_prompt: None": None,
    "solution_column: none": "none",
    "question_template: ''": "",
    "optim_target_modules: [attn, mlp]": ["attn", "mlp"],
    "lr_scheduler_kwargs: {min_lr: 1e-7, day: 2026-12-25, id: '1'}": {"min_lr": 1e-7, "day": "2026-12-25", "id": "1"},
    """chat_template_kwargs: '{"enable_thinking": false}'""": {"enable_thinking": False},
    "eval_sampling: {2024: &many {n: 16}, b: {<<: *many}}": {"2024": {"n": 16}, "b": {"n": 16}},
    "num-generations: 4": 4,
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_values_are_read_as_their_writer_meant(recipe, encoding):
    values = read_flags("train", FLAG_GROUPS, recipe("\r\n".join(MEANT), encoding))
    meant = {line.partition(":")[0].replace("-", "_"): value for line, value in MEANT.items()}
    assert repr(values) == repr(meant)  # 2 == 2.0, and 1 == True


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_steps: 2.5", "Line 2 of .*recipe.yaml, max_steps: '2.5' is not a whole number"),
        ("max_steps: true", "not a whole number"),
        ("learning_rate: 0,001", "not a number"),
        ("temperature:", "there is no value"),
        ("use_vllm: maybe", "yes/no"),
        ("save_strategy: often", "not one of: no, steps"),
        ("report_to: [wandb, wand]", "'wand' is not one of"),
        ("seed: [1, 2]", "one value, not a list"),
        ("reward_weights: [1, null]", "each item"),
        ("question_template: {question}", "put it in quotes"),
        ("eval_sampling: 16", "not a JSON object"),
        ("learning_rat: 1", "unknown key learning_rat. Did you mean learning_rate"),
        ("gpus: 8", "Only `vlm-grpo plan` takes it"),
        ("ranks: 2", "Only `vlm-grpo plan` takes it.*torchrun"),
        ("eval_sampling: &loop {a: *loop}", "eval_sampling"),
        ("output_dir: [", "Cannot read the recipe"),
    ],
)
def test_a_value_that_its_flag_would_refuse_is_refused_with_its_line(recipe, line, message):
    with pytest.raises(ConfigError, match=message):
        read_flags("train", FLAG_GROUPS, recipe(f"beta: 0\n{line}"))


@pytest.mark.parametrize("word", ["no", "off", "False"])
def test_every_spelling_of_false_turns_off_a_flag_that_takes_a_mapping(recipe, word):
    values = read_flags("train", FLAG_GROUPS, recipe(f"deepspeed: {word}\nvllm_engine_kwargs: {word}"))
    assert values == {"deepspeed": None, "vllm_engine_kwargs": None}


@pytest.mark.parametrize(
    ("lines", "message"), [("beta: 1\nbeta: 2", "sets beta more than once"), ("share_prompt:", "there is no value")]
)
def test_an_ambiguous_recipe_is_refused(recipe, lines, message):
    with pytest.raises(ConfigError, match=message):
        read_flags("train", FLAG_GROUPS, recipe(lines))


def test_another_command_takes_the_keys_that_it_has_flags_for(recipe):
    argv = recipe("beta: 1\nmax_prompt_length: null\nseed: null\nmax_pixels: 1e5\nreward_weights: [2]\ndtype: float16")
    args, _ = parse_command(PolicyFlags, "eval", None, argv, ignored=["dtype"])
    assert (args.max_prompt_length, args.seed, args.max_pixels, args.dtype) == (None, 0, 100_000, "auto")
    assert args.reward_weights == [2]
    args, _ = parse_command(PolicyFlags, "eval", None, [*argv, "--reward-funcs", "math", "count", "--max_pixels", "7"])
    assert (args.reward_weights, args.max_pixels) == (None, 7)
    for path in ROOT.glob("launch/*.yaml"):
        parse_command(PolicyFlags, "eval", None, ["--config", str(path)])


@pytest.mark.parametrize(
    ("lines", "schedule"),
    [
        ("save_steps: 7\nload_best_model_at_end: true", ("steps", 7, True)),
        ("save_strategy: epoch", ("epoch", 10, True)),
        ("eval_steps: 3\neval_on_start: false", ("steps", 3, False)),
    ],
)
def test_a_validation_set_with_no_schedule_runs_with_every_save(recipe, lines, schedule):
    args = parse_flags("train", FLAG_GROUPS, recipe(f"eval_dataset_name: held.json\n{lines}"))[-1]
    choose_validation(args, rows=1000, held_out=10, saved={})
    assert (args.eval_strategy, args.eval_steps, args.eval_on_start) == schedule
    assert (args.metric_for_best_model, args.greater_is_better) == ("eval_mean", True)


def test_a_lora_flag_turns_lora_on_unless_it_is_turned_off(recipe):
    assert completed(read_flags("train", FLAG_GROUPS, recipe("lora_r: 8")))["use_peft"]
    assert not completed(read_flags("train", FLAG_GROUPS, [*recipe("lora_r: 8"), "--use_peft", "false"]))["use_peft"]
