"""Programs written against a release keep working. The fixture records b053150, and never changes."""

import pkgutil

import pytest
import surface
from helpers import FIXTURES, read_json

from caem_jax.config.loading import flatten, load_config

RELEASED = read_json(FIXTURES / "released" / "surface.json")


def broken_calls(old, new):
    """Why a call that fitted the parameters `old` might not fit `new`."""
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
        elif kind != "KEYWORD_ONLY" and now[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default is not None and now[name][2] != default:
            yield f"{name} has another default"
    known = {name for name, _, _ in old}
    for name, kind, default in new:
        if name not in known and default is None and not kind.startswith("VAR_"):
            yield f"{name} is new and required"


def breaks(name, released):
    try:
        value = pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        yield "it is gone"
        return
    if "parameters" in released:
        yield from broken_calls(released["parameters"], surface.parameters(value))
    if "fields" in released and list(value._fields) != released["fields"]:
        yield "it unpacks differently"
    present = surface.members(value) if "members" in released else []
    for member, parameters in released.get("members", {}).items():
        if member not in present:
            yield f"{member} is gone"
        elif parameters is not None:
            yield from (
                f"{member}: {why}" for why in broken_calls(parameters, surface.parameters(getattr(value, member)))
            )


def test_every_released_name_takes_the_released_calls():
    assert {name: why for name, old in RELEASED["names"].items() if (why := list(breaks(name, old)))} == {}


@pytest.mark.parametrize(
    ("changed", "why"),
    [
        (lambda a, b=1, c=2: 0, []),
        (lambda a: 0, ["b is gone"]),
        (lambda a, *, b=1: 0, ["b has moved"]),
        (lambda a, b=2: 0, ["b has another default"]),
        (lambda a, b=1, *, c: 0, ["c is new and required"]),
    ],
)
def test_the_guard_sees_a_break(changed, why):
    assert list(broken_calls(surface.parameters(lambda a, b=1: 0), surface.parameters(changed))) == why


def test_every_released_flag_keeps_its_meaning():
    now = surface.flags()
    for name, old in RELEASED["flags"].items():
        assert (now[name]["type"], now[name]["default"]) == (old["type"], old["default"]), name
        assert set(old["choices"]) <= set(now[name]["choices"]), name
    required = {name for name, flag in now.items() if flag["required"]}
    commands = {name.split()[0] for name in RELEASED["flags"]}
    assert all(RELEASED["flags"][name]["required"] for name in required if name.split()[0] in commands)


def test_every_released_config_keeps_its_values():
    base = RELEASED["configs"][""]
    for spec, changes in RELEASED["configs"].items():
        if spec:
            now = flatten(load_config(spec).to_dict())
            assert {key: now[key] for key in base} == base | changes, spec
