"""Draws scrambled.png beside this file. The photo is NASA's portrait of Eileen Collins, in the public domain."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw
from skimage.data import astronaut

from encdb.audit.photos import rebuild_hybrid
from encdb.crypto.perceptual import BlockScramble, HybridCipher, uncolour

SIDE, GAP, CAPTION, KEY = 160, 8, 22, bytes(range(32))

photo = np.asarray(Image.fromarray(astronaut()).resize((SIDE, SIDE)))
blocks, hybrid = BlockScramble(KEY).encrypt(photo, 0), HybridCipher(KEY).encrypt(photo)
# A host learns each block's colours but not its place, so the blocks are drawn brightest first.
means = uncolour(blocks, 8).reshape(8, SIDE // 8, 8, SIDE // 8, 3).mean(axis=(1, 3)).reshape(-1, 3)
mosaic = means[np.argsort(-means.sum(axis=1))].round().astype(np.uint8).reshape(8, 8, 3)
panels = {
    "original": photo,
    "vit-eir": blocks,
    "rebuilt with no key": mosaic.repeat(SIDE // 8, axis=0).repeat(SIDE // 8, axis=1),
    "hybrid-densenet": hybrid,
    "rebuilt with no key ": rebuild_hybrid(hybrid).mean(axis=2).astype(np.uint8),
}
sheet = Image.new("RGB", (len(panels) * (SIDE + GAP) + GAP, GAP + SIDE + CAPTION), "white")
for place, (caption, pixels) in enumerate(panels.items()):
    left = GAP + place * (SIDE + GAP)
    sheet.paste(Image.fromarray(pixels), (left, GAP))
    ImageDraw.Draw(sheet).text((left, GAP + SIDE + 3), caption, "black", font_size=13)
sheet.save(Path(__file__).with_name("scrambled.png"), optimize=True)
