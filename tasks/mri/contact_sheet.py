"""Pictures of how each volume was registered and stripped, for a person to look through."""

import math
from collections.abc import Mapping
from pathlib import Path

import PIL.Image
import PIL.ImageDraw

from tff_ad.errors import UserError
from tff_ad.execution.threads import map_in_threads
from tff_ad.progress import track
from tff_ad.storage.files import replacing, write_csv

from . import MriOptions
from .formats import select_planes
from .volumes.pipeline import cut_volume

_COLUMNS, _ROWS, _CAPTION, _GAP = 6, 10, 26, 6
_LEGEND = "Worst fit first. Yellow: the brain that is kept. Blue: the template's ventricles. Full names: fits.csv."


def write_contact_sheet(folder: Path, volumes: Mapping[str, Path], options: MriOptions, workers: int | None) -> None:
    """Writes fits.csv and numbered sheets. `volumes` has each one's path by its name."""

    def judged(name: str) -> dict[str, object]:
        try:
            cut = cut_volume(volumes[name], options.t1_series)
        except UserError as error:
            return {"path": name, "fault": str(error)}
        return {"path": name, "fit": round(cut.fit, 3), "fault": cut.get_fault(select_planes(options.plane))}

    found = track(map_in_threads(judged, volumes, workers), "Registering", len(volumes))
    rows = sorted(found, key=lambda row: (not row["fault"], row.get("fit", -1)))
    rows = [{"rank": rank, **row} for rank, row in enumerate(rows, 1)]
    write_csv(folder / "fits.csv", ("rank", "path", "fit", "fault"), rows)
    shown = [row for row in rows if "fit" in row]
    for page, start in enumerate(range(0, len(shown), _COLUMNS * _ROWS), 1):
        with replacing(folder / f"contact-sheet-{page:03d}.png", private=True) as partial:
            _sheet(shown[start : start + _COLUMNS * _ROWS], volumes, options).save(partial, "PNG")


def _sheet(rows: list[dict[str, object]], volumes: Mapping[str, Path], options: MriOptions) -> PIL.Image.Image:
    previews = [PIL.Image.fromarray(cut_volume(volumes[str(row["path"])], options.t1_series).preview) for row in rows]
    width, height = previews[0].width + _GAP, previews[0].height + _CAPTION + _GAP
    sheet = PIL.Image.new("RGB", (_COLUMNS * width, _CAPTION + math.ceil(len(rows) / _COLUMNS) * height))
    pen = PIL.ImageDraw.Draw(sheet)
    pen.text((_GAP, _GAP), _LEGEND)
    for place, (row, preview) in enumerate(zip(rows, previews, strict=True)):
        left, top = place % _COLUMNS * width, _CAPTION + place // _COLUMNS * height
        verdict = "REFUSED" if row["fault"] else ""
        caption = f"{row['rank']}. fit {row['fit']} {verdict}\n{ascii(row['path'])[1:-1][-45:]}"
        pen.text((left + 2, top), caption, "#ff8040" if verdict else "white", spacing=1)
        sheet.paste(preview, (left, top + _CAPTION))
    return sheet
