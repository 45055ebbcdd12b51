"""Plots as files."""

import io
from typing import Any

from wsod_ray.io import storage

GREEN, GREY = "#0b7f5c", "#7d8898"


def plain(text: str) -> str:
    """Matplotlib would read what stands between two dollar signs as a formula."""
    return text.replace("$", r"\$")


def save_figure(figure: Any, url: str) -> None:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    storage.write(url, buffer.getvalue())
