"""encdb's searches beside plaintext libraries, at equal recall, on one thread unless a column says otherwise."""

import argparse
import json
from pathlib import Path
from typing import Any

from bench import datasets, race
from bench.contenders import CONTENDERS

OURS = ("sealed", "lwe", "aspe")
COLUMNS = ("batch", "single", "threads", "callers")


def _print_race(title: str, results: dict[str, Any]) -> None:
    def best(prefix: str, mode: str) -> float:
        return max((each.get(mode, 0) for name, each in results.items() if name.startswith(prefix)), default=0)

    print(f"\n{title}\n{'':15}{'setting':>12}{'recall':>8}" + "".join(f"{name:>9}" for name in COLUMNS))
    for name, found in results.items():
        if not found:
            print(f"{name:15} does not reach this recall")
            continue
        variant, effort, recall = found["setting"]
        line = f"{name:15}{f'{effort}, {variant}' if variant else effort:>12}{recall:8.3f}"
        line += "".join(f"{found[mode]:9,.0f}" if mode in found else " " * 9 for mode in COLUMNS)
        for peer in ("faiss", "symphonyqg") if name in OURS else ():
            if best(peer, "batch"):
                line += f"  {peer} x" + "/".join(f"{found[mode] / best(peer, mode):.2f}" for mode in COLUMNS[:2])
        print(line, flush=True)


def _curve(runner: race.Runner, setting: race.Setting) -> list[tuple[float, float]]:
    points = []
    for effort in sorted({max(1, round(setting.effort * factor)) for factor in (0.25, 0.5, 0.7, 1, 1.5, 2.5, 4)}):
        recall = runner.call(race.recall, setting.variant, effort, 10)
        points.append((recall, runner.call(race.speed, setting._replace(effort=effort), 10, "batch")))
    return points


def _plot(curves: dict[str, dict[str, list[tuple[float, float]]]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(5.5 * len(curves), 4.2), layout="constrained")
    for axes, (dataset, lines) in zip(figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True):
        for name, points in lines.items():
            label = f"encdb {name}" if name in OURS else name
            axes.plot(*zip(*points, strict=True), "o-" if name in OURS else ".--", label=label, markersize=4)
        axes.set(title=dataset, xlabel="recall@10", ylabel="queries a second", yscale="log", xlim=(0.85, 1))
        axes.grid(alpha=0.3, which="both")
    figure.axes[0].legend(frameon=False, fontsize="small")
    figure.savefig(path, dpi=110)


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench search", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--sets", nargs="+", default=["sift-1m", "dino-500k"], help="NAME, or NAME@ROWS for a part")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=[n for n in CONTENDERS if n != "faiss-flat"])
    parser.add_argument("--build", nargs="*", default=[*OURS, "faiss-fastscan"], help="build these even if cached")
    parser.add_argument("--harder", action="store_true", help="also race at recall 0.99, and at k=100")
    parser.add_argument("--plot", type=Path, help="write recall against speed to this image")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args(arguments)
    if "scann" in options.only and not CONTENDERS["scann"].python.exists():
        print("ScaNN is left out. `make scann` sets it up, with Python 3.13.")
        options.only.remove("scann")
    report: dict[str, Any] = {}
    curves = {}
    for dataset in options.sets:
        datasets.load(dataset, options.data)
        built = report[f"{dataset} build"] = {}
        for name in options.only:
            if name in options.build or not (datasets.CACHE / f"{dataset}.{name}").exists():
                built[name] = race.build(name, dataset, options.data)
                print(
                    dataset,
                    name,
                    "built in {seconds:.1f} s; peak memory {peak:.2f}x, disk {disk:.2f}x".format(**built[name]),
                )
        runners = {name: race.Runner(name, dataset, options.data) for name in options.only}
        modes = {name: COLUMNS if name == "sealed" else COLUMNS[:2] for name in runners}
        results = report[dataset] = race.race(runners, 10, 0.95, modes)
        _print_race(f"{dataset}: queries a second at recall@10 0.95", results)
        for name in filter(OURS.__contains__, runners):
            default = runners[name].call(race.recall, None, None, 10)
            pace = runners[name].call(race.speed, race.Setting(None, None, default), 10, "batch")
            print(
                f"{name}: by default recall {default:.3f} at {pace:,.0f}; memory {runners[name].call(race.memory):.2f}x"
            )
        if options.plot:
            curves[dataset] = {name: _curve(runners[name], each["setting"]) for name, each in results.items() if each}
        rivals = {name: runner for name, runner in runners.items() if name not in ("lwe", "aspe", "scann")}
        for k, target in ((10, 0.99), (100, 0.95)) if options.harder else ():
            title = f"{dataset}: queries a second at recall@{k} {target}"
            report[title] = race.race(rivals, k, target, dict.fromkeys(rivals, COLUMNS[:2]))
            _print_race(title, report[title])
        for runner in runners.values():
            runner.close()
    if options.plot:
        _plot(curves, options.plot)
    if options.json:
        options.json.write_text(json.dumps(report, indent=1))
