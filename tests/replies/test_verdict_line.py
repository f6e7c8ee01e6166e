import pytest

from nemo_mwpo.replies.judging.verdict_line import read_verdict

MENU = "Verdict: 1\nVerdict: 2\nVerdict: tie"


@pytest.mark.parametrize(
    ("answer", "preference"),
    [
        ("The first is right.\n**Verdict: 1**\n", 1),
        ("The second is right. Final verdict: Reply 2.", 0),
        ("<think>Both are fine</think>Verdict: tie", 0.5),
        ("[THINK]The first[/THINK]Verdict: 1", 1),
        ("第二个更好。Verdict\uff1a2", 0),
        (f"<think>I must write one of\n{MENU}</think>Verdict: 2", 0),
        (f"The options:\n{MENU}\nThe first is shorter.\nVerdict: 1", 1),
        ("Verdict: 1\nNo, its sum is wrong.\nVerdict: 2", 0),
        ("Verdict: 2\n\nVerdict: 2", 0),
    ],
)
def test_verdicts(answer, preference):
    assert read_verdict(answer) == preference


@pytest.mark.parametrize(
    "answer",
    [
        MENU,
        f"{MENU}\n{MENU}\nVerdict: 1",
        f"{MENU}\nVerdict: tie",
        "Verdict: 1\n\nVerdict: 2",
        "1. Verdict: 2\n2. Verdict: 1",
        "- **Verdict: 1**\nor\n- **Verdict: 2**",
        "Verdict: 1\nIt is good.\nVerdict: 2\nIt is good.\nVerdict: tie",
        "<think>Verdict: 1</think>",
        "The reply itself ends with Verdict: 1",
        "Verdict: 1?",
        "Verdict: 12",
    ],
)
def test_what_is_no_verdict(answer):
    assert read_verdict(answer) is None
