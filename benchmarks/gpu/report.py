"""Everything that takes a GPU to prove, as one Markdown file: `make gpu-report`.

It needs neither the network nor Jupyter. The most valuable parts come first, and each runs in a
process of its own, so that one which loses the device takes no other with it. The file is written
anew whenever a part prints, so a crash or the time limit loses nothing.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from time import monotonic, sleep

ROOT = Path(__file__).parents[2]
NOT_RUN = 77  # the exit status of a check whose backend cannot run here
BACKENDS = ("cupy", "triton", "sdpa", "eager", "liger")
DTYPES = ("float16", "bfloat16", "float32")
CHECKS = {
    "conformance": "Conformance",
    "races": "Races in decoding's attention",
    "placements": "Whole models in every placement",
    "healthy": "False alarms in healthy runs",
    "packed": "Packed weights and caches",
}
SECTIONS = {"doctor": "This machine", **CHECKS, "kernels": "Kernels", "tokens": "Whole tokens"}


@dataclass
class Part:
    section: str
    name: str  # empty if it is the section's only part
    command: list[str]
    alone: bool = False  # it is timed, so nothing may run beside it
    state: str = "not started"
    process: subprocess.Popen[bytes] | None = None
    folder: Path | None = None  # of its output

    def start(self, scratch: str) -> None:
        self.folder, self.state = Path(tempfile.mkdtemp(dir=scratch)), "running"
        env = os.environ | {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "HF_HUB_OFFLINE": "1"}
        env |= {"TMPDIR": str(self.folder)} | ({} if self.alone else {"OMP_NUM_THREADS": "1"})
        with (self.folder / "out").open("wb") as out, (self.folder / "err").open("wb") as err:
            command = [sys.executable, "-m", *self.command]
            self.process = subprocess.Popen(command, stdout=out, stderr=err, cwd=ROOT, env=env)

    def is_running(self) -> bool:
        if self.state == "running" and self.process and (code := self.process.poll()) is not None:
            self.state = {0: "done", NOT_RUN: "not run"}.get(code, f"FAILED with status {code}")
        return self.state == "running"

    def stop(self) -> None:
        if self.is_running() and self.process:
            self.process.kill()
            self.process.wait()
            self.state = "cut short"

    def markdown(self) -> str:
        out, err = (self._read(name) for name in ("out", "err"))
        out = f"```\n{out}\n```" if self.section == "doctor" else out
        state = "" if self.state == "done" else f"**{self.state}.** "
        text = f"*{self.name}*: {state}{out}" if self.name else f"{state}\n\n{out}".strip()
        return f"{text}\n\n```\n{err[-2000:]}\n```" if err and "FAILED" in self.state else text

    def _read(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8", "replace").strip() if self.folder else ""


def parts_for(device: str) -> list[Part]:
    on, rehearsal = ["--device", device], device == "cpu"
    parts = [Part("doctor", "", ["llmlab", "doctor"])]
    for check in CHECKS:
        backends = ("auto",) * (check != "conformance") + BACKENDS
        if rehearsal:
            backends = ("cupy", "sdpa")
        if check == "races":
            backends = ("sdpa",) if rehearsal else ("triton",)
        if check == "packed":
            backends = ("eager",) if rehearsal else ("auto", "eager")
        parts += [
            Part(
                check, f"{backend}, {dtype}", ["benchmarks.gpu.checks", check, backend, dtype, *on]
            )
            for backend in backends
            for dtype in (DTYPES[:1] if rehearsal else DTYPES)
        ]
    timed = ("kernels", "tokens")
    return parts + [Part(name, "", [f"benchmarks.gpu.{name}", *on], alone=True) for name in timed]


def tally(parts: list[Part]) -> str:
    counts = Counter(part.state.partition(" with")[0] for part in parts)
    return f"Parts: {', '.join(f'{count} {state}' for state, count in counts.items())}."


def markdown(parts: list[Part], device: str) -> str:
    lines = [f"# llmlab on {device}", tally(parts)]
    if device == "cpu":
        lines.append("**A rehearsal on the CPU, with small sizes. It says nothing of a GPU.**")
    for section, members in groupby(parts, lambda part: part.section):
        lines += [f"## {SECTIONS[section]}", *(part.markdown() for part in members)]
    return "\n\n".join(lines) + "\n"


def run(parts: list[Part], path: Path, device: str, seconds: float, jobs: int) -> None:
    deadline, waiting, written = monotonic() + seconds, list(parts), None

    def write() -> None:
        nonlocal written
        if (text := markdown(parts, device)) != written:
            draft, written = path.with_name(f"{path.name}.draft"), text
            draft.write_text(text, "utf-8")
            draft.replace(path)

    with tempfile.TemporaryDirectory() as scratch:
        try:
            while monotonic() < deadline:
                running = [part for part in parts if part.is_running()]
                if not waiting and not running:
                    break
                alone = any(part.alone for part in [*running, *waiting[:1]])
                if waiting and len(running) < (1 if alone else jobs):
                    part = waiting.pop(0)
                    print(f"{SECTIONS[part.section]} {part.name}", flush=True)
                    part.start(scratch)
                else:
                    write()
                    sleep(0.2)
        finally:
            for part in parts:
                part.stop()
            write()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Exits with 1 if a part failed, or if the time ran out."
    )
    parser.add_argument("--device", default="cuda:0", help='"cpu" rehearses, with small sizes')
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--minutes", type=float, default=10, help="then it stops (default: 10)")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(8, os.cpu_count() or 1),
        help="checks at once, each taking about 1 GB on the GPU (default: the cores, up to 8)",
    )
    asked = parser.parse_args()
    parts = [part for part in parts_for(asked.device) if part.section in asked.only]
    run(parts, asked.out, asked.device, 60 * asked.minutes, max(1, asked.jobs))
    print(f"Wrote {asked.out}. {tally(parts)}")
    return int(any(part.state not in ("done", "not run") for part in parts))


if __name__ == "__main__":
    sys.exit(main())
