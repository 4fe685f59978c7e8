// Paging, sorting, pictures and review. Names reach the document only as text, never as markup.
const CLASS_PAGE_SIZE = 20;
const OPEN_CLASS_COUNT = innerWidth < 700 ? 1 : 2;
const ISSUE_PAGE_SIZES = { images: 14, files: 12, pairs: 6, groups: 6 };
const DECISION_KEYS = { k: "keep", d: "drop", r: "relabel", u: null };
const STEP_KEYS = { ArrowLeft: -1, ArrowRight: 1 };
const STORAGE_KEY = `dfisher-marks:${location.pathname}`;

const data = JSON.parse(document.getElementById("report-data").textContent);
const viewer = document.getElementById("viewer");
const relabelDialog = document.getElementById("relabel");
const reviewBar = document.getElementById("review");

const formatCount = (count) => count.toLocaleString("en-GB");
const cloneTemplate = (id) => document.getElementById(id).content.cloneNode(true);
const getFileName = (photo) => photo.image.split("/").at(-1);

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

// Marks

// One file may be in several sources, with other labels in each.
const getMarkKey = ({ source, image }) => JSON.stringify([source, image]);
const indexMarks = (marks) => new Map(marks.map((mark) => [getMarkKey(mark), mark]));

const appliedMarks = indexMarks(data.decisions);
let ownMarks = new Map(); // These override the applied ones. A null decision removes one.
let isStorageAvailable = true;

function loadMarks() {
  try {
    ownMarks = indexMarks(JSON.parse(localStorage.getItem(STORAGE_KEY)) ?? []);
  } catch {
    isStorageAvailable = false;
  }
  renderMarks();
}

function saveMarks() {
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify([...ownMarks.values()]));
  } catch {
    isStorageAvailable = false;
  }
  renderMarks();
}

const getMark = (photo) => ownMarks.get(getMarkKey(photo)) ?? appliedMarks.get(getMarkKey(photo));
const listMarks = () =>
  [...new Map([...appliedMarks, ...ownMarks]).values()].filter((mark) => mark.decision);

/** Resolve to false if the user cancels. */
async function markPhoto(photo, decision) {
  const labels = decision === "relabel" ? await askForLabels(photo) : [];
  if (!labels) return false;
  ownMarks.set(getMarkKey(photo), { image: photo.image, source: photo.source, decision, labels });
  saveMarks();
  return true;
}

function askForLabels(photo) {
  const select = relabelDialog.querySelector("select");
  const marked = getMark(photo)?.labels;
  const offered = marked?.length ? marked : (photo.suggested_labels ?? photo.labels ?? []);
  select.multiple = data.multi_label_sources.includes(photo.source);
  select.replaceChildren(
    ...data.class_names.map((name) => new Option(name, name, false, offered.includes(name))),
  );
  relabelDialog.querySelector("b").textContent = getFileName(photo);
  relabelDialog.returnValue = "";
  relabelDialog.showModal();
  select.selectedOptions[0]?.scrollIntoView({ block: "nearest" });
  return new Promise((resolve) => {
    relabelDialog.onclose = () =>
      resolve(relabelDialog.returnValue && [...select.selectedOptions].map(({ value }) => value));
  });
}

function renderMark(card) {
  const mark = getMark(photoByCard.get(card));
  card.dataset.decision = mark?.decision ?? "";
  card.querySelector(".mark").textContent =
    mark?.decision === "relabel" ? `relabel as ${mark.labels.join(", ")}` : card.dataset.decision;
  for (const button of card.querySelectorAll(".actions button")) {
    button.ariaPressed = button.value === mark?.decision;
  }
}

function renderMarks() {
  document.querySelectorAll(".photo").forEach(renderMark);
  const counts = Object.entries(Object.groupBy(listMarks(), (mark) => mark.decision))
    .map(([decision, marks]) => `${formatCount(marks.length)} to ${decision}`)
    .sort();
  const warning = isStorageAvailable ? "" : ". This browser will forget them on a reload";
  reviewBar.hidden = !counts.length && !appliedMarks.size;
  reviewBar.querySelector("span").textContent = `Marked: ${counts.join(", ") || "none"}${warning}`;
}

/** Quote a cell. An apostrophe stops a spreadsheet from running it; --decisions removes that. */
const formatCell = (text) => `"${text.replace(/^(?=\s*[=+\-@])/, "'").replaceAll('"', '""')}"`;

function downloadDecisions() {
  const rows = listMarks().flatMap(({ image, decision, labels, source }) =>
    (labels.length ? labels : [""]).map((label) => [image, decision, label, source]),
  );
  const lines = ["image,decision,label,source", ...rows.map((row) => row.map(formatCell).join())];
  // Excel needs the byte order mark to read UTF-8.
  const file = new Blob(["\ufeff", lines.join("\n"), "\n"], { type: "text/csv" });
  createElement("a", { href: URL.createObjectURL(file), download: "decisions.csv" }).click();
}

// Pictures

const photoByCard = new WeakMap();

function createCard(photo) {
  const card = cloneTemplate("photo-template").firstElementChild;
  const find = (name) => card.querySelector(`.${name}`);
  const labels = photo.labels ? `labelled ${photo.labels.join(", ")}` : "no label";
  photoByCard.set(card, photo);
  find("labels").textContent = labels;
  find("caption").textContent = photo.caption ?? "";
  find("caption").classList.toggle("down", Boolean(photo.is_error));
  find("source-name").textContent = photo.source;
  find("file-name").textContent = getFileName(photo);
  find("path").textContent = photo.image;
  renderMark(card);
  if (photo.thumbnail === null) {
    find("picture").textContent = "no picture";
    return card;
  }
  const thumbnail = find("thumbnail");
  thumbnail.alt = [getFileName(photo), labels, photo.caption].filter(Boolean).join(", ");
  thumbnail.onload = () =>
    find("frame").style.setProperty("--ratio", thumbnail.naturalWidth / thumbnail.naturalHeight);
  thumbnail.src = `data:image/jpeg;base64,${data.thumbnails[photo.thumbnail]}`;
  if (photo.heat_map) find("heat-map").src = `data:image/png;base64,${photo.heat_map}`;
  else find("heat-map").remove();
  if (photo.window) {
    const [left, top, right, bottom] = photo.window.map((edge) => 100 * edge);
    find("window").style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  } else find("window").remove();
  return card;
}

const pagerByWall = new WeakMap();
const listCards = (parent) => [...parent.querySelectorAll(".photo")];
const focusCard = (card) => card.querySelector(".picture").focus();

/** Return the card `step` away in the same wall, turning the page if need be. */
function findAdjacentCard(card, step) {
  const wall = card.closest(".wall");
  const cards = listCards(wall);
  const adjacent = cards[cards.indexOf(card) + step];
  if (adjacent || !pagerByWall.get(wall)?.turnPage(Math.sign(step))) return adjacent ?? card;
  return listCards(wall).at(step > 0 ? 0 : -1);
}

let enlargedCard = null; // The card on the page that the viewer shows, with the rest of its group.

function enlargeCard(card) {
  const originals = card.closest(".group") ? listCards(card.closest(".group")) : [card];
  const copies = originals.map((each) => createCard(photoByCard.get(each)));
  for (const [index, copy] of copies.entries()) {
    copy.addEventListener("focusin", () => (enlargedCard = originals[index]));
    for (const button of copy.querySelectorAll(".actions button")) button.tabIndex = 0;
  }
  viewer.querySelector(".wall").replaceChildren(...copies);
  viewer.showModal();
  focusCard(copies[originals.indexOf(card)]);
}

function moveFocus(card, step) {
  if (viewer.open) enlargeCard(findAdjacentCard(enlargedCard, step));
  else focusCard(findAdjacentCard(card, step));
}

function handleCardClick({ target }) {
  const card = target.closest(".photo");
  if (card && target.closest(".picture") && !viewer.open) enlargeCard(card);
  if (card && target.matches(".actions button")) {
    const isUndo = target.ariaPressed === "true";
    markPhoto(photoByCard.get(card), isUndo ? null : target.value);
  }
}

async function handleCardKey(event) {
  const card = event.target.closest(".photo");
  const decision = DECISION_KEYS[event.key.toLowerCase()];
  const step = STEP_KEYS[event.key];
  if (!card || event.ctrlKey || event.metaKey || event.altKey) return;
  if (step || decision !== undefined) event.preventDefault();
  if (step) moveFocus(card, step);
  else if (decision !== undefined) {
    // The second image of a pair is the reference, which a repeated key must not mark.
    const startsPair = (viewer.open ? enlargedCard : card).matches(".pairs .photo:first-child");
    const isMarked = await markPhoto(photoByCard.get(card), decision);
    if (isMarked && decision) moveFocus(card, startsPair ? 2 : 1);
  }
}

// Lists

/** Shows a list one page at a time, by calling `render` with the page's items. */
class Pager {
  constructor(element, pageSize, render) {
    element.append(cloneTemplate("pager-template"));
    [this.status, this.previous, this.next] = element.children;
    this.previous.onclick = () => this.turnPage(-1);
    this.next.onclick = () => this.turnPage(1);
    Object.assign(this, { pageSize, render });
  }

  /** `total` exceeds the number of `items` if the page holds only the first of the run's. */
  setItems(items, unit, total = items.length) {
    Object.assign(this, { items, unit, total, start: 0 });
    this.turnPage(0);
  }

  /** Return whether there is such a page. */
  turnPage(step) {
    const { items, pageSize, total } = this;
    const start = this.start + step * pageSize;
    if (step && (start < 0 || start >= items.length)) return false;
    const end = Math.min(start + pageSize, items.length);
    const range = end > start + 1 ? `${formatCount(start + 1)}–${formatCount(end)}` : formatCount(end);
    const limit = total > items.length ? `; the first ${formatCount(items.length)} are here` : "";
    this.start = start;
    this.status.textContent = `${range} of ${formatCount(total)} ${this.unit}${limit}`;
    this.previous.ariaDisabled = start === 0; // A disabled button would lose the focus.
    this.next.ariaDisabled = end === items.length;
    this.previous.hidden = this.next.hidden = items.length <= pageSize;
    this.render(items.slice(start, end));
    return true;
  }
}

function initialiseIssueList(section) {
  const { groups, totals } = data.issues[section.id];
  const [wall, select] = [".wall", "select"].map((each) => section.querySelector(each));
  const { unit } = section.dataset;
  const createGroup = ({ caption, photos }) =>
    createElement(
      "div",
      { className: "group" },
      createElement("p", { textContent: caption, hidden: !caption }),
      createElement("div", {}, ...photos.map(createCard)),
    );
  const pager = new Pager(section.querySelector(".pager"), ISSUE_PAGE_SIZES[unit], (page) =>
    wall.replaceChildren(...page.map(createGroup)),
  );
  pagerByWall.set(wall, pager);
  select.onchange = () => {
    const isSelected = (source) => !select.value || source === select.value;
    const total = totals.reduce((sum, [source, count]) => sum + count * isSelected(source), 0);
    pager.setItems(groups.filter((group) => isSelected(group.source)), unit, total);
  };
  select.onchange();
}

function initialiseClassList(section) {
  const [table, search] = ["table", "[type=search]"].map((each) => section.querySelector(each));
  const bodies = [...table.tBodies];
  const headings = [...table.tHead.rows[0].cells];
  const getButton = (body) => body.querySelector(".disclosure");
  const pager = new Pager(section.querySelector(".pager"), CLASS_PAGE_SIZE, (page) => {
    for (const body of bodies) body.classList.toggle("off-page", !page.includes(body));
  });

  for (const [index, body] of bodies.entries()) {
    const button = getButton(body);
    button.onclick = () => {
      button.ariaExpanded = !body.rows[1];
      if (body.rows[1]) return body.rows[1].remove();
      const cards = data.classes[index].map(createCard);
      const wall = createElement("div", { className: "wall" }, ...cards);
      if (!cards.length) wall.textContent = "Only the worst classes have pictures.";
      const cell = createElement("td", { colSpan: headings.length }, wall);
      body.append(createElement("tr", { className: "pictures" }, cell));
    };
    if (index < OPEN_CLASS_COUNT) button.click();
  }

  search.oninput = () => {
    const query = search.value.toLowerCase();
    const isMatch = (body) => getButton(body).textContent.toLowerCase().includes(query);
    pager.setItems(bodies.filter(isMatch), query ? "matching classes" : "classes");
  };
  search.oninput();

  const collator = new Intl.Collator("en", { numeric: true });
  for (const [column, heading] of headings.entries()) {
    heading.querySelector("button")?.addEventListener("click", () => {
      const sign = heading.ariaSort === "ascending" ? -1 : 1;
      const compareCells = (a, b) =>
        column ? a.dataset.value - b.dataset.value : collator.compare(a.textContent, b.textContent);
      for (const each of headings) each.ariaSort = null;
      heading.ariaSort = sign > 0 ? "ascending" : "descending";
      bodies.sort((a, b) => sign * compareCells(a.rows[0].cells[column], b.rows[0].cells[column]));
      table.append(...bodies);
      search.oninput();
    });
  }
}

loadMarks();
document.querySelectorAll("#classes").forEach(initialiseClassList);
document.querySelectorAll(".issue-list").forEach(initialiseIssueList);

addEventListener("storage", loadMarks); // Another tab has marked an image.
document.addEventListener("click", handleCardClick);
document.addEventListener("keydown", handleCardKey);
document.getElementById("download").onclick = downloadDecisions;
document.getElementById("clear-marks").onclick = () => {
  if (!confirm("Clear the marks that were made in this browser?")) return;
  ownMarks.clear();
  saveMarks();
};
viewer.onclose = () => focusCard(enlargedCard);
for (const button of viewer.querySelectorAll("[data-step]")) {
  button.onclick = () => moveFocus(enlargedCard, Number(button.dataset.step));
}
relabelDialog.querySelector("select").onkeydown = (event) => {
  if (event.key !== "Enter") return;
  event.preventDefault();
  event.currentTarget.form.requestSubmit(relabelDialog.querySelector(".primary"));
};
