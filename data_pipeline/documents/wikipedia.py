"""WikiExtractor's output: each article between <doc> and </doc>, with its title on the first line."""

import re
from pathlib import Path

from data_pipeline.documents.lines import Lines, whole
from data_pipeline.documents.records import Records, Skipped, Text
from data_pipeline.errors import UserError

START = re.compile(r'\s*<doc id="')
JSON_START = re.compile(r'[\s\[]*{\s*"id":\s*"\d+",\s*"revid":\s*"\d+",\s*"url":')  # Of its --json.


def unescaped(text: Text | Skipped) -> Text | Skipped:
    if isinstance(text, Skipped):
        return text
    return (
        (text if isinstance(text, str) else "".join(text))
        .replace("&lt;", "<")
        .replace("&gt;", ">")
        .replace("&amp;", "&")
    )


def read(path: Path, lines: Lines) -> Records:
    opened = 0
    article: list[str] = []
    for number, raw in lines:
        line = whole(raw).strip()
        if not opened and START.match(line):
            opened, article = number, []
        elif opened and line == "</doc>":
            # The tool leaves a redirect as a bare title.
            yield unescaped("\n".join(article)) if len(article) > 1 else Skipped("only a title")
            opened = 0
        elif opened and START.match(line):
            break
        elif line and not opened:
            raise UserError(f"{path}:{number}: text outside <doc> and </doc>; extract the articles again")
        elif line:
            article.append(line)
    if opened:
        raise UserError(
            f"{path}:{opened}: this <doc> has no </doc>, so the file is cut off; extract it again"
        )
