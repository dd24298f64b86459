import ast
from pathlib import Path

import pytest
from numba.core import config

from kmedist.loops import cache, tiles

LOOPS = Path(cache.__file__).parent


@pytest.mark.parametrize(("owner", "name"), [(cache, "CPU_FEATURES"), (config, "CPU_NAME")])
def test_each_processor_has_its_own_cache_files(owner, name, monkeypatch):
    tag = cache.build_tag()
    assert tag in tiles.plan_tiles._cache._cache_file._index_name
    monkeypatch.setattr(owner, name, "another")
    assert cache.build_tag() != tag


def test_two_signatures_that_are_saved_at_once_keep_their_own_code(tmp_path):
    kind = type(tiles.plan_tiles._cache._cache_file)
    first, second, later = (kind(str(tmp_path), "loop", 0) for _ in range(3))
    save_data = first._save_data
    # Both have read an empty index; the first writes its code last, and the second's index stays.
    first._load_index = second._load_index = dict
    first._save_index = lambda index: None
    first._save_data = lambda *args: (second.save("float64", "wide code"), save_data(*args))
    first.save("float32", "narrow code")
    assert later.load("float64") == "wide code"


def test_all_that_is_compiled_lies_in_the_files_that_name_the_cache():
    for path in LOOPS.parent.rglob("*.py"):
        imports = [
            node
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
        ]
        modules = [node.module for node in imports if node.module.startswith("kmedist")]
        if path.parent == LOOPS:
            assert all(module.startswith("kmedist.loops") for module in modules), path
        else:
            assert "kmedist.loops.jit" not in modules, path
