"""What the benchmark scripts share."""

import contextlib
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from wsod_ray.pipeline.cluster import private_environment

VIRUSES = {"adeno": 80, "noro": 30, "papilloma": 55, "rota": 80}  # diameters in pixels
WSOD = [sys.executable, "-m", "wsod_ray"]


@contextlib.contextmanager
def workspace(keep=None):
    """A scratch folder, or `keep`, with Ray and S3 clients held on loopback."""
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory() as scratch:
        os.environ.update(private_environment(Path(home)), AWS_EC2_METADATA_DISABLED="true")
        folder = Path(keep or scratch).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        yield folder


def timed(*command, ok=(0,)):
    """Run a command. Returns its seconds, and the peak resident megabytes of its largest process and of all."""
    peaks = [0.0, 0.0]
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        ended = threading.Event()

        def watch():
            while not ended.wait(0.5):
                with contextlib.suppress(psutil.Error):
                    own = psutil.Process(process.pid)
                    sizes = [each.memory_info().rss / 1e6 for each in (own, *own.children(recursive=True))]
                    peaks[:] = max(peaks[0], *sizes), max(peaks[1], sum(sizes))

        threading.Thread(target=watch, daemon=True).start()
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        ended.set()
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in ok:
            output.seek(0)
            raise RuntimeError(output.read())
    largest = max(peaks[0], usage.ru_maxrss / 1e3)
    return seconds, largest, max(largest, peaks[1])


def wsod(*arguments):
    return timed(*WSOD, *arguments)


def print_table(header, rows):
    for row in [header, ["---"] * len(header), *rows]:
        print(
            "| " + " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in row) + " |",
            flush=True,
        )
    print()
