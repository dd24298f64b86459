import itertools
import json
import os
import shutil
import socket
import subprocess
import tempfile
import zipfile
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import pytest
import yaml
from dockerfile_parse import DockerfileParser

import kmedist as km
from tests.reference import ROOT

CLASSIFY = f"python {ROOT}/pipelines/classify_bags.py"
ROLES = "--bag bag --label label"
SECRET = "dummysecret"


def assert_right(predictions):
    assert len(predictions) == 15
    assert (predictions.label == predictions.prediction).all()


def on_s3(call):
    return f'python -c "import s3fs; s3 = s3fs.S3FileSystem(); s3.{call}"'


def start_s3(shell, monkeypatch, host):
    identity = {
        "name": "t",
        "credentials": [{"accessKey": "dummy", "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    Path("s3.json").write_text(json.dumps({"identities": [identity]}))
    os.mkdir("weed")
    ports = {name: shell.free_port() for name in ("master", "volume", "filer", "s3")}
    command = (
        f"weed server -dir=weed -ip={host} -ip.bind={host} -master.telemetry=false -master.volumeSizeLimitMB=64 "
        "-volume.max=32 -s3 -s3.port.iceberg=0 -s3.config=s3.json "
    ) + " ".join(f"-{name}.port={port}" for name, port in ports.items())
    settings = {
        "ENDPOINT_URL": f"http://{host}:{ports['s3']}",
        "ACCESS_KEY_ID": "dummy",
        "SECRET_ACCESS_KEY": SECRET,
    }
    for name, value in (
        settings | {"REGION": "us-east-1", "EC2_METADATA_DISABLED": "true", "MAX_ATTEMPTS": "1"}
    ).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    server = shell.start(command)
    upload = on_s3("makedirs('data', exist_ok=True); s3.put('cells.parquet', 'data/')")
    shell.until(lambda: not shell.run(upload, status=None).returncode)
    return server


def test_s3_holds_input_stores_and_models(shell, monkeypatch):
    server = start_s3(shell, monkeypatch, "127.0.0.1")
    done = shell.run(f"{CLASSIFY} s3://data/cells.parquet {ROLES} -o s3://data/out --workers 2")
    shell.run(
        "kmedist predict s3://data/out/model.zarr s3://data/cells.parquet --label label -o all.csv"
    )
    assert pd.read_csv("all.csv").eval("label == prediction").all()
    again = shell.run(
        f"kmedist embed s3://data/cells.parquet {ROLES} -o s3://data/out/embeddings.zarr", status=2
    )
    assert "--overwrite" in again.stderr
    shell.run(on_s3("get('data/out', 'copy', recursive=True)"))
    stored = [path.read_bytes() for path in Path("copy").rglob("*") if path.is_file()]
    assert len(stored) > 10
    assert not any(
        SECRET.encode() in each for each in (*stored, (done.stdout + done.stderr).encode())
    )
    server.kill()
    assert (
        "Traceback"
        not in shell.run(f"kmedist embed cells.parquet {ROLES} -o s3://data/more", status=75).stderr
    )


RIVAL = """
import numpy as np
import kmedist as km

for path, mode, seed in map(str.split, iter(input, "")):
    bags = km.Bags(np.full((4, 2), float(seed)), [0, 4], ids=[seed])
    try:
        bags.save(path, **({} if mode == "new" else {mode: True}))
        print("done", flush=True)
    except km.KmedistError as error:
        print(error, flush=True)
"""


@pytest.mark.parametrize("folder", ["disk", "s3://data/run[1]"])
def test_of_two_jobs_at_once_on_one_path_one_finishes(shell, monkeypatch, folder):
    if folder.startswith("s3"):
        start_s3(shell, monkeypatch, "127.0.0.1")
    Path("rival.py").write_text(RIVAL)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    jobs = [shell.start("python rival.py", **pipes) for _ in range(2)]
    rounds = itertools.product(("new", "overwrite", "append"), ("11", "12"), range(3))
    for mode, seeds, attempt in rounds:
        path = f"{folder}/{mode}{seeds}/{attempt}"
        if mode != "new":
            km.Bags(np.zeros((4, 2)), [0, 4], ids=["0"]).save(path)
        for job, seed in zip(jobs, seeds, strict=True):
            job.stdin.write(f"{path} {mode} {seed}\n")
        answers = [job.stdout.readline().strip() for job in jobs]
        winners = {seed for seed, said in zip(seeds, answers, strict=True) if said == "done"}
        assert winners, answers
        assert seeds == "12" or answers == ["done", "done"]
        bags = km.load(path)
        assert np.asarray(bags.samples)[::4, 0].tolist() == list(map(float, bags.ids))
        if mode == "append":
            assert set(bags.ids) == {"0", *winners}
        else:
            assert bags.ids.item() in winners
    for job in jobs:
        job.communicate("\n")


def test_a_worker_on_another_host_with_tls_and_no_shared_disk(shell, hosts, monkeypatch, tmp_path):
    start_s3(shell, monkeypatch, "10.213.7.1")
    shell.run(f"{ROOT}/deploy/hosts/make-certificates.sh keys")
    address = f"tls://10.213.7.1:{(port := shell.free_port())}"
    start = f"{ROOT}/deploy/hosts/start.sh"
    shell.start(f"{start} keys scheduler --host 10.213.7.1 --port {port}")
    # `ip netns exec` gives the worker its own mounts, and an empty disk is put where the client's
    # folder is.
    Path("worker.sh").write_text(
        f"mount -t tmpfs none {tmp_path} && cp -r keys {tmp_path} --no-target-directory && cd / && "
        f"exec {start} {tmp_path} worker {address} --host 10.213.7.2 --nthreads 2"
    )
    shell.start(f"ip netns exec {hosts} sh worker.sh")
    flags = f"--scheduler {address} --workers 1 --tls-ca-file keys/ca.pem"
    flags += " --tls-cert keys/member.pem --tls-key keys/member.key"
    shell.run(f"kmedist doctor s3://data {flags}")
    assert "certificate" in shell.run(f"kmedist doctor --scheduler {address}", status=2).stderr
    for command in ("doctor .", f"embed cells.parquet {ROLES} -o here"):
        assert "cannot see" in shell.run(f"kmedist {command} {flags}", status=2).stderr
    shell.run(f"{CLASSIFY} s3://data/cells.parquet {ROLES} -o s3://data/out {flags}")
    shell.run(on_s3("get('data/out/predictions.parquet', '.')"))
    assert_right(pd.read_parquet("predictions.parquet"))


def test_slurm(shell, monkeypatch, tmp_path):
    host = socket.gethostname().split(".")[0]
    folder = Path(tempfile.mkdtemp())
    folder.chmod(0o755)
    (folder / "key").write_bytes(os.urandom(128))
    (folder / "key").chmod(0o600)
    settings = f"""ClusterName=t SlurmctldHost={host}(127.0.0.1) CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        SlurmctldPort={shell.free_port()} SlurmdPort={shell.free_port()} SlurmUser=root AuthInfo=socket={folder}/munge
        StateSaveLocation={folder}/state SlurmdSpoolDir={folder}/spool SlurmctldPidFile={folder}/c.pid
        SlurmdPidFile={folder}/d.pid ProctrackType=proctrack/linuxproc TaskPlugin=task/none MpiDefault=none
        SelectType=select/cons_tres SelectTypeParameters=CR_Core SlurmdParameters=config_overrides ReturnToService=2"""
    nodes = [
        f"NodeName={host} NodeAddr=127.0.0.1 CPUs=3 RealMemory=16000",
        "PartitionName=p Nodes=ALL Default=YES State=UP",
    ]
    (folder / "slurm.conf").write_text("\n".join([*settings.split(), *nodes, ""]))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    files = f"--key-file {folder}/key --socket {folder}/munge --pid-file {folder}/m.pid --seed-file {folder}/seed"
    shell.start(f"munged -F {files}")
    shell.until((folder / "munge").exists)
    for daemon in ("slurmctld", "slurmd"):
        shell.start(f"{daemon} -D")
    shell.until(lambda: "idle" in shell.run("sinfo -h", status=None).stdout)
    shell.run(f"{ROOT}/deploy/hosts/make-certificates.sh keys")
    (tmp_path / "deploy").symlink_to(ROOT / "deploy")
    try:
        workers = "--certificates keys --jobs 2 --cores 1 --memory 2GB --interface lo"
        done = shell.run(
            f"sbatch --wait -o log deploy/slurm/job.sbatch {workers} -- {CLASSIFY} cells.parquet {ROLES} -o out",
            None,
        )
        assert done.returncode == 0, done.stderr + Path("log").read_text()
    finally:
        shell.run("scancel --partition p", status=None)
        shell.until(lambda: not shell.run("squeue -h").stdout)
        shutil.rmtree(folder, ignore_errors=True)
    assert_right(pd.read_parquet("out/predictions.parquet"))


def test_a_full_disk_leaves_a_store_that_resumes(shell, tmp_path):
    script = f"""mkdir disk && mount -t tmpfs -o size=200k none disk
        embed='kmedist embed cells.parquet {ROLES} --features random -o disk/e'
        $embed; echo first $?
        mount -o remount,size=20m disk
        $embed >/dev/null && kmedist info disk/e >/dev/null; echo second $?"""
    Path("full.sh").write_text(script)
    done = shell.run("unshare --mount sh full.sh")
    assert (done.stdout.split(), "No space left" in done.stderr) == (
        ["first", "75", "second", "0"],
        True,
    )


def strict(schema):
    """A misspelt key would otherwise pass."""
    if isinstance(schema, list):
        return [strict(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    closed = (
        {"additionalProperties": False}
        if schema.get("type") == "object" and "properties" in schema
        else {}
    )
    return closed | {key: strict(value) for key, value in schema.items()}


def test_compose_and_the_manifests_are_valid(shell):
    keys = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
    compose = yaml.safe_load(
        shell.run(
            f"docker-compose -f {ROOT}/deploy/compose.yaml config", env=os.environ | keys
        ).stdout
    )
    assert compose["networks"]["private"]["internal"]
    assert not any("ports" in service for service in compose["services"].values())
    shell.run("python -m pip download -q --no-deps dask-kubernetes")
    with zipfile.ZipFile(next(Path().glob("dask_kubernetes*.whl"))) as wheel:
        for name, kind in {"cluster": "daskcluster", "job": "daskjob"}.items():
            definition = yaml.safe_load(
                wheel.read(
                    next(each for each in wheel.namelist() if each.endswith(f"crds/{kind}.yaml"))
                )
            )
            schema = strict(
                definition["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
            )
            spec = yaml.safe_load((ROOT / f"deploy/kubernetes/{name}.yaml").read_text())["spec"]
            jsonschema.validate(spec, schema)
            with pytest.raises(jsonschema.ValidationError):
                jsonschema.validate(spec | {"wroker": {}}, schema)


def test_sixteen_workers_all_get_work_and_change_nothing():
    bags = km.Bags(np.random.default_rng(0).normal(size=(4_000_000, 2)), 1000 * np.arange(4001))
    bags.save("bags")
    expected = km.embed(bags := km.load("bags"), features=km.RandomFeatures(256)).values.compute()
    with km.connect(workers=16, memory="1GB") as client:
        found = km.embed(bags, features=km.RandomFeatures(256), store="embeddings").values.compute()
        assert min(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 0
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_the_dockerfile_copies_what_builds_the_package(shell):
    """No engine runs here, so its steps are parsed and the build is made outside an image."""
    steps = [
        (each["instruction"], each["value"])
        for each in DockerfileParser(str(ROOT / "deploy")).structure
    ]
    for *sources, target in (value.split() for name, value in steps if name == "COPY"):
        shell.run(f"mkdir -p image{os.path.dirname(target)}")
        shell.run(f"cp -r {' '.join(str(ROOT / each) for each in sources)} image{target}")
    shell.run("python -m pip wheel -q --no-deps image/source")
    with zipfile.ZipFile(next(Path().glob("kmedist*.whl"))) as wheel:
        assert "kmedist/report/page.html" in wheel.namelist()
    assert dict(steps)["USER"] not in ("0", "root")
    assert dict(steps)["ENV"].startswith("NUMBA_CACHE_DIR=/tmp/")
