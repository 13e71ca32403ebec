"""Finding a profile's lines by the comments that mark them in a test."""

import linecache


def mark_of(entry):
    return linecache.getline(entry.file or "", entry.line or 0).partition("  # ")[2].strip()


def by_mark(profile):
    return {mark_of(line): line for line in profile.lines}


def check_trap(profiled, script, trap, *words):
    """`script(engine, is_mended)` gets this advice alone, at its line `# here`, unless mended."""
    advice = profiled(script, False).advice
    assert [(each.trap, mark_of(each)) for each in advice] == [(trap, "here")], advice
    for word in words:
        assert word in advice[0].text
    assert profiled(script, True).advice == []
