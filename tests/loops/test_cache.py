import ast
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numba.core import config

from kmedist.loops import cache, jit, tiles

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
    first._save_data = lambda *args: (second.save("float64", "wide code"), save_data(*args))
    first.save("float32", "narrow code")
    assert later.load("float64") == "wide code"
    assert later.load("float32") == "narrow code"


def flip_a_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 3] ^= 0xFF
    path.write_bytes(content)


def replace_by_a_folder(path):
    """Unlike a mode, this keeps even root from reading or writing the file."""
    path.unlink()
    path.mkdir()


def replace_its_folder_by_a_file(path):
    shutil.rmtree(path.parent)
    path.parent.touch()


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:100]),
        flip_a_byte,
        replace_by_a_folder,
        replace_its_folder_by_a_file,
    ],
)
def test_an_unusable_cache_costs_only_a_compilation(damage, tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path))

    def doubling():
        return jit.loop(lambda x: 2 * x)

    first, second, third = (doubling() for _ in range(3))
    assert first(1) == second(1) == 2
    assert second.stats.cache_hits
    [path] = tmp_path.rglob("*.nb?")
    damage(path)
    assert third(2) == 4
    assert not third.stats.cache_hits


def test_a_cached_loop_runs_without_the_compiler():
    tiles.plan_tiles(np.array([0, 3, 5]))
    script = """
import sys, numpy as np
from kmedist.loops.tiles import plan_tiles
assert plan_tiles(np.array([0, 3, 5]))[0].tolist() == [0, 3, 5]
assert "numba.np.arraymath" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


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
