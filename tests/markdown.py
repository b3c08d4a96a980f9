"""The code in the manual, so that tests run what its readers will."""

import re
import shlex
import sys
import types
import uuid

from tests.conftest import ROOT

_FENCE_OR_HEADING = re.compile(r"^```(?P<language>\w*)\n(?P<code>.*?)^```$|^#+ (?P<heading>[^\n]*)", re.M | re.S)


def code_blocks(page, heading=None, language="python"):
    """A page's blocks, or those between one heading and the next. Blank lines in front keep their line numbers."""
    text, current, blocks = (ROOT / page).read_text(), None, []
    for match in _FENCE_OR_HEADING.finditer(text):
        current = match["heading"] or current
        if match["language"] == language and heading in (None, current):
            blocks.append("\n" * text.count("\n", 0, match.start("code")) + match["code"])
    assert blocks, f"{page} has no {language} block under {heading!r}"
    return blocks


def commands(page, heading=None):
    """The words of each command in the `sh` blocks."""
    lines = "\n".join(code_blocks(page, heading, "sh")).replace("\\\n", " ").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


class Reader:
    """Runs a page's blocks in one namespace, whose variables are this object's attributes."""

    def __init__(self, page, **given):
        self._page = page
        self._module = types.ModuleType(f"manual_{uuid.uuid4().hex}")
        sys.modules[self._module.__name__] = self._module  # where dataclasses and pickle look for its classes
        vars(self._module).update(given)

    def run(self, heading=None, block=None, **given):
        """All the blocks under a heading, or the one with that index."""
        vars(self._module).update(given)
        blocks = code_blocks(self._page, heading)
        for code in blocks if block is None else [blocks[block]]:
            exec(compile(code, ROOT / self._page, "exec"), vars(self._module))
        return self

    def __getattr__(self, name):
        return getattr(self._module, name)
