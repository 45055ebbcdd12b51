"""Simulated photos: red balls and chequered boards on a mottled ground."""

import json

import numpy as np
from PIL import Image, ImageDraw

CONTENTS = [[], ["ball"], ["board"], ["ball", "board"]]
WIDTH, HEIGHT = 256, 192


def shapes(seed, names=None):
    """The pixels, and each object's class and box."""
    random = np.random.default_rng(seed)
    ground = random.integers(90, 150, (6, 8, 3), dtype=np.uint8)
    picture = Image.fromarray(ground).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    draw, marked = ImageDraw.Draw(picture), []
    for name, slot in zip(CONTENTS[seed % 4] if names is None else names, random.permutation(3), strict=False):
        side = 8 * int(random.integers(7, 10))
        x, y = int(85 * slot + random.integers(4, 82 - side)), int(random.integers(8, HEIGHT - side - 8))
        marked.append((name, [x, y, x + side, y + side]))
        if name == "ball":
            draw.ellipse((x, y, x + side - 1, y + side - 1), (220, 30, 30))
        else:
            squares = (np.indices((side, side)) // 4).sum(0) % 2
            picture.paste(
                Image.fromarray(np.where(squares[..., None], [20, 40, 220], [90, 130, 255]).astype(np.uint8)), (x, y)
            )
    return np.asarray(picture), marked


def write_shapes(folder, seeds):
    (folder / "images").mkdir(exist_ok=True, parents=True)
    lines, truth = (
        ["image,labels"],
        {"images": [], "annotations": [], "categories": [{"id": name, "name": name} for name in ("ball", "board")]},
    )
    for seed in seeds:
        pixels, marked = shapes(seed)
        Image.fromarray(pixels).save(folder / f"images/{seed}.png")
        lines.append(f"{seed}.png,{';'.join(name for name, _ in marked)}")
        truth["images"].append({"id": seed, "file_name": f"{seed}.png", "width": WIDTH, "height": HEIGHT})
        truth["annotations"] += [
            {"image_id": seed, "category_id": name, "bbox": [x0, y0, x1 - x0, y1 - y0]}
            for name, (x0, y0, x1, y1) in marked
        ]
    (folder / "tags.csv").write_text("\n".join(lines))
    (folder / "truth.json").write_text(json.dumps(truth))
    return folder
