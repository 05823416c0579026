"""A command's result, for people."""

import shlex
from collections.abc import Callable
from typing import Any

from robertax.studies.tables import as_text, conclusion, describe, printable, run_rows, target_rows

_SCORES = ("accuracy", "f1", "exact_match", "matthews", "pearson", "spearman")
_STARTS = 10
_SHARES = ("unknown_rate", "padding", "masked_share", "random_pair_share")


def readable(result: dict[str, Any], texts: list[str]) -> str:
    if "predictions" in result:
        pairs = zip(texts or map(printable, result["texts"]), result["predictions"], strict=True)
        return "\n".join(line for text, found in pairs for line in (text, *_prediction(found)))
    if "phases" in result:
        return _plan(result)
    if "analyses" in result:
        return _study(result)
    table = _stage_table(result.pop("start", None), result.pop("stages")) if "stages" in result else []
    if "tasks" in result:
        del result["tasks"]
        table = _aligned(result.pop("table"))
    if "runs" in result:
        table, spread = _run_table(result.pop("runs")), result.pop("spread")
        result |= {name: f"{_value(name, result[name])} ± {value:.2f}" for name, value in spread.items()}
    rows = _rows(result.pop("rows")) if isinstance(result.get("rows"), list) else []
    history = _history(result.pop("starts"), result.pop("changes")) if "starts" in result else []
    facts = [
        f"{name.replace('_', ' ')}: {_value(name, value)}"
        for name, value in result.items()
        if value or not isinstance(value, dict | list)
    ]
    return "\n".join(table + facts + history + rows)


def _study(study: dict[str, Any]) -> str:
    lines = _aligned(as_text(run_rows(study["runs"])))
    for analysis in study["analyses"]:
        where = f" with {describe(analysis['settings'])}" if analysis["settings"] else ""
        if analysis["grid"][1:]:
            lines += ["", f"The best learning rate for each batch{where}:"]
            lines += _aligned(as_text(analysis["best"]))
        if analysis["best"][1:] and analysis["targets"]:
            lines += [
                "",
                "Steps to each loss, at each batch size:",
                *_aligned(as_text(target_rows(analysis))),
            ]
            lines += ["", conclusion(analysis["headline"], analysis["settings"])]
    lines += ["", *(f"Warning: {text}" for text in study["warnings"])]
    command = shlex.join(["robertax", "report", study["out"], "--out", "report.html"])
    return "\n".join(map(printable, [*lines, f"To see it drawn: {command}"]))


def _history(starts: list[dict[str, Any]], changes: list[dict[str, Any]]) -> list[str]:
    def place(event: dict[str, Any]) -> str:
        return f"step {event['step']:,}" + (f" of {event['run']}" if "run" in event else "")

    lines = [""] * bool(starts) + [f"{len(starts) - _STARTS:,} earlier starts are in --json"] * (
        len(starts) > _STARTS
    )
    for start in starts[-_STARTS:]:
        ending = printable(start.get("ending", "no ending is on record"))
        lines.append(f"{start['time']}, from {place(start)} on {start['devices']} device(s): {ending}")
    return lines + ["At {}, {setting} went from {before} to {after}".format(place(c), **c) for c in changes]


def _plan(plan: dict[str, Any]) -> str:
    phases, is_compiled = plan["phases"], plan["check"] == "compiled"
    slices = f" in {plan['slices']} {'slices' if 'TPU' in plan['chip'] else 'nodes'}" * (plan["slices"] > 1)
    rows = [["", *(phase["name"].capitalize() for phase in phases)]]
    for label, key, show in _PLAN_ROWS:
        values = [(phase | phase["memory"])[key] for phase in phases]
        if any(values):
            mark = "~" * (key in plan["estimates"] or key in phases[0]["memory"])
            rows.append([label, *(mark + show(value) if value else "" for value in values)])
    width = max(len(row[0]) for row in rows)
    is_tight = not plan["fits"] and plan["bytes_per_device"] <= plan["device_bytes"]
    notes = [f"{phase['name'].capitalize()}: {phase['advice']}." for phase in phases if phase["advice"]]
    return "\n".join(
        [
            f"{plan['target']}: {plan['devices']:,} x {plan['chip']}{slices}, {plan['precision']}",
            f"Mesh: {' x '.join(f'{name} {size}' for name, size in plan['mesh'].items())}. "
            f"Batch: {plan['batch_size']:,} rows",
            *(f"Attention: {kernel}" for kernel in dict.fromkeys(phase["attention"] for phase in phases)),
            "",
            *_aligned([[label.ljust(width), *cells] for label, *cells in rows]),
            "",
            f"{'Fits' if plan['fits'] else 'Does not fit'}: {'~' * (not is_compiled)}"
            f"{_size(plan['bytes_per_device'])} of the {_size(plan['device_bytes'])} that JAX may use"
            f"{', which leaves no reserve' * is_tight}.",
            f"At {100 * plan['mfu']:g}% MFU: ~{_duration(3600 * plan['hours'])}, "
            f"~{_rounded(plan['chip_hours'])} chip-hours, ~{plan['flops']:.2e} FLOPs.",
            *notes,
            "~ marks an estimate. "
            + (
                "The step was compiled for these chips, and the memory in all is the compiler's figure."
                if is_compiled
                else "The step was lowered for these chips, but not compiled."
            ),
        ]
    )


def _rounded(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.5 else f"{number:.3g}"


def _size(size: float) -> str:
    return f"{_rounded(size / 2**30)} GiB" if size >= 2**30 else f"{_rounded(size / 2**20)} MiB"


def _duration(seconds: float) -> str:
    units = {"hours": 3600, "minutes": 60, "s": 1, "ms": 1e-3}
    unit = next((name for name, size in units.items() if seconds >= size), "ms")
    return f"{_rounded(seconds / units[unit])} {unit}"


_PLAN_ROWS: list[tuple[str, str, Callable[[Any], str]]] = [
    ("Layers", "layers", str),
    ("Width", "width", str),
    ("Parameters", "parameters", lambda count: f"{_rounded(count / 1e6)} M"),
    ("Steps", "steps", "{:,}".format),
    ("  and to recover", "recovery_steps", "{:,}".format),
    ("  in the ramp", "ramp_steps", "{:,}".format),
    ("Microbatches on a device", "microbatches", str),
    ("  rows in each", "microbatch_size", str),
    ("Memory on a device", "bytes_per_device", _size),
    ("  weights and moments", "state", _size),
    ("  working copy, gradients", "working", _size),
    ("  activations", "activations", _size),
    ("Checkpoint", "checkpoint_bytes", _size),
    ("A step", "step_seconds", _duration),
    ("  compute at peak", "compute_seconds", _duration),
    ("  communication", "communication_seconds", _duration),
    ("Time", "hours", lambda hours: _duration(3600 * hours)),
]


def _prediction(found: Any) -> list[str]:
    if isinstance(found, list):
        return [f"  {guess['probability']:6.1%}  {next(iter(guess.values()))!r}" for guess in found]
    if "answer" not in found:
        return [f"  {found['score']:.3f}"]
    return [f"  {found['answer']!r}" if found["answer"] else "  (no answer)"]


def _run_table(runs: list[dict[str, Any]]) -> list[str]:
    if len(runs) == 1:
        return []
    sound = next(run for run in runs if "diverged" not in run)
    names = [name for name in sound if name.endswith(_SCORES) and "answerable" not in name] + ["best_epoch"]
    rows = [["Run", *(name.replace("_", " ") for name in names), ""]]
    for run in runs:
        flag = "diverged" if "diverged" in run else "one class" * run["single_class"]
        rows.append([run["run"], *(_value(name, run.get(name, "")) for name in names), flag])
    return _aligned(rows)


def _stage_table(start: dict[str, Any] | None, stages: list[dict[str, Any]]) -> list[str]:
    domains = list(stages[-1]["perplexities"])
    rows = [["After", "Shape", *domains, "AP", "AP+"]]
    for stage in filter(None, [start, *stages]):
        averages = map(stage.get, ("average_perplexity", "average_increased_perplexity"))
        cells = [
            "" if x is None else f"{x:.2f}" for x in (*map(stage["perplexities"].get, domains), *averages)
        ]
        rows.append([stage.get("domain", "--init"), f"{stage['layers']} x {stage['width']}", *cells])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths, strict=True)).rstrip() for row in rows]


def _rows(rows: list[dict[str, Any]]) -> list[str]:
    lines = []
    for number, row in enumerate(rows, 1):
        legend = f", {len(row['targets'])} to predict, as ⟦shown→target⟧" if row["targets"] else ""
        lines += ["", f"Row {number}: {len(row['inputs'])} tokens{legend}"]
        for example in row["examples"]:
            label = {None: "", False: "(B follows) ", True: "(B is random) "}[example.get("is_random")]
            lines.append("  " + label + printable(example["text"]))
    return lines


def _value(name: str, value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_value(key, each)}" for key, each in value.items())
    if isinstance(value, list):
        return ", ".join(map(str, value))
    if name == "last_good_checkpoint" and value is None:
        return "none"
    if name == "seconds_left":
        return f"{value:,.0f} ({_duration(value)})"
    if isinstance(value, float) and name.endswith(("learning_rate", "epsilon")):
        return f"{value:g}"
    if isinstance(value, float) and name.endswith(_SCORES):
        return f"{value:.2f}%"
    if name == "tokens_per_second":
        return _rounded(value)
    if name == "flops":
        return f"{value:.2e}"
    if name in _SHARES:
        return f"{value:.2%}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4f}"
    return "unknown" if value is None else str(value)
