"""The job of worker.py, which runs in the sandbox: counts the words of each turn, until an empty one."""

import json
from collections import Counter
from pathlib import Path

words: Counter[str] = Counter()
while text := Path("/tmp/turns").read_text():
    words.update(text.lower().split())
    Path("/tmp/answers").write_text(f"{words.total()} words so far")
Path("report.json").write_text(json.dumps(dict(words.most_common(3))))
