"""One job's overhead under ranktrace, TraceML and TrainCheck: `python -m tests.benchmarks.peers [NAME...]`.

Each peer is installed into an environment of its own, under .venv-peers. It borrows this environment's packages, so
that all run the same torch and Lightning. Each tool runs with its default settings, and torchrun starts the ranks.
"""

import importlib.metadata
import shlex
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from tests.benchmarks.turns import SCRIPT, Workload, overhead, timed_job
from tests.support.jobs import RANKTRACE
from tests.support.paths import ROOT

HOME = ROOT / ".venv-peers"
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
WORKLOAD = Workload("50 ms step", 45, 16, 20)


def environment(package):
    """The bin folder of an environment that has the package."""
    home = HOME / package
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    if not (home / "installed").exists():
        venv.create(home, symlinks=True)
        # The checkout too: Lightning loads ranktrace's entry point, which does nothing unless it is asked to.
        borrowed = [str(HOME.parent), *(path for path in sys.path if path.endswith("-packages"))]
        (packages / "borrowed.pth").write_text("\n".join(borrowed))
        torch = f"torch=={importlib.metadata.version('torch').partition('+')[0]}"
        pip = [sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--quiet"]
        subprocess.run([*pip, torch, package], check=True, capture_output=True, text=True)
        (home / "installed").touch()
    (installed,) = importlib.metadata.distributions(name=package, path=[str(packages)])
    print(f"{package} {installed.version}")
    return home / "bin"


def traceml():
    return [environment("traceml-ai") / "traceml", "run", "--nproc-per-node=2", SCRIPT]


def traincheck():
    """It writes a changed script beside the one given, and puts its name into the shell script that starts it."""
    scripts = environment("traincheck")
    start = HOME / "start.sh"
    start.write_text(shlex.join([str(scripts / "python"), *TORCHRUN, SCRIPT.name]) + "\n")
    script = shutil.copy(SCRIPT, HOME)
    return [scripts / "traincheck-collect", "--pyscript", script, "--shscript", start, "--models-to-track", "model"]


TOOLS = {"ranktrace": lambda: [*RANKTRACE, "run", "--ranks", "2", SCRIPT], "TraceML": traceml, "TrainCheck": traincheck}


def main():
    with timed_job([sys.executable, *TORCHRUN, SCRIPT]) as plain:
        for name in sys.argv[1:] or TOOLS:
            try:
                with timed_job(TOOLS[name]()) as watched:
                    overhead(plain, watched, WORKLOAD, f"under {name}")
            except (subprocess.CalledProcessError, RuntimeError, OSError, ValueError) as error:
                print(f"{name} did not run here: {getattr(error, 'stderr', None) or error}")


if __name__ == "__main__":
    main()
