// Selecting, filtering and zooming. drawing.py says what the classes in a picture mean.

const ZOOM_STEP = 1.25;
const NATURAL_SCALE = 1.2; // pixels for each of Graphviz's points
const READABLE_SCALE = 0.9;
const MARGIN = 20; // pixels around a selection

const all = (selector, within) => [...within.querySelectorAll(selector)];
const shownSection = () => document.querySelector("section:not([hidden])");

// Zooming. A picture is as wide as its column until it is zoomed.

function scaleOf(picture) {
  const svg = picture.firstElementChild;
  return svg.getBoundingClientRect().width / svg.viewBox.baseVal.width;
}

function setScale(picture, scale) {
  const svg = picture.firstElementChild, width = svg.viewBox.baseVal.width;
  svg.style.width = scale ? `${scale * width}px` : `min(100%, ${NATURAL_SCALE * width}px)`;
}

function zoom(picture, key) {
  const { width, height } = picture.firstElementChild.viewBox.baseVal, before = scaleOf(picture);
  const whole = Math.min(NATURAL_SCALE, (picture.clientWidth - 1) / width, (picture.clientHeight - 1) / height);
  const wanted = { "+": before * ZOOM_STEP, "-": before / ZOOM_STEP, "0": whole }[key];
  const scale = picture.ownScale = Math.min(Math.max(wanted, whole), 4);
  const middleX = picture.scrollLeft + picture.clientWidth / 2, middleY = picture.scrollTop + picture.clientHeight / 2;
  setScale(picture, scale);
  picture.scrollTo(middleX * scale / before - picture.clientWidth / 2, middleY * scale / before - picture.clientHeight / 2);
}

function boundsOf(elements) {
  const rects = elements.map(element => element.getBoundingClientRect());
  const left = Math.min(...rects.map(rect => rect.left)), top = Math.min(...rects.map(rect => rect.top));
  const right = Math.max(...rects.map(rect => rect.right)), bottom = Math.max(...rects.map(rect => rect.bottom));
  return new DOMRect(left, top, right - left, bottom - top);
}

// Centres the ops. For this selection only, it zooms in until they can be read, or out until they fit.
function bringIntoView(picture, ops) {
  if (!ops.length) return;
  const { width, height } = boundsOf(ops), svg = picture.firstElementChild;
  const room = Math.min((picture.clientWidth - MARGIN) / width, (picture.clientHeight - 2 * MARGIN) / height);
  const fitted = Math.min(NATURAL_SCALE, picture.clientWidth / svg.viewBox.baseVal.width);
  setScale(picture, Math.min(picture.ownScale ?? Math.max(fitted, READABLE_SCALE), room * scaleOf(picture)));
  const bounds = boundsOf(ops), frame = picture.getBoundingClientRect();
  picture.scrollBy(
    bounds.x - frame.x + (bounds.width - picture.clientWidth) / 2,
    bounds.y - frame.y + (bounds.height - picture.clientHeight) / 2,
  );
}

// The list of decisions. `section.narrowed` holds those of the op, kernel or edge that is selected.

function sortList(section, order) {
  const list = section.querySelector(".list");
  list.append(...all("article", list).sort((a, b) => a.dataset[order] - b.dataset[order]));
  showList(section);
}

function showList(section) {
  const { filter, words } = section.querySelector("form").elements;
  const list = section.querySelector(".list"), rows = all("article", list), narrowed = section.narrowed;
  const wanted = words.value.toLowerCase().split(" ");
  const isFound = row => row.matches(filter.value) && wanted.every(word => row.textContent.toLowerCase().includes(word));
  for (const row of rows) row.hidden = narrowed ? !narrowed.rows.includes(row) : !isFound(row);
  list.scrollTop = 0;
  setTabStop(list, rows.find(row => !row.hidden));
  const count = rows.filter(row => !row.hidden).length;
  section.querySelector(".count span").textContent =
    `${count} of ${rows.length} decisions` + (narrowed ? ` concern ${narrowed.name}` : "");
  section.querySelector(".count button").hidden = !narrowed;
  section.classList.toggle("narrowed", Boolean(narrowed));
}

// Selecting

function mark(section, elements) {
  for (const old of all(".picked", section)) old.classList.remove("picked");
  for (const element of elements) element.classList.add("picked");
}

function showOps(section, tags, except) {
  for (const picture of all(".picture", section)) {
    if (picture === except) continue;
    const ops = all(".op", picture).filter(op => tags.some(tag => op.classList.contains(tag)));
    for (const op of ops) op.classList.add("picked");
    bringIntoView(picture, ops);
  }
}

function pickDecision(section, row) {
  if (row.hidden) {
    section.querySelector("form").reset();
    sortList(section, "worth");
    clear(section);
  }
  mark(section, [row]);
  row.scrollIntoView({ block: "nearest" });
  showOps(section, row.dataset.ops.split(" "));
}

// A decision concerns an edge if it has both its ends, and a kernel if it has any of its ops.
function pickPart(section, part) {
  const picture = part.closest(".side").querySelector(".picture");
  const names = [...part.classList].filter(name => name.startsWith("of-")).map(name => name.slice(3));
  const ends = names.map(name => all(`.op.${name}`, picture)), ops = ends.flat();
  const tagsAtEnds = ends.map(end => new Set(end.flatMap(op => [...op.classList])));
  const concerns = row => tagsAtEnds.every(tags => row.dataset.repeats.split(" ").some(tag => tags.has(tag)));
  const name = part.matches(".op") ? "this op" : part.matches(".edge") ? "this edge" : "this kernel";
  section.narrowed = { name, rows: all("article", section).filter(concerns) };
  showList(section);
  mark(section, [part, ...ops]);
  const firstTags = ops.map(op => [...op.classList].find(name => /^t\d+$/.test(name)));
  showOps(section, firstTags, picture);
  if (part.matches("tr")) bringIntoView(picture, ops);
}

function clear(section) {
  section.narrowed = null;
  mark(section, []);
  showList(section);
  for (const picture of all(".picture", section)) setScale(picture, picture.ownScale);
}

function activate(target) {
  const section = shownSection(), row = target.closest("[data-row]"), part = target.closest("[class*='of-']");
  if (row) pickDecision(section, section.querySelector(`article[data-row="${row.dataset.row}"]`));
  else if (part) pickPart(section, part);
  else if (target.dataset.zoom) zoom(target.closest(".frame").querySelector(".picture"), target.dataset.zoom);
  else if (target.matches(".count button, svg, .picture")) clear(section);
}

// The keyboard. Each graph, table and list is one stop for Tab, and the arrows move within it.

function setTabStop(group, stop) {
  for (const item of all(".item", group)) item.setAttribute("tabindex", item === stop ? 0 : -1);
}

function move(item, step) {
  const group = item.closest(".group"), items = all(".item:not([hidden])", group);
  items.sort((a, b) => a.getBoundingClientRect().top - b.getBoundingClientRect().top);
  const next = items[items.indexOf(item) + step] ?? item;
  setTabStop(group, next);
  next.focus();
}

function onKey(event) {
  const { key, target } = event, picture = target.closest(".picture"), isItem = target.matches(".item");
  const step = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[key];
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  if (key === "Escape") return clear(shownSection());
  if (isItem && step) move(target, step);
  else if (isItem && ["Enter", " "].includes(key)) activate(target);
  else if (picture && ["+", "=", "-", "0"].includes(key)) zoom(picture, key.replace("=", "+"));
  else return;
  event.preventDefault();
}

// Starting

function showSection() {
  const links = all("nav a", document), current = links.find(link => link.hash === location.hash) ?? links[0];
  for (const link of links) {
    link.ariaCurrent = link === current ? "page" : null;
    document.querySelector(link.hash).hidden = link !== current;
  }
}

function preparePicture(picture) {
  setScale(picture, null);
  // A kernel's figures go above the edges, and an edge is made wide enough to click.
  for (const text of all(".cluster text", picture)) {
    text.classList.add("figures", [...text.closest(".cluster").classList].find(name => name.startsWith("of-")));
    text.closest(".graph").append(text);
  }
  for (const line of all(".edge path", picture)) line.parentNode.appendChild(line.cloneNode()).classList.add("reach");
  for (const item of all(".op, .cluster, .edge[class*='of-']", picture)) {
    item.classList.add("item");
    item.role = "button";
  }
  picture.addEventListener("wheel", event => {
    if (!event.ctrlKey) return;
    event.preventDefault();
    zoom(picture, event.deltaY < 0 ? "+" : "-");
  });
}

all(".picture", document).forEach(preparePicture);
for (const group of all(".group", document)) setTabStop(group, group.querySelector(".n0, tr.item"));
for (const section of all("section", document)) {
  const form = section.querySelector("form");
  for (const input of form.elements.filter) input.nextElementSibling.textContent = all(input.value, section).length;
  for (const input of all("input", form)) input.addEventListener("input", () => clear(section));
  form.elements.order.addEventListener("change", event => sortList(section, event.target.value));
  form.addEventListener("submit", event => event.preventDefault());
  showList(section);
}
showSection();
addEventListener("hashchange", showSection);
addEventListener("click", event => activate(event.target));
addEventListener("keydown", onKey);
