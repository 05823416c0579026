"""What each kind of manifest must hold, so that one that was edited is refused by name."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from data_pipeline.errors import UserError

# Each name has a type, or entries of its own. A name that ends in ? may be absent, as in older formats.
type Entries = Mapping[str, Any]

_BUILT: Entries = {"request": dict, "result": dict, "files?": dict}
_COUNTS: Entries = dict.fromkeys(("documents", "sentences", "tokens", "words?", "unknown?", "skipped?"), int)
_STORE: Entries = {
    **_BUILT,
    "request": {"tokenizer": str, "rules?": int},
    "result": {**_COUNTS, "dtype": str, "fingerprint": str, "skipped_because?": dict},
}
_RUN: Entries = {
    **dict.fromkeys(("settings", "architecture", "inputs", "sources?"), dict),
    **dict.fromkeys(("starts?", "changes?"), list),
    "result?": dict | None,
}
ENTRIES = dict.fromkeys(("domain", "tokenizer", "export", "index", "copy", "check"), _BUILT) | {
    "store": _STORE,
    "run": _RUN,
    "lifelong": _RUN,
}


def require_entries(file: Path, found: Mapping[str, Any], entries: Entries, prefix: str = "") -> None:
    for declared, kind in entries.items():
        if (name := declared.removesuffix("?")) != declared and name not in found:
            continue
        if name not in found or not isinstance(found[name], dict if isinstance(kind, dict) else kind):
            fault = "is not as robertax wrote it" if name in found else "is missing"
            raise UserError(f"{file}: {prefix}{name} {fault}; undo the edit, or restore the file from a copy")
        if isinstance(kind, dict):
            require_entries(file, found[name], kind, f"{prefix}{name}.")
