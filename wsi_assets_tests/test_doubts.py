"""The manual's table of doubts is the code's. `python -m wsi_assets_tests.test_doubts` writes it again."""

from pathlib import Path

from wsi_assets.doubts import Doubt, Effect

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/doubts.md"
HEADINGS = {
    Effect.REFUSE: "What stops a command",
    Effect.EXCLUDE: "What is excluded",
    Effect.MARK: "What marks a result",
    Effect.INFORM: "What only informs",
}


def page_with_todays_tables():
    lines = [PAGE.read_text(encoding="utf-8").partition(f"## {HEADINGS[Effect.REFUSE]}")[0].rstrip()]
    for effect, heading in HEADINGS.items():
        lines += ["", f"## {heading}", "", "| Kind | Effect | Meaning | Key |", "|---|---|---|---|"]
        own = (doubt for doubt in Doubt if doubt.effect is effect)
        lines += [f"| `{one}` | {effect} | {one.message} | {one.key and f'`{one.key}`'} |" for one in own]
    return "\n".join([*lines, ""])


def test_the_manual_lists_todays_doubts():
    assert PAGE.read_text(encoding="utf-8") == page_with_todays_tables()


def test_every_refusal_names_the_key_that_overrides_it():
    assert all(doubt.key for doubt in Doubt if doubt.effect is Effect.REFUSE)


if __name__ == "__main__":
    PAGE.write_text(page_with_todays_tables(), encoding="utf-8")
