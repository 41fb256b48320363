"""The drawing of `baton up --race`. `test_install.py` runs the race on real engines."""

import click

from baton_deploy.check.stalls import Stall
from baton_deploy.commands.race import drawing


def test_streams_are_drawn_on_one_scale_with_the_prompt_below():
    stalled = Stall([100, 100.1, 101, 106, 107, 110], sent_at=101, answered_at=106)
    steady = Stall([200 + at / 2 for at in range(11)], sent_at=201, answered_at=204)
    text = click.unstyle("\n".join(drawing({"Unsplit": stalled, "Baton": steady}, columns=11)))
    assert text.splitlines() == [
        "  Unsplit: the stream's longest gap is 5 s",
        "  ||    ||  |",
        "   =====",
        "",
        "  Baton: the stream's longest gap is 500 ms",
        "  ||||||",
        "   ===",
        "",
        "  | is a token, and = is the long prompt. The width is 10 s.",
    ]
