"""Runs a command, prints its result, and turns errors into one line and an exit code."""

import json
import logging
import sys
from typing import Any

import robertax
from robertax.cli.parser import parse

DIVERGED, BAD_INPUT, RESUME_ME, ABORTED = 3, 2, 75, 130


def main(words: list[str] | None = None) -> int:
    _silence_orbax_tracebacks()
    try:
        arguments = parse(sys.argv[1:] if words is None else words)
        command, as_json = arguments.pop("command"), arguments.pop("json", False)
        result = getattr(robertax, command)(**arguments)
    except robertax.UserError as error:
        return _stop(f"error: {error}", BAD_INPUT)
    except OSError as error:
        return _stop(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}", BAD_INPUT
        )
    except MemoryError as error:
        return _stop(f"error: the host is out of memory ({error})", BAD_INPUT)
    except robertax.Diverged as error:
        return _stop(f"diverged: {error}", DIVERGED)
    except robertax.Interrupted as notice:
        return _stop(str(notice), RESUME_ME)
    except KeyboardInterrupt:
        return _stop("stopped", ABORTED)
    print(json.dumps(result) if as_json else _readable(result, arguments.get("texts", [])))
    return 0


def _silence_orbax_tracebacks() -> None:
    """Orbax raises each failure, but also logs it, and its other reads then die on a closed event loop."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    report = sys.unraisablehook
    sys.unraisablehook = lambda fault: (
        None if str(fault.exc_value) == "Event loop is closed" else report(fault)
    )


def _stop(message: str, code: int) -> int:
    print(f"robertax: {' '.join(message.splitlines())}", file=sys.stderr)
    return code


def _readable(result: dict[str, Any], texts: list[str]) -> str:
    if not texts:
        table = _stage_table(result.pop("stages")) if "stages" in result else []
        return "\n".join(
            table + [f"{name.replace('_', ' ')}: {_number(value)}" for name, value in result.items()]
        )
    lines = []
    for text, guesses in zip(texts, result["predictions"], strict=True):
        lines += [text, *(f"  {guess['probability']:6.1%}  {guess['token']!r}" for guess in guesses)]
    return "\n".join(lines)


def _stage_table(stages: list[dict[str, Any]]) -> list[str]:
    domains = list(stages[-1]["perplexities"])
    rows = [["After", "Shape", *domains, "AP", "AP+"]]
    for stage in stages:
        values = [*map(stage["perplexities"].get, domains), stage["average_perplexity"]]
        cells = ["" if x is None else f"{x:.2f}" for x in (*values, stage["average_increased_perplexity"])]
        rows.append([stage["domain"], f"{stage['layers']} x {stage['width']}", *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]


def _number(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if isinstance(value, int) or value >= 1000 else f"{value:.4f}"
    return "unknown" if value is None else str(value)
