"""Write the manual's list of flags to standard output: python scripts/flag_docs.py > docs/flags.md"""

import textwrap

from dryserve.scenario import effects
from dryserve.scenario.flags import TITLES, table

INTRODUCTION = """\
# Flags

What dryserve makes of each flag in a [launch command](launch-command.md). `scripts/flag_docs.py` writes this page.

- **Modelled** flags shape the result. Where values are listed, the flag's other values are not modelled.
- Flags **without effect** concern addresses, access, logs, loading or the API's shape, and are accepted as they are.
- A flag that is **not modelled** is reported, unless it only spells out the engine's default.

Each flag stands once, under its main spelling. Short forms and `--no-` forms are in the same class.
"""


def spelling_of(flag):
    own = "--" + flag.name.replace("_", "-")
    spellings = flag.spellings or flag.negations
    return own if own in spellings else max(spellings, key=len)


def entry(engine, flag):
    values = effects.MODELLED[engine].get(flag.name)
    if not isinstance(values, tuple):
        return f"`{spelling_of(flag)}`"
    return f"`{spelling_of(flag)}` ({', '.join(map(str, values))})"


def class_of(engine, flag):
    if flag.name in effects.MODELLED[engine]:
        return "Modelled"
    return "Without effect" if effects.has_no_effect(engine, flag.name) else "Not modelled"


def paragraph(title, entries):
    text = textwrap.fill(", ".join(entries), 160, break_on_hyphens=False, break_long_words=False)
    return f"### {title}\n\n{text}\n"


def section(engine):
    known = table(engine)
    flags = sorted(set(known.flags.values()), key=spelling_of)
    parts = [f"## {TITLES[engine]} {known.release}\n"]
    for title in ("Modelled", "Without effect", "Not modelled"):
        parts.append(paragraph(title, [entry(engine, flag) for flag in flags if class_of(engine, flag) == title]))
    former = [
        f"`{old}` ({class_of(engine, flag).lower() if old in flag.spellings else f'now `{spelling_of(flag)}`'})"
        for old, flag in sorted(known.former.items())
    ]
    return "\n".join([*parts, paragraph("From older releases", former)])


def page():
    return "\n".join([INTRODUCTION, *map(section, TITLES)])


if __name__ == "__main__":
    print(page(), end="")
