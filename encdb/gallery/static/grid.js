// A grid of any length in which only the tiles near the window exist. Pictures stay in this page's memory.

import { ask } from "./api.js";

const BATCH = 48;
const REQUESTS_AT_ONCE = 2;
const TILES_KEPT = 1200;
const CAPTION_HEIGHT = 26;
const GROUP_HEIGHT = 34;

export class Grid {
  #element;
  #onError;
  #list = { ids: [] };
  #slots = []; // for each id, its row * columns + column
  #headings = new Map(); // by the position at which a group starts
  #nodes = new Map(); // by position
  #tiles = new Map(); // by id, oldest first
  #asked = new Set();
  #requests = 0;
  #columns;
  #step;
  #rowHeight;

  constructor(element, onError) {
    this.#element = element;
    this.#onError = onError;
    addEventListener("scroll", () => this.#draw(), { passive: true });
    addEventListener("resize", () => this.#layOut());
  }

  /** `list` has `ids`, and may have their `distances` or the sizes of their `groups`. */
  show(list, scroll = 0) {
    this.#list = list;
    this.#tiles.clear();
    this.#layOut(scroll);
  }

  #layOut(scroll) {
    const { ids, groups } = this.#list;
    const width = this.#element.clientWidth;
    const [least, gap] = width < 600 ? [136, 10] : [184, 16];
    const columns = (this.#columns = Math.max(1, Math.floor((width + gap) / (least + gap))));
    this.#step = (width + gap) / columns;
    this.#rowHeight = Math.round(this.#step + CAPTION_HEIGHT + (groups ? GROUP_HEIGHT : 0));
    this.#slots = [];
    this.#headings.clear();
    let slot = 0;
    for (const size of groups ?? [ids.length]) {
      if (slot % columns && (slot % columns) + size > columns) slot += columns - (slot % columns);
      if (groups) this.#headings.set(this.#slots.length, `${size.toLocaleString("en")} alike`);
      for (let member = 0; member < size; member++) this.#slots.push(slot++);
    }
    const { style, classList } = this.#element;
    style.setProperty("--side", `${this.#step - gap}px`);
    style.setProperty("--gap", `${gap}px`);
    style.height = `${Math.ceil(slot / columns) * this.#rowHeight}px`;
    classList.toggle("grouped", Boolean(groups));
    this.#element.replaceChildren();
    this.#nodes.clear();
    if (scroll !== undefined) scrollTo(0, scroll);
    this.#draw();
  }

  /** The position of the first tile in or below the row at `y`. */
  #positionAt(y) {
    const slot = Math.floor(y / this.#rowHeight) * this.#columns;
    let [low, high] = [0, this.#slots.length];
    while (low < high) {
      const middle = (low + high) >> 1;
      if (this.#slots[middle] < slot) low = middle + 1;
      else high = middle;
    }
    return low;
  }

  #draw() {
    const top = -this.#element.getBoundingClientRect().top;
    const between = (above, below) => [this.#positionAt(top - above), this.#positionAt(top + innerHeight + below)];
    const [first, end] = between(this.#rowHeight, 2 * this.#rowHeight);
    for (const [position, node] of this.#nodes) {
      if (position >= first && position < end) continue;
      node.remove();
      this.#nodes.delete(position);
    }
    // Backwards, so that the document's order, which the Tab key follows, is the grid's.
    for (let position = end - 1; position >= first; position--) {
      if (!this.#nodes.has(position)) {
        this.#nodes.set(position, this.#create(position));
        this.#element.insertBefore(this.#nodes.get(position), this.#nodes.get(position + 1) ?? null);
      }
      this.#fill(position);
    }
    this.#fetch(first, end) || this.#fetch(...between(innerHeight, 2 * innerHeight));
  }

  #create(position) {
    const node = document.getElementById("tile").content.firstElementChild.cloneNode(true);
    const slot = this.#slots[position];
    const [column, row] = [slot % this.#columns, Math.floor(slot / this.#columns)];
    const last = column === this.#columns - 1 || position === this.#slots.length - 1;
    node.style.transform = `translate(${column * this.#step}px, ${row * this.#rowHeight}px)`;
    node.classList.toggle("joined", !last && !this.#headings.has(position + 1));
    node.querySelector(".group").textContent = this.#headings.get(position) ?? "";
    node.recordId = this.#list.ids[position];
    return node;
  }

  #fill(position) {
    const node = this.#nodes.get(position);
    const tile = this.#tiles.get(node.recordId);
    if (!tile || node.classList.contains("filled")) return;
    const distance = this.#list.distances?.[position];
    node.classList.add("filled");
    node.classList.toggle("bare", !tile.picture);
    if (tile.picture) node.querySelector("img").src = tile.picture;
    node.querySelector(".picture").ariaLabel = `Find similar to ${tile.label}`;
    node.querySelector(".label").textContent = tile.label;
    node.querySelector(".figure").textContent = distance?.toFixed(3) ?? (this.#list.groups ? tile.size : "");
  }

  /** Ask for a batch, from the first tile between the positions that is missing. Returns whether there was one. */
  #fetch(first, end) {
    const { ids } = this.#list;
    const missing = (id) => !this.#tiles.has(id) && !this.#asked.has(id);
    const start = ids.slice(first, end).findIndex(missing);
    if (start >= 0 && this.#requests < REQUESTS_AT_ONCE) {
      // Whole batches only, or a slow scroll would ask for each row by itself.
      const from = first + start - ((first + start) % BATCH);
      this.#load(ids.slice(from, from + BATCH).filter(missing));
    }
    return start >= 0;
  }

  async #load(ids) {
    for (const id of ids) this.#asked.add(id);
    this.#requests++;
    let tiles;
    try {
      ({ tiles } = await ask("tiles", { ids }));
    } catch (error) {
      return this.#onError(error);
    } finally {
      for (const id of ids) this.#asked.delete(id);
      this.#requests--;
    }
    for (const id of ids) this.#tiles.set(id, { label: "Deleted" });
    for (const tile of tiles) this.#tiles.set(tile.id, tile);
    for (const id of this.#tiles.keys()) if (this.#tiles.size > TILES_KEPT) this.#tiles.delete(id);
    this.#draw();
  }
}
