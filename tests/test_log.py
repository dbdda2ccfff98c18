"""truezero's lines reach the user whatever the script does to `logging`."""

import logging
import logging.config
import logging.handlers

import pytest

from support.ranks import run_ranks
from truezero import log


def silence_each_logger():
    for name in list(logging.root.manager.loggerDict):
        logger = logging.getLogger(name)
        logger.setLevel(logging.CRITICAL)
        logger.addFilter(lambda record: False)
        logger.handlers.clear()


@pytest.mark.parametrize(
    "silence",
    [silence_each_logger, logging.disable, lambda: logging.config.dictConfig({"version": 1})],
    ids=["each logger", "disable", "dictConfig"],
)
def test_no_configuration_hides_a_line(capfd, silence):
    def main():
        silence()
        log.inform("banner")
        log.warn("careful")

    run_ranks(main, 1, connect=False)
    assert capfd.readouterr().err == "[truezero] banner\n[truezero] warning: careful\n"


def test_the_level_variable_leaves_only_warnings(monkeypatch, capsys):
    monkeypatch.setenv("TRUEZERO_LOG_LEVEL", "warning")
    log.inform("banner")
    log.warn("careful")
    assert capsys.readouterr().err == "[truezero] warning: careful\n"


def test_a_scripts_handler_gets_a_copy(monkeypatch):
    named, handler = logging.getLogger("truezero"), logging.handlers.BufferingHandler(10)
    monkeypatch.setattr(named, "handlers", [*named.handlers, handler])
    log.inform("banner")
    assert [record.getMessage() for record in handler.buffer] == ["banner"]
