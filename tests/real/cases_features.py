"""Adds adapters, schemas and images to the requests of a case, for either engine."""

from hypothesis import strategies as st
from real.cases import cases, pick

VISION = "Qwen/Qwen2.5-VL-7B-Instruct"
SIDE = 28  # pixels of its tokens


@st.composite
def featured(draw, commands, features, feature):
    """Each of the `features` changes a case. The `feature` is one's name, or "together" for all but two at most."""
    scenario, rows = draw(cases(commands))
    names = [feature]
    if feature == "together":
        left_out = draw(st.lists(pick(*features), max_size=2))
        names = [name for name in features if name not in left_out]
    for name in names:
        features[name](draw, scenario, rows)
    return scenario, rows


def with_adapters(draw, scenario, rows):
    scenario["workload"]["columns"]["adapter"] = "adapter"
    names = draw(pick(["a", "b", "c", "d", ""], ["", "", "a", "b"]))
    for row in rows:
        row["adapter"] = draw(pick(*names))


def with_schemas(draw, scenario, rows, compile_ms):
    scenario["structured_output"] = {"compile_ms": draw(pick(*compile_ms)), "mask_us": draw(pick(0, 40))}
    scenario["workload"]["columns"]["schema"] = "schema"
    for index, row in enumerate(rows):
        row["schema"] = draw(pick(f"new{index}", "", "", "a", "b"))


def with_images(draw, scenario, rows, shared, private):
    """The largest images of several requests, and of one, have so many tokens."""
    scenario["workload"]["columns"]["images"] = "images"
    for index, row in enumerate(rows):
        at, row["images"] = 0, []
        for place in range(draw(pick(1, 0, 2, 3))):
            name, tokens = draw(pick(("a", shared), ("b", 5), ("c", 9), (f"{index}.{place}", private), (f"{index}", 7)))
            at += draw(pick(0, 0, 3, 16, max(row["in"] - at - tokens, 0)))
            if at + tokens <= row["in"]:
                row["images"].append({"id": name, "width": tokens * SIDE, "height": SIDE, "offset": at})
                at += tokens
