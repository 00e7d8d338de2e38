import pytest

from vlm_grpo.rewards.graders.accuracy import gold_fault, pick_grader

FORMS = {
    "label": ["2019", "18-29", "2019/20", "10 - 20 %", r"10\%-20\%", "(0-14)", "1.5 to 2.5 kg", "7:05", "23:59:59"],
    "text": ["F-16", "FY 2019", "3 MAY 2019", "H2O", "18-29 y.o.", "2020-01-31 10:00", "1st", "AD", "D, A", "Week 3"],
    "math": ["2048", "-5", "1-2x", "10-2m", "4-3i", "1-2sqrt(3)", "1 - 2 pi", "1e5", "USD 20", "5 MPa", "2:3", "1,-2"],
    "choice": ["A", "(c)", "A,D", "A, B and E"],
    "count": ["seven"],
}


@pytest.mark.parametrize("grader", FORMS)
def test_the_form_of_a_gold_picks_its_grader(grader):
    assert {gold: pick_grader({"solution": gold}) for gold in FORMS[grader]} == dict.fromkeys(FORMS[grader], grader)


@pytest.mark.parametrize(
    ("advice", "golds"),
    [
        ("decimal mark", ["12,5", "-0,25", "0,125", "1.234,50", "3,14159", "12,5 %", "7,5 cm", "€12,50", "$ 3,5"]),
        ("`answers` column", ["cat or kitten"]),
        ("missing value", ["N/A", "nan", "#DIV/0!"]),
    ],
)
def test_a_gold_that_will_not_grade_as_meant_gets_advice(advice, golds):
    for gold in golds:
        assert advice in (gold_fault(gold, pick_grader({"solution": gold})) or ""), gold


def test_ordinary_golds_get_no_warning():
    for gold in [
        "12.5",
        "1,250",
        "1,250,000",
        "12, 5",
        "1,2,3",
        "(1,5)",
        "3.14159",
        "65 or older",
        "5 or more",
        "none",
    ]:
        assert gold_fault(gold, pick_grader({"solution": gold})) is None, gold
