// The views, and moving between them. Stored text reaches the page only through textContent.

import { ask, encoded, save } from "./api.js";
import { Grid } from "./grid.js";

const MAX_PHOTO_BYTES = 128 << 20;
const $ = (id) => document.getElementById(id);
const grid = new Grid($("grid"), complain);
// The browser writes its history to disk, so that holds only a place in this list.
const trail = [];
let place = -1;
let latest = 0;
let about;
let opened;

function complain(error) {
  ($("details").open ? $("details") : document.body).append($("error"));
  $("error").textContent = error.message[0].toUpperCase() + error.message.slice(1);
  $("error").hidden = false;
}

/** An event handler whose failure is shown. */
function guarded(work) {
  return async (event) => {
    $("error").hidden = true;
    try {
      await work(event);
    } catch (error) {
      complain(error);
    }
  };
}

function counted(count, noun = about.photos ? "photo" : "record") {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}

function describe({ view, request, name }, list) {
  const shown = list.ids.length;
  const none = request.filter ? "Nothing matches this filter." : "";
  if (view === "duplicates") {
    if (!shown) return ["No duplicates", none || "Nothing here is that close to anything else."];
    return [`${counted(list.groups.length, "group")} of duplicates`, `${counted(shown)}. Click one to review it.`];
  }
  if (view !== "browse") {
    const hint = shown ? "Nearest first. Click a result to search again." : none || "There is nothing else here.";
    return [`Similar to ${list.label ?? name}`, hint];
  }
  if (!shown) return [`No ${about.photos ? "photos" : "records"}`, none || "Put some in with 'encdb add'."];
  if (shown < list.total) return [counted(list.total), `The first ${counted(shown)} are shown. Filter to see others.`];
  return [counted(shown), `Click one to find similar${about.photos ? ", or drop or paste a photo anywhere" : ""}.`];
}

/** Returns false if a later request overtook this one. */
async function render(stop) {
  const turn = ++latest;
  const typed = $("filter").value;
  document.body.ariaBusy = true;
  try {
    const list = await ask(stop.view, stop.request);
    about = await ask("about");
    if (turn !== latest) return false;
    $("name").textContent = about.name;
    $("about").textContent = `${counted(about.count)} · ${about.scheme}`;
    $("choose").hidden = !about.photos;
    if ($("filter").value === typed) $("filter").value = stop.request.filter; // or else the user is typing
    $("likeness").hidden = stop.view !== "duplicates" || about.metric !== "cosine";
    $("likeness").value = stop.request.max_distance ?? "";
    for (const view of ["browse", "duplicates"]) $(view).ariaCurrent = view === stop.view;
    [$("heading").textContent, $("hint").textContent] = describe(stop, list);
    setPicture($("query"), list.picture);
    grid.show(list, stop.scroll);
    return true;
  } finally {
    if (turn === latest) document.body.ariaBusy = false;
  }
}

function setPicture(image, url) {
  image.hidden = !url;
  if (url) image.src = url;
  else image.removeAttribute("src");
}

async function go(view, request = {}, name = "") {
  const stop = { view, name, request: { ...request, filter: $("filter").value.trim() } };
  if (trail[place]) trail[place].scroll = scrollY;
  $("details").close();
  if (!(await render(stop))) return;
  trail.splice(++place, Infinity, stop);
  history[place ? "pushState" : "replaceState"](place, "");
}

function refine(changes = {}) {
  const { view, request, name } = trail[place] ?? { view: "browse" };
  return go(view, { ...request, ...changes }, name);
}

async function searchBy(file) {
  if (!file) return;
  if (file.size > MAX_PHOTO_BYTES) throw new Error(`${file.name} is larger than ${MAX_PHOTO_BYTES >> 20} MB.`);
  await go("search", { image: await encoded(file) }, file.name);
}

function fieldRow({ name, value, filter }) {
  const [term, definition, link] = ["dt", "dd", "button"].map((tag) => document.createElement(tag));
  term.textContent = name;
  link.textContent = value;
  link.title = "Show all with this value";
  link.onclick = guarded(() => {
    $("filter").value = filter;
    return go("browse");
  });
  definition.append(filter ? link : value);
  return [term, definition];
}

async function showDetails(id) {
  const record = await ask("details", { id });
  opened = id;
  $("label").textContent = record.label;
  $("id").textContent = record.id;
  $("fields").replaceChildren(...record.fields.flatMap(fieldRow));
  $("download").hidden = !record.downloadable;
  $("delete").hidden = !about.writable;
  setPicture($("preview"), record.picture);
  $("details").showModal();
}

async function deleteOpened() {
  if (!confirm(`Delete ${$("label").textContent} from the database? This cannot be undone.`)) return;
  await ask("delete", { id: opened });
  $("details").close();
  await render({ ...trail[place], scroll: scrollY });
}

$("grid").onclick = guarded(({ target }) => {
  const id = target.closest("button")?.closest(".tile").recordId;
  if (id === undefined) return;
  const review = target.closest(".more") || trail[place].view === "duplicates";
  return review ? showDetails(id) : go("similar", { id });
});
$("browse").onclick = guarded(() => go("browse"));
$("duplicates").onclick = guarded(() => go("duplicates"));
$("likeness").onchange = guarded(() => refine({ max_distance: Number($("likeness").value) || null }));
$("filtering").onsubmit = guarded((event) => {
  event.preventDefault();
  return refine();
});
$("filter").oninput = guarded(() => !$("filter").value && trail[place]?.request.filter && refine());
$("choose").onclick = () => $("file").click();
$("file").onchange = guarded(() => searchBy($("file").files[0]).finally(() => ($("file").value = "")));
$("similar").onclick = guarded(() => go("similar", { id: opened }));
$("delete").onclick = guarded(deleteOpened);
$("download").onclick = guarded(async () => {
  const { name, bytes } = await ask("original", { id: opened });
  save(name, bytes);
});
$("close").onclick = () => $("details").close();
$("details").onclick = ({ target }) => target === $("details") && $("details").close();
$("details").onclose = () => document.body.append($("error"));
$("error").onclick = () => ($("error").hidden = true);

document.onpaste = guarded((event) => searchBy(event.clipboardData.files[0]));
document.ondragover = (event) => {
  event.preventDefault();
  $("drop").hidden = !event.dataTransfer.types.includes("Files");
};
$("drop").ondragleave = () => ($("drop").hidden = true);
document.ondrop = guarded((event) => {
  event.preventDefault();
  $("drop").hidden = true;
  return searchBy(event.dataTransfer.files[0]);
});

history.scrollRestoration = "manual";
onhashchange = () => location.reload(); // the address of a gallery that was started again on this port
onpopstate = guarded(({ state }) => {
  if (!trail[state]) return;
  trail[place].scroll = scrollY;
  $("details").close();
  return render(trail[(place = state)]);
});

guarded(async () => {
  about = await ask("about");
  await go("browse");
})();
