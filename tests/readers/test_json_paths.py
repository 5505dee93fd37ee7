import pytest

from caem_jax.readers.selection import compile_path, holders


@pytest.mark.parametrize(
    ("path", "is_name", "is_singular"),
    [
        ("$", [], True),
        ("data.items[*]", [True, True, False], False),
        ("ts[-1]", [True, False], True),
        ("['a]b'][\"it's\"]", [True, True], True),
        ("['a', 'b'].c", [False, True], False),
        ("..clips", [True], False),
        ("rows[?@.tags[0] == ']'].span[0:2]", [True, False, True, False], False),
    ],
)
def test_a_path_knows_which_of_its_steps_are_names(path, is_name, is_singular):
    compiled = compile_path(path)
    assert (compiled.is_name, compiled.is_singular) == (is_name, is_singular)


def test_a_node_finds_the_objects_around_it():
    root = {"id": 1, "clips": [{"id": 2, "spans": [[0, 5]]}]}
    (node,) = compile_path("clips[*].spans[-1]").find(root)
    assert node.value == [0, 5]
    assert [holder["id"] for holder in holders(root, node)] == [2, 1]
    assert compile_path("Begin Time - msec") is None
