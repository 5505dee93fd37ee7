"""A pytest plugin that notes which tests have passed, and leaves those out of a later pass with the same file.

So a test that skipped or was not chosen runs later, whatever the reason. `--deselect` matches prefixes, and would
leave out more.
"""

import pathlib

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--passed", type=pathlib.Path, help="The file that lists the tests which have passed.")


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    passed = set(config.option.passed.read_text().splitlines())
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter, config: pytest.Config) -> None:
    if hasattr(config, "workerinput"):  # xdist's controller hears of every worker's tests.
        return
    with config.option.passed.open("a") as file:
        file.writelines(f"{report.nodeid}\n" for report in terminalreporter.stats.get("passed", ()))
