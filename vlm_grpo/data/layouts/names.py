"""The column names that are recognised. A role's tiers are tried in order; two names in one tier must agree."""

import re
from functools import lru_cache

PROMPT = (("prompt",),)
CONVERSATION = (("messages", "conversations", "conversation"), ("message", "texts"))  # those two if they hold turns
PROBLEM = (("problem", "question", "query"), ("instruction", "input", "question_text"), ("problem_text",), ("text",))
SOLUTION = (
    ("solution", "answer", "ground_truth", "groundtruth", "reward_model", "gt_answer", "final_answer", "gold"),
    ("correct_answer", "gold_answer", "gt"),
    ("multiple_choice_answer",),
    ("correct_choice_idx", "answer_idx", "answer_index", "correct_index", "correct_option", "correct_choice", "cop"),
    ("answer_key", "answer_label"),
    ("response", "output", "completion"),
    ("label", "target"),
)
ANSWERS = (("answers",), ("accepted_answers", "gold_answers", "gt_answers", "ground_truths", "direct_answers"))
OPTIONS = (
    ("choices",),
    ("options",),
    ("answer_choices", "answer_options", "option", "candidates", "answer_candidates", "choice_list", "alternatives"),
)
OPTION_SERIES = re.compile(r"(?:(option|choice|answer|candidate|ans|opt|op|a(?=0|[1-9]))_?)?([a-z]|(?<=.)\d{1,2})")
WORKED = (("worked_answer",), ("cot",), ("response",), ("completion",), ("output",))
SYSTEM = (("system",), ("system_prompt",))
IMAGE = (
    ("images", "image", "decoded_image"),
    ("image_path", "image_paths", "image_file", "image_files", "image_filename", "img", "img_path", "imagepath"),
    ("file_name", "file_names", "filename", "image_name", "picture", "photo", "image_base64", "image_bytes"),
    ("imgname", "img_name", "imagename", "img_file", "img_filename", "figure_path"),
    ("image_url", "image_urls"),
)
IMAGE_SERIES = re.compile(r"(?:image|img)_?\d+|\w+_file_name")  # one image per column, taken in order
IMAGE_REFERENCE = re.compile(
    r"(?:image|img|pic(?:ture)?|[pf]h?oto|fig(?:ure)?|diagram|screenshot|bild|imagen|图片|图像)s?"
    r"(?:_?(?:u?id|idx|index|path|file|(?:file_?)?name|key|url|link|width|height|size|w|h)s?)?"
)
VIDEO = (
    ("videos", "video"),
    ("video_path", "video_paths", "video_file", "video_files", "video_filename"),
    ("video_name", "video_names"),
    ("video_url", "video_urls"),
)
VIDEO_REFERENCE = re.compile(
    r"(?:video|vid|clip|youtube)s?(?:_?(?:u?id|idx|index|path|file|(?:file_?)?name|key|url|link|duration)s?)?"
)
CUT_NAME = re.compile(  # with neither prefix, it may be a label for a reward
    r"(video_|clip_)?(?:(?:start|begin|end)(?:_?(?:time|s|sec|second|ms|frame)s?)?|time_?(?:range|span)|timestamps)"
)
RATE_NAMES = ("sample_fps", "video_fps", "fps", "frame_rate")  # of a list of frames
AUDIO = re.compile(r"audios?(?:_?(?:path|file|url|name)s?)?")

# Extra columns that the package itself reads, and so must find however the header spells them.
READ_LATER = ("choices", "options", "answers", "grader", "cluster_id", "rank_in_cluster", "cluster_size", "sample_id")

SHOWN_NAMES = ("instruction", "passage", "paragraph", "context", "hint")  # a part of the question, and put before it
# Columns that a question may need. `check` says so when a prompt leaves them out.
CONTEXT_NAMES = ("hint", "context", "passage", "table", "unit", "system", "system_prompt", "instruction", "question")

QUESTION_NAMES = frozenset(name for role in (PROMPT, CONVERSATION, PROBLEM) for tier in role for name in tier)
GOLD_NAMES = frozenset(name for tier in SOLUTION for name in tier)
INDEX_NAMES = frozenset(SOLUTION[3])
WEAK_GOLD_NAMES = {*SOLUTION[-2], *SOLUTION[-1]}  # they give way to a list of accepted answers
IMAGE_NAMES = frozenset(name for tier in IMAGE for name in tier)
KNOWN_NAMES = QUESTION_NAMES | GOLD_NAMES | IMAGE_NAMES | {*READ_LATER, "history", "system", "cot", "worked_answer"}


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    """`Ground Truth`, `groundTruth` and `GROUND-TRUTH` are all `ground_truth`."""
    return re.sub(r"[\W_]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", column)).strip("_").lower()
