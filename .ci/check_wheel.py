"""Builds the wheel, installs it outside the checkout, and runs the demo and the annotation page from there."""

import os
import re
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

with tempfile.TemporaryDirectory() as scratch:
    folder, pip = Path(scratch), [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", folder, Path(__file__).parent.parent], check=True)
    # The dependencies are those of this environment: a second PyTorch would add gigabytes and prove nothing.
    subprocess.run([*pip, "install", "--no-deps", "--target", folder / "site", *folder.glob("*.whl")], check=True)
    outside = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder / "site")}, "text": True}
    location = subprocess.check_output([sys.executable, "-c", "import wsod_ray; print(wsod_ray.__file__)"], **outside)
    assert location.startswith(str(folder)), location

    wsod = folder / "site/bin/wsod"
    summary = subprocess.check_output([wsod, "label"], **outside)
    assert float(re.search(r"AP50 ([\d.]+)", summary)[1]) >= 90, summary
    assert (folder / "demo/picks.png").exists()
    assert (folder / "demo/run/report.html").exists()

    command = [wsod, "annotate", "demo/images", "--diameter", "32px", "--out", "answers.csv", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, **outside) as server:
        try:
            with urllib.request.urlopen(server.stdout.readline().split()[1]) as reply:
                assert b"Is there a particle?" in reply.read()
        finally:
            server.terminate()
print("the wheel works")
