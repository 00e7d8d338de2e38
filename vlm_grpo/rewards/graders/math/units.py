"""Units: their spellings, and how those of one dimension convert."""

import re
from dataclasses import dataclass
from fractions import Fraction


@dataclass(frozen=True)
class Unit:
    dimension: str
    scale: Fraction = Fraction(1)


# dimension, size, spellings
_TABLE = """
length 1/1000 mm|millimeter|millimetre|毫米
length 1/100 cm|centimeter|centimetre|厘米
length 1/10 dm|decimeter|decimetre|分米
length 1 m|meter|metre|米
length 1000 km|kilometer|kilometre|千米|公里
length 1/1000000000 nm|nanometer|nanometre
length 1/1000000 μm|um|micron|micrometer|micrometre
length 0.0254 in|inch|inches|英寸
length 0.3048 ft|foot|feet|英尺
length 0.9144 yd|yard
length 1609.344 mi|mile|英里
length 1852 nmi|nautical mile|海里
length^2 10000 hectare|公顷
length^3 1/1000 L|l|liter|litre|升
length^3 1/1000000 mL|ml|cc|milliliter|millilitre|毫升
length^3 1/10000 dL|dl
mass 1/1000 mg|milligram|毫克
mass 1/1000000 mcg|μg|ug|microgram|微克
mass 1 g|gram|克
mass 1000 kg|kilogram|千克|公斤
mass 1000000 ton|tonne|吨
mass 453.59237 lb|lbs|pound
mass 28.349523125 oz|ounce
time 1/1000 ms|millisecond
time 1 s|sec|second|秒
time 60 min|minute|分钟|分
time 3600 h|hr|hrs|hour|小时|时
time 86400 day|天
time 604800 week|周
months 1 month|个月
months 12 year|年
length/time 0.44704 mph
length/time 5/18 kph
angle 1 °|deg|degree|度
radians 1 rad|radian|弧度
celsius 1 °C|° C|degrees Celsius|degree Celsius|Celsius|摄氏度
fahrenheit 1 °F|° F|degrees Fahrenheit|degree Fahrenheit|Fahrenheit
kelvin 1 K|kelvin
percent 1 %|percent|per cent
dollars 1 dollar|USD|美元
dollars 1/100 cent|¢
euros 1 euro|€|EUR
sterling 1 £|GBP
yuan 1 yuan|元|¥
force 1 N|newton|牛
force 1000 kN
energy 1 J|joule|焦
energy 1000 kJ
power 1 W|watt
power 1000 kW
voltage 1 V|volt
current 1 A|amp|ampere
current 1/1000 mA
resistance 1 Ω|ohm|\\Omega
pressure 1 Pa|pascal
pressure 1000 kPa
pressure 133.322 mmHg|mm Hg
frequency 1 Hz|hertz
frequency 1000 kHz
amount 1 mol|mole
amount 1/1000 mmol
morning 1 a.m|a.m.|am|AM
afternoon 1 p.m|p.m.|pm|PM
plain 1 unit|单位|个单位|个|只|条|人|次|种|件|本|张|块|名|辆|棵|岁|倍
"""
_UNITS = {
    spelling: Unit(dimension, Fraction(size))
    for dimension, size, spellings in (line.split(" ", 2) for line in _TABLE.strip().splitlines())
    for spelling in spellings.split("|")
}
_WORDS = {
    name + plural: unit for name, unit in _UNITS.items() if name.isascii() for plural in ("", "s")[: len(name) // 3 + 1]
}
_ANY_CASE = {name.lower(): unit for name, unit in _WORDS.items() if len(name) > 1}
_UNITS |= _WORDS

PERCENT, DEGREE = _UNITS["%"], _UNITS["°"]

_SQUARE = re.compile(r"(?:square |sq\.? ?|平方)(.+)|(.+?) ?(?:\^ ?\{? ?2 ?\}?\^?|²| squared|(?<=m)2)", re.I)
_CUBE = re.compile(r"(?:cubic |cu\.? |立方)(.+)|(.+?) ?(?:\^ ?\{? ?3 ?\}?\^?|³| cubed|(?<=m)3)", re.I)
_PER = re.compile(r" ?/ ?| per |每")
_UNIT_START = re.compile(r"(?<![A-Za-z\\])[^\W\d_]|[°%¢€£¥]|\\Omega")


def read_unit(text: str) -> Unit | None:
    if unit := _UNITS.get(text) or _ANY_CASE.get(text.lower()):
        return unit
    if len(parts := _PER.split(text)) == 2:
        top, bottom = read_unit(parts[0]), read_unit(parts[1])
        return Unit(f"{top.dimension}/{bottom.dimension}", top.scale / bottom.scale) if top and bottom else None
    for pattern, power in ((_SQUARE, 2), (_CUBE, 3)):
        if (match := pattern.fullmatch(text)) and (base := read_unit(match[1] or match[2])):
            return base if base.dimension == "plain" else Unit(f"{base.dimension}^{power}", base.scale**power)
    return None


def is_unit(text: str) -> bool:
    return read_unit(text) is not None


def leading_unit(text: str) -> str:
    """The longest unit that `text` starts with, as written; empty if there is none."""
    for end in range(min(len(text), 32), 0, -1):
        splits_word = re.fullmatch("[A-Za-z][A-Za-z0-9]", text[end - 1 : end + 1])
        if not splits_word and is_unit(text[:end]):
            return text[:end]
    return ""


def split_unit(text: str) -> tuple[str, Unit | None]:
    """Part a value from the unit that ends it."""
    if re.search(r"\\(?:sin|cos|tan|cot|sec|csc)[^a-z]*°$", text):
        return text, None  # the degrees are the function's argument
    for start in _UNIT_START.finditer(text, max(1, len(text) - 32)):
        value, written = text[: start.start()], text[start.start() :]
        if (
            (unit := read_unit(written))
            and re.search(r"(?:[\d)}\]]|\\pi) ?$", value)
            and not _is_variable(value, written)
        ):
            return value.strip(), None if unit.dimension == "plain" else unit
    if (match := re.fullmatch(r"(.*[\d}]|.*\\pi) ?\((\D.{0,30})\)", text)) and (unit := read_unit(match[2])):
        return match[1], unit
    return text, None


def _is_variable(value: str, written: str) -> bool:
    """`5m` is five metres, but in `3+2m` and `2x m` the letter is a variable."""
    if not re.fullmatch(r"[A-Za-z](?:\^.*)?", written):
        return False
    if re.search("[A-Za-z]", re.sub(r"\\[A-Za-z]+", "", value)):
        return True
    return not value.endswith(" ") and (written[0] in "AKl" or bool(re.search(r".[-+][^)}]*$", value)))
