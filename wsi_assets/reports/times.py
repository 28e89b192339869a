"""Times as people count them: in years or months where the sheet's unit is known."""

from wsi_assets.reports.charts import round_step

_DAYS = {"years": 365.25, "months": 365.25 / 12, "weeks": 7, "days": 1}


def time_scale(longest: float, unit: str | None) -> tuple[str | None, float]:
    """Return the unit in which to show times up to `longest`, and how many of the sheet's units make one."""
    if unit is None:
        return None, 1
    shown = next((name for name in ("years", "months") if longest * _DAYS[unit] >= 1.99 * _DAYS[name]), unit)
    return shown, _DAYS[shown] / _DAYS[unit]


def time_in_words(time: float, unit: str | None, *, like: float | None = None) -> str:
    """With `like`, give the bare number, in the unit that suits that other time."""
    shown, size = time_scale(time if like is None else like, unit)
    number = f"{round(time / size, 1) if time > size else float(f'{time / size:.2g}'):.10g}"
    if shown is None or like is not None:
        return number
    return f"{number} {shown.removesuffix('s') if number == '1' else shown}"


def ticks_to(last: float) -> list[float]:
    step = round_step(last / 7)
    return [round(step * number, 12) for number in range(int(last / step) + 1)]
