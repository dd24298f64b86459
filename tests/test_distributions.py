"""What the wheel and the source distribution hold."""

import tarfile
import zipfile

from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from tests.reference import ROOT


def test_the_wheel_is_typed_and_has_the_report_template(tmp_path):
    [path] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(path) as wheel:
        assert {"kmedist/py.typed", "kmedist/report/page.html"} <= set(wheel.namelist())


def test_the_source_distribution_has_the_pipelines_and_deployment_files(tmp_path):
    [path] = SdistBuilder(str(ROOT)).build(directory=str(tmp_path))
    with tarfile.open(path) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    files = [
        *ROOT.glob("pipelines/**/*.py"),
        *ROOT.glob("deploy/**/*.yaml"),
        ROOT / "deploy" / "Dockerfile",
    ]
    assert {file.relative_to(ROOT).as_posix() for file in files} <= packed
