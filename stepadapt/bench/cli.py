"""The `stepadapt` command."""

import argparse
import os
import sys
from collections.abc import Sequence

from stepadapt.bench import (
    candidates,
    comparison,
    data,
    directions,
    files,
    fit,
    speed,
    studies,
    suite,
    tasks,
)
from stepadapt.bench.scoring.report import Report, format_skipped_tasks


def _compare(args: argparse.Namespace) -> None:
    folder = files.writable_folder(args.out)
    result = comparison.compare(args.task, args.optimizers, steps=args.steps, seeds=args.seeds)
    print(result)
    stem = files.safe_name(result.task)
    result.save(table := folder / f"{stem}.json")
    picture = files.write_figure(folder / f"{stem}.png", result.plot())
    print(f"Wrote {picture} and {table}")


def _bench(args: argparse.Namespace) -> None:
    if args.list:
        for name in tasks.expand(args.tasks or ["small", "test", "large"]):
            spec = tasks.spec(name)
            print(f"{name:<23} {spec.workload:<14}{tasks.group(name):<12}{spec}")
        return
    names = args.tasks or "development"
    if args.tune:
        if missed := suite.tune_baselines(args.tune, names, args.out, args.processes):
            print(format_skipped_tasks(missed))
        print(f"Wrote the baselines to {os.path.join(args.out, 'baselines')}")
        return
    if args.report:
        report = Report.load(args.out)
    else:
        report = suite.score(
            args.optimizers,
            names,
            seeds=args.seeds,
            out=args.out,
            baseline=args.baseline,
            retune=args.retune,
            confirm=args.confirm,
            processes=args.processes,
        )
    print(report)
    print(f"\nWrote {report.save(args.out)}")


def _fit(args: argparse.Namespace) -> None:
    if args.ablate:
        print(fit.ablate(args.tasks, args.out))
    else:
        print(fit.fit(args.tasks, args.rounds, args.out))


def _study(args: argparse.Namespace) -> None:
    if args.list:
        print("\n".join(studies.STUDIES))
        return
    if args.name is None:
        raise ValueError(f"Name a study: {', '.join(studies.STUDIES)}.")
    options = {key: getattr(args, key) for key in ("seeds", "steps", "data_sets", "processes")}
    runner = studies.create_runner(args.name, args.size, args.out, **options)
    minutes = studies.estimate_minutes(args.name, args.size, runner)
    print(studies.STUDIES[args.name].module.__doc__)
    print(f"Expect about {minutes} min on two cores, or less if runs are stored.\n", flush=True)
    claims, picture = studies.run_experiment(args.name, runner, f"{args.name}-{args.size}")
    for claim in claims:
        print(f"{claim.claim}: {claim.verdict}.\n    {claim.measurement}")
    print(f"\nWrote {picture} and {picture.with_suffix('.md')}")


def _speed(args: argparse.Namespace) -> None:
    path = files.writable_folder(args.out) / "speed.md"
    keys = ("parts", "models", "sizes", "leaves", "dtypes", "optimizers", "text")
    options = {key: value for key in keys if (value := getattr(args, key))}
    sections = []
    for title, table in speed.tables(**options, quick=args.quick):
        print(f"{title}\n\n{table}\n", flush=True)
        sections.append(f"## {title}\n\n{table.markdown()}\n")
        files.write_text(path, "\n".join(sections))
    print(f"Wrote {path}")


def _names(parser: argparse.ArgumentParser, flag: str, text: str) -> None:
    """An option that takes several names, apart or with commas between."""

    class Split(argparse.Action):
        def __call__(self, parser, namespace, values, option_string=None) -> None:  # noqa: ANN001
            names = ",".join(values or ()).split(",")
            setattr(namespace, self.dest, [name for name in names if name])

    parser.add_argument(flag, nargs="+", action=Split, metavar="NAME", help=text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("stepadapt", description="Compare and score step-size rules.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    known = f"{', '.join(candidates.NAMED)}, or your own as module:factory"

    def command(name: str, text: str, **defaults: object) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        if "seeds" in defaults:
            usual = defaults["seeds"] or "the task's"
            sub.add_argument("--seeds", type=int, help=f"runs of each (default {usual})")
        sub.add_argument(
            "--out", default=suite.DEFAULT_FOLDER, metavar="DIR", help="(default %(default)s)"
        )
        sub.add_argument(
            "--data", metavar="DIR", help=f"data sets (default ${data.FOLDER_VARIABLE} or a cache)"
        )
        sub.set_defaults(**defaults)
        return sub

    compare = command(
        "compare",
        "Train one task with several optimizers; print a table and write a plot.",
        seeds=1,
        run=_compare,
        optimizers=comparison.DEFAULT_OPTIMIZERS,
    )
    compare.add_argument("--task", default="digits", help="see `bench --list` (default digits)")
    _names(compare, "--optimizers", f"{comparison.SWEEP}, {known}")
    compare.add_argument("--steps", type=int, help="the length of a run (default the task's)")

    bench = command(
        "bench",
        "Score optimizers against tuned baselines. Run it again to resume.",
        seeds=None,
        run=_bench,
        optimizers=["auto"],
    )
    _names(bench, "--optimizers", f"the groups ours, peers and checks, {known} (default auto)")
    _names(bench, "--tasks", "names, workloads, development (default), test, large, variations-N")
    bench.add_argument("--baseline", choices=directions.BASELINES, help="to compare with too")
    _names(bench, "--tune", f"only tune these baselines anew: {', '.join(directions.BASELINES)}")
    bench.add_argument("--retune", action="store_true", help="ignore the shipped baselines")
    bench.add_argument(
        "--confirm", action="store_true", help="repeat each loss to default Adam on fresh seeds"
    )
    bench.add_argument("--processes", type=int, help="runs at once (default one for each core)")
    bench.add_argument("--list", action="store_true", help="print each task and its workload")
    bench.add_argument("--report", action="store_true", help="only report on all scores in --out")

    fitting = command(
        "fit",
        "Fit the constants of `auto` on development and generated tasks.",
        run=_fit,
        tasks=["development", "variations-75"],
    )
    _names(fitting, "--tasks", "as for bench (default development variations-75)")
    fitting.add_argument("--rounds", type=int, default=1, help="(default 1)")
    fitting.add_argument("--ablate", action="store_true", help="take out each part instead")

    study = command("study", "Rerun an experiment of the two papers.", seeds=3, run=_study)
    study.add_argument("name", nargs="?", metavar="NAME", help="see --list")
    study.add_argument("--size", default="quick", choices=studies.SIZES, help="(default quick)")
    study.add_argument("--steps", type=int, help="the length of a run (default the size's)")
    _names(study, "--data-sets", f"in place of the size's: {', '.join(studies.DATA_SETS)}")
    study.add_argument("--processes", type=int, help="runs at once (default one for each core)")
    study.add_argument("--list", action="store_true", help="print one study a line, and stop")

    timing = command("speed", "Measure the time and memory that adapting costs.", run=_speed)
    usual = " ".join(speed.USUAL_PARTS)
    _names(timing, "--parts", f"{', '.join(speed.PARTS)} (default {usual})")
    usual = " ".join(speed.OPTIMIZERS)
    _names(timing, "--optimizers", f"{', '.join(speed.updates.SUBJECTS)} (default {usual})")
    _names(timing, "--models", f"{', '.join(speed.MODELS)} (default the first two)")
    timing.add_argument(
        "--sizes", nargs="+", type=float, metavar="N", help="time made-up trees of these sizes"
    )
    timing.add_argument(
        "--leaves", nargs="+", type=int, metavar="N", help="for --sizes and compile (default 200)"
    )
    _names(timing, "--dtypes", f"{', '.join(speed.DTYPES)} (default float32)")
    timing.add_argument("--text", metavar="FILE", help="what the accelerator part trains on")
    timing.add_argument("--quick", action="store_true", help="small inputs only")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    args = _parser().parse_args(argv)
    if args.data:
        os.environ[data.FOLDER_VARIABLE] = os.path.abspath(os.path.expanduser(args.data))
    sys.path.append(os.getcwd())  # for module:factory
    try:
        args.run(args)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader has exited, as `head` does. Without this, the flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # 128 + SIGPIPE
    except ValueError as error:
        print(f"stepadapt: error: {error}", file=sys.stderr)
        return 2
    return 0
