"""From and to a bucket of a MinIO on this machine, which takes its share of the cores."""

import shutil
import subprocess
import time
from pathlib import Path

from . import compare, measure, minio
from .arena import PEERS, TOOL, Setup
from .measure import BenchmarkError, Contender, Race

MILLISECONDS = 30
SOURCE, OUTPUT = "s3://runs/opt_step-10", "s3://runs/output"


def upload(step: Path, s3, data: Path) -> None:
    """The moments are zeros. As holes in the server's files, they take no disk and are the quicker to download."""
    s3.mkdir("runs")
    for path in measure.files_in(step):
        s3.put_file(str(path), f"{SOURCE}/{path.relative_to(step)}")
        for part in (data / "runs" / step.name / path.relative_to(step)).glob("*/part.*"):
            subprocess.run(["fallocate", "--dig-holes", part], check=True)


def race(setup: Setup) -> Race:
    if not shutil.which("minio"):
        raise BenchmarkError("minio is not on the PATH; bin/test installs it in .venv/minio/bin")
    checkpoint, out = setup.checkpoint(), setup.output
    server, download = setup.folder / "minio", setup.folder / "download"
    with minio.serving(server) as port, compare.Agreement(setup.folder / "kept") as agreement:
        s3, relay = minio.client(port), minio.Relay(port)
        upload(checkpoint.step, s3, server / "data")
        direct, delayed = minio.environment(port), minio.environment(relay.port)

        def prepare() -> None:
            shutil.rmtree(download, ignore_errors=True)
            if s3.exists(OUTPUT):
                s3.rm(OUTPUT, recursive=True)
            measure.warm(measure.files_in(server / "data" / "runs"))
            relay.reset()
            relay.on_request = lambda request: time.sleep(MILLISECONDS / 1000)

        traffic = {}

        def check(contender: Contender) -> None:
            traffic[contender.name] = relay.fetched, len(relay.requests)
            if OUTPUT in contender.arguments:
                s3.get(f"{OUTPUT}/", str(out), recursive=True)
            agreement.check(contender)

        arguments = [PEERS / "download_first.py", SOURCE, download, out]
        peer = Contender("download with s3fs, then zero2hf", arguments, out, prepare, direct)
        pairs = [
            (
                Contender(name, [*TOOL, SOURCE, target], out, prepare, direct),
                Contender(
                    f"{name}, {MILLISECONDS} ms for each request", [*TOOL, SOURCE, target], out, prepare, delayed
                ),
            )
            for name, target in (("bucket to disk", out), ("bucket to bucket", OUTPUT))
        ]
        contenders = [peer, *(each for pair in pairs for each in pair)]
        measure.take_turns(contenders, checkpoint.step, setup.repeat, check)
        relay.close()
    for folder in (server, download):
        shutil.rmtree(folder, ignore_errors=True)

    total, remarks = measure.size_of(checkpoint.step), []
    for near, far in pairs:
        fetched, requests = traffic[far.name]
        remarks.append(
            f"- {near.name}: {fetched / total:.1%} of {total / 1e9:.1f} GB fetched, {requests:,} requests, "
            f"{peer.median / near.median:.2f} times as fast as the peer. "
            f"With the delay it takes {far.median / near.median:.2f} times as long."
        )
    return Race(f"{setup.title('buckets')}, {checkpoint.size}", contenders, peer, "\n".join(remarks))
