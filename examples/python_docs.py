"""Write the English help pages that ship with CPython to FOLDER/train.jsonl and FOLDER/valid.jsonl."""

import json
import sys
from pathlib import Path
from pydoc_data.topics import topics

paragraphs = (" ".join(block.split()) for page in topics.values() for block in page.split("\n\n"))
# Pages overlap, and tables and code are not English.
records = [
    json.dumps({"text": text}) + "\n"
    for text in dict.fromkeys(paragraphs)
    if len(text) > 60 and sum(c.isalpha() or c == " " for c in text) > 0.85 * len(text)
]
folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
(folder / "train.jsonl").write_text("".join(record for n, record in enumerate(records) if n % 20))
(folder / "valid.jsonl").write_text("".join(records[::20]))
