"""Which of a row's columns plays which role."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import islice, takewhile
from string import ascii_lowercase
from typing import Any

from vlm_grpo.data.layouts import names
from vlm_grpo.data.layouts.chat import VIDEO_MARKER, as_turns, is_video_part
from vlm_grpo.data.layouts.golds import as_text, is_blank
from vlm_grpo.data.layouts.names import plain_name
from vlm_grpo.data.layouts.refs import Folders, frame_rate, looks_like_video, read_refs, read_video_refs
from vlm_grpo.data.rows import LayoutError, Row, VideoRef

NONE = "none"  # as a column flag: the data has no such column
PATTERN_FIELD = re.compile(r"\{([^{}:]+)(?::(0\d{1,2})d?)?\}")
Tiers = tuple[tuple[str, ...], ...]


@dataclass(frozen=True)
class ColumnFlags:
    image: str | None = None
    problem: str | None = None
    solution: str | None = None
    options: str | None = None
    answers: str | None = None
    image_pattern: str | None = None
    video: str | None = None
    video_pattern: str | None = None

    @property
    def name_canonical_roles(self) -> bool:
        return any((self.image, self.problem, self.solution, self.image_pattern, self.video, self.video_pattern))

    def columns(self) -> dict[str, list[str]]:
        """The columns that each flag names."""
        one = {"problem": self.problem, "solution": self.solution, "answers": self.answers}
        named = {role: [name] if name and name != NONE else [] for role, name in one.items()}
        for role in ("image_pattern", "video_pattern"):
            named[role] = [match[1] for match in PATTERN_FIELD.finditer(getattr(self, role) or "")]
        return named | {"image": listed(self.image), "video": listed(self.video), "options": listed(self.options)}

    def for_columns(self, columns: tuple[str, ...]) -> "ColumnFlags":
        """Without the flags that name only columns of other files."""
        named = self.columns()
        absent = [role for role in named if named[role] and not any(find_column(it, columns) for it in named[role])]
        return replace(self, **dict.fromkeys(absent))


@dataclass(frozen=True)
class Roles:
    """The columns that may play each role, as the row spells them."""

    prompt: Tiers
    conversation: Tiers
    problem: Tiers
    solution: Tiers
    worked: Tiers
    system: Tiers
    history: Tiers
    image: Tiers
    image_series: tuple[str, ...]
    options: Tiers
    option_series: tuple[str, ...]
    answers: Tiers
    answers_named: bool
    video: Tiers
    video_named: bool

    def for_trl(self) -> "Roles":
        """Beside a `prompt`, media stand only in `images` or `image`, as in TRL, and in `videos` or `video`."""
        image, video = (((f"{kind}s",), (kind,)) for kind in ("image", "video"))
        return replace(self, prompt=(("prompt",),), image=image, image_series=(), video=video)


@lru_cache(maxsize=1024)
def find_roles(columns: tuple[str, ...], flags: ColumnFlags) -> Roles:
    series = [found for name in listed(flags.image) if (found := find_column(name, columns))]
    options = [found for name in listed(flags.options) if (found := find_column(name, columns))]
    videos = tuple(found for name in listed(flags.video) if (found := find_column(name, columns)))
    problem, solution, answers = (find_column(name, columns) for name in (flags.problem, flags.solution, flags.answers))
    if solution and not flags.answers and any(plain_name(solution) in tier for tier in names.ANSWERS):
        solution, answers = None, solution
    free = [column for column in columns if column not in (*series, *videos, *options, problem, solution, answers)]

    def tiers(role: Tiers) -> Tiers:
        found = (tuple(column for name in tier for column in free if plain_name(column) == name) for tier in role)
        return tuple(tier for tier in found if tier)

    # Video-R1's `path` is an image or a video, as `data_type` says. A video is moved once it is read.
    typed_path = (("path",),) if {"path", "data_type"} <= set(free) else ()
    if not flags.image:
        series = [column for column in free if names.IMAGE_SERIES.fullmatch(plain_name(column))]
        if all(column[-1].isdigit() for column in series):
            series.sort(key=lambda column: int("".join(filter(str.isdecimal, column))))
    return Roles(
        prompt=() if flags.problem else tiers(names.PROMPT),
        conversation=() if flags.problem else tiers(names.CONVERSATION),
        problem=((problem,),) if problem else () if flags.problem else tiers(names.PROBLEM),
        solution=((solution,),) if solution else () if flags.solution else tiers(names.SOLUTION),
        worked=tiers(names.WORKED),
        system=tiers(names.SYSTEM),
        history=tiers((("history",),)),
        image=() if flags.image else tiers(names.IMAGE) or typed_path,
        image_series=tuple(series),
        options=((options[0],),) if len(options) == 1 else () if flags.options else tiers(names.OPTIONS),
        option_series=tuple(options) if len(options) > 1 else () if flags.options else _option_series(free),
        answers=((answers,),) if answers else () if flags.answers or flags.solution == NONE else tiers(names.ANSWERS),
        answers_named=bool(answers),
        video=(videos,) if videos else () if flags.video or flags.video_pattern else tiers(names.VIDEO),
        video_named=bool(videos),
    )


def _option_series(columns: list[str]) -> tuple[str, ...]:
    """Two or more columns such as A, B and C, or option_1 and option_2, that count on from the start."""
    series: dict[str, dict[str, str]] = {}
    for column in columns:
        if match := names.OPTION_SERIES.fullmatch(plain_name(column)):
            series.setdefault(match[1] or "", {})[match[2]] = column
    for prefix, found in series.items():
        is_unclear = prefix == "answer" or (prefix in ("a", "ans") and "0" not in found)  # it may be an annotator's
        numbers = () if is_unclear else range(0 if "0" in found else 1, 27)
        for labels in (ascii_lowercase, map(str, numbers)):
            if len(run := [found[label] for label in takewhile(found.__contains__, labels)]) > 1:
                return tuple(run)
    return ()


def _fill_pattern(pattern: str, values: dict[str, Any]) -> str | None:
    """`{image_id:012}.jpg` for one row, or None if a column that it names is empty."""

    def text(match: re.Match[str]) -> str:
        column = find_column(match[1], tuple(values))
        return (as_text(cell(values, column)) or "") if column else ""

    if not all(map(text, PATTERN_FIELD.finditer(pattern))):
        return None
    return PATTERN_FIELD.sub(lambda match: text(match).zfill(int(match[2] or 0)), pattern)


def listed(flag: str | None) -> list[str]:
    return [name.strip() for name in flag.split(",")] if flag and flag != NONE else []


def find_column(name: str | None, columns: tuple[str, ...]) -> str | None:
    """The column that a flag names, in any letter case. `a.b` is the field b of column a."""
    if not name or name == NONE:
        return None
    if name in columns:
        return name
    spelled = next((column for column in columns if plain_name(column) == plain_name(name) != ""), None)
    return spelled or (name if name.partition(".")[0] in columns else None)


def cell(values: dict[str, Any], column: str) -> Any:
    if column in values:
        return values[column]
    value: Any = values
    for key in column.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def filled(values: dict[str, Any], tiers: Tiers) -> dict[str, Any]:
    """The cells of the first tier that has any in this row."""
    for tier in tiers:
        if found := {column: value for column in tier if not is_blank(value := cell(values, column))}:
            return found
    return {}


def columns_in(*roles: Tiers) -> list[str]:
    return [column for role in roles for tier in role for column in tier]


def ambiguous(role: str, flag: str, rivals: dict[str, Any], values: dict[str, Any]) -> LayoutError:
    cause = f"the columns {' and '.join(rivals)} differ, and each could be the {role}"
    return LayoutError(f"{cause}. Choose one with {flag}. {columns_found(values)}")


def columns_found(columns: Collection[str]) -> str:
    shown = ", ".join(f"{column:.60}" for column in islice(columns, 60))
    return f"Columns found: {shown or 'none'}{', ...' * (len(columns) > 60)}."


def read_media(values: dict[str, Any], roles: Roles, flags: ColumnFlags, folders: Folders, used: set[str]) -> Row:
    """A row that has only the images and videos of its columns, whose names are added to `used`."""
    if flags.image_pattern:
        files = read_refs(_fill_pattern(flags.image_pattern, values), folders)
    else:
        files = _read_images(values, roles, folders, used)
    # A column such as `file_name` or Video-R1's `path` may hold either kind.
    said = "path" in used and values.get("data_type") == "video"
    moved = [ref for ref in files if said or looks_like_video(ref)]
    row = Row(images=[ref for ref in files if ref not in moved])
    if flags.video_pattern:
        row.videos = read_video_refs(_fill_pattern(flags.video_pattern, values) or moved, folders)
    elif flags.video != NONE and (moved or roles.video):
        row.videos = _read_videos(values, roles, folders, used, bool(row.images)) or read_video_refs(moved)
    return row


def _read_images(values: dict[str, Any], roles: Roles, folders: Folders, used: set[str]) -> list[Any]:
    cells = {column: read_refs(value, folders) for column, value in filled(values, roles.image).items()}
    series = {name: refs for name in roles.image_series if (refs := read_refs(cell(values, name), folders))}
    used.update(cells, roles.image_series, ("image", "images") if roles.image else ())
    embedded = [refs for refs in cells.values() if any(not isinstance(it, dict) or it["bytes"] for it in refs)]
    rivals = embedded or list(cells.values())
    if any(refs != rivals[0] for refs in rivals):
        raise ambiguous("image", "--image_column", cells, values)
    if not rivals:
        return [ref for refs in series.values() for ref in refs]
    more = {name: refs for name, refs in series.items() if name[-1].isdigit() and refs[0] not in rivals[0]}
    if more and not re.search(r"\D2$", next(iter(more))):  # `image` and `image_2` are a series too
        raise ambiguous("image", "--image_column", cells | more, values)
    return rivals[0] + [ref for refs in more.values() for ref in refs]


def _read_videos(
    values: dict[str, Any], roles: Roles, folders: Folders, used: set[str], has_images: bool
) -> list[VideoRef]:
    """Beside images, a lone `video` that the prompt does not place may only say where those were taken from."""
    tiers = (filled(values, (tier,)) for tier in roles.video)
    # A `video` may be an id, with the file in `video_path`.
    cells = next((each for each in tiers if any(map(looks_like_video, each.values()))), filled(values, roles.video))
    parts = list(_parts(values, roles)) if cells else []
    is_placed = roles.video_named or any(is_video_part(part) or VIDEO_MARKER in _text(part) for part in parts)
    if (has_images or any(map(_is_image, parts))) and not is_placed:
        cells = {name: value for name, value in cells.items() if isinstance(value, list)}
    used.update(cells)
    found = [read_video_refs(value, folders, frame_rate(values)) for value in cells.values()]
    if not roles.video_named and any(refs != found[0] for refs in found):
        raise ambiguous("video", "--video_column", cells, values)
    return [ref for refs in (found if roles.video_named else found[:1]) for ref in refs]


def _parts(values: dict[str, Any], roles: Roles) -> Iterator[object]:
    """The texts and typed parts of whatever may hold the question, as the data has them."""
    for column in columns_in(roles.prompt, roles.conversation, roles.problem):
        value = cell(values, column)
        turns = [turn for turn in as_turns(value) or () if isinstance(turn, dict)]
        for content in [turn.get("content") or turn.get("value") for turn in turns] or [value]:
            yield from content if isinstance(content, list) else [content]


def _text(part: object) -> str:
    return str(part.get("text") if isinstance(part, dict) else part)


def _is_image(part: object) -> bool:
    return "</img>" in _text(part) or (isinstance(part, dict) and bool(part.get("image") or part.get("image_url")))
