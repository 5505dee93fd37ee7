"""What the docs and the help of each release showed keeps working. The fixture lists it, and never loses an entry."""

import inspect
import pkgutil

import pytest
from helpers import FIXTURES, read_json

from caem_jax.config.settings import declared_keys
from caem_jax.main import commands

DOCUMENTED = read_json(FIXTURES / "released" / "documented.json")


@pytest.mark.parametrize(("name", "arguments"), DOCUMENTED["names"].items())
def test_a_name_still_takes_its_arguments(name, arguments):
    if name.startswith("web."):
        pytest.importorskip("fastapi", reason="needs the web extra")
    value = pkgutil.resolve_name(f"caem_jax.{name}")
    if not arguments:
        return
    today = [each for each in inspect.signature(value).parameters.values() if each.name != "self"]
    by_place = [word for word in arguments.split() if not word.startswith("*")]
    assert [each.name for each in today if each.kind == each.POSITIONAL_OR_KEYWORD][: len(by_place)] == by_place
    known = set(arguments.replace("*", "").split())
    assert known <= {each.name for each in today}
    required = {each.name for each in today if each.default is each.empty and each.kind != each.VAR_KEYWORD}
    assert required <= known


@pytest.mark.parametrize(("command", "flags"), DOCUMENTED["flags"].items())
def test_a_command_still_takes_its_flags(command, flags):
    assert set(flags.split()) <= {"verbose", *(flag.name for flag in commands()[command].flags)}


def test_every_config_key_is_still_there():
    assert set(DOCUMENTED["keys"]) <= set(declared_keys())


def test_every_route_is_still_there():
    pytest.importorskip("fastapi", reason="needs the web extra")
    from caem_jax.web.routes import router

    assert set(DOCUMENTED["routes"]) <= {
        f"{method} {route.path}" for route in router.routes for method in route.methods
    }
