import signal

import click
import pytest

from support import invoke
from yolo_runtime.support.commands import refusing


@pytest.fixture
def ctrl_c():
    """A shell's background jobs start with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.raise_signal(signal.SIGINT)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


@pytest.mark.parametrize("wrapper", [KeyboardInterrupt, RuntimeError, ModuleNotFoundError])
def test_ctrl_c_is_one_line_whatever_a_library_turns_it_into(ctrl_c, wrapper):
    def export():
        with pytest.raises(KeyboardInterrupt):
            ctrl_c()
        raise wrapper("the trace failed")

    done = invoke(click.command()(refusing("export")(export)))
    assert (done.exit_code, done.stderr) == (130, "Interrupted.\n")


def test_a_bug_keeps_its_traceback():
    def export():
        raise RuntimeError("a bug")

    with pytest.raises(RuntimeError, match="a bug"):
        invoke(click.command()(refusing("export")(export)))
