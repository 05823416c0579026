"""Print the English help pages that ship with CPython, as JSON Lines. The quick start trains on them."""

import json
from pydoc_data.topics import topics

paragraphs = (" ".join(block.split()) for page in topics.values() for block in page.split("\n\n"))
# Pages overlap, and tables and code are not English.
for paragraph in dict.fromkeys(paragraphs):
    if len(paragraph) > 60 and sum(c.isalpha() or c == " " for c in paragraph) > 0.85 * len(paragraph):
        print(json.dumps({"text": paragraph}))
