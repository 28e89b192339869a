"""Ticks that both the report and the paper must place alike."""


def round_ticks(last: float, *, whole: bool = False) -> list[float]:
    from matplotlib.ticker import MaxNLocator  # Slow to import, and many runs draw no chart.

    return [tick for tick in map(float, MaxNLocator(5, integer=whole).tick_values(0, last)) if 0 <= tick <= last]
