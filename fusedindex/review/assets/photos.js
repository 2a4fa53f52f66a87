// The page of photos. Its position is a group's index. A group's value is a list of subgroups, each
// a list of the indices of photos, with its keeper first.

const GROUPS_PER_PAGE = 24;
const BYTE_UNITS = ["bytes", "kB", "MB", "GB"];
const groupCount = data.groups.length;
const pageCount = Math.max(Math.ceil(groupCount / GROUPS_PER_PAGE), 1);
const session = new Session(renderPage);
let selectedPhoto = 0; // in the group at `session.position`

/** Each returns `subgroups` after the action on `photo`, or null if it does not apply. */
const ACTIONS = {
  keep(subgroups, photo) {
    const index = subgroups.findIndex((photos) => photos.includes(photo));
    if (subgroups[index][0] === photo) return null;
    return subgroups.with(index, [photo, ...subgroups[index].filter((other) => other !== photo)]);
  },
  split(subgroups, photo) {
    if (subgroups.find((photos) => photos.includes(photo)).length === 1) return null;
    return [...removePhoto(subgroups, photo), [photo]];
  },
  join(subgroups, photo) {
    const target = subgroups.findIndex((photos) => photos.includes(photo)) - 1;
    if (target < 0) return null;
    return removePhoto(subgroups, photo).with(target, [...subgroups[target], photo]);
  },
};

function removePhoto(subgroups, photo) {
  return subgroups
    .map((photos) => photos.filter((other) => other !== photo))
    .filter((photos) => photos.length);
}

function getSubgroups(groupIndex, values) {
  return values.get(groupIndex) ?? [[...data.groups[groupIndex].keys()]];
}

/** Return `{ keeper, copies }` for each subgroup that has photos to drop. */
function listDecisions() {
  const { values } = session;
  return data.groups
    .flatMap((photos, groupIndex) =>
      getSubgroups(groupIndex, values).map(([keeper, ...others]) => ({
        keeper: photos[keeper],
        copies: others.map((index) => photos[index]).filter((photo) => !photo.reason),
      })),
    )
    .filter(({ copies }) => copies.length);
}

function formatByteCount(byteCount) {
  const exponent = clampIndex(Math.floor(Math.log10(byteCount) / 3), BYTE_UNITS.length);
  return `${Number((byteCount / 1000 ** exponent).toPrecision(3))} ${BYTE_UNITS[exponent]}`;
}

function cloneTemplate(id) {
  return document.getElementById(id).content.firstElementChild.cloneNode(true);
}

function renderPhoto(groupIndex, subgroups, photoIndex) {
  const photo = data.groups[groupIndex][photoIndex];
  const isKeeper = subgroups.some(([keeper]) => keeper === photoIndex);
  const decision = isKeeper ? "Keeper" : photo.reason ? "Stays" : "Drop";
  const figure = cloneTemplate("photo-template");
  figure.dataset.decision = figure.querySelector(".decision").textContent = decision;
  figure.ariaCurrent = String(groupIndex === session.position && photoIndex === selectedPhoto);
  if (data.previews[photo.preview]) figure.querySelector("img").src = data.previews[photo.preview];
  figure.querySelector(".name").textContent = photo.id;
  figure.querySelector(".size").textContent = [
    photo.dimensions?.join(" × "),
    photo.byteCount && formatByteCount(photo.byteCount),
  ]
    .filter(Boolean)
    .join(" · ");
  figure.querySelector(".reason").textContent = isKeeper ? "" : photo.reason;
  for (const button of figure.querySelectorAll("button")) {
    button.hidden = !ACTIONS[button.dataset.action](subgroups, photoIndex);
  }
  figure.addEventListener("click", ({ target }) => {
    selectPhoto(groupIndex, photoIndex);
    if (target.dataset.action) applyAction(target.dataset.action);
  });
  return figure;
}

function renderGroup(groupIndex, values) {
  const section = cloneTemplate("group-template");
  const subgroups = getSubgroups(groupIndex, values);
  section.querySelector("h2").textContent = `Group ${groupIndex + 1}`;
  for (const photos of subgroups) {
    const element = document.createElement("div");
    element.className = "subgroup";
    element.append(...sortIndices(photos).map((photo) => renderPhoto(groupIndex, subgroups, photo)));
    section.querySelector(".subgroups").append(element);
  }
  return section;
}

function sortIndices(indices) {
  return indices.toSorted((first, second) => first - second);
}

function getPageIndex() {
  return Math.floor(session.position / GROUPS_PER_PAGE);
}

function renderPage() {
  const { position, values } = session;
  const pageIndex = getPageIndex();
  const start = pageIndex * GROUPS_PER_PAGE;
  const length = Math.min(GROUPS_PER_PAGE, groupCount - start);
  selectedPhoto = clampIndex(selectedPhoto, data.groups[position]?.length ?? 0);
  const sections = Array.from({ length }, (_, offset) => renderGroup(start + offset, values));
  document.getElementById("groups").replaceChildren(...sections);
  const selected = document.querySelector('.photo[aria-current="true"]');
  selected?.focus({ preventScroll: true });
  selected?.scrollIntoView({ block: "nearest" });

  document.getElementById("previous").disabled = pageIndex === 0;
  document.getElementById("next").disabled = pageIndex === pageCount - 1;
  document.querySelector("#progress span").textContent = `Page ${pageIndex + 1} of ${pageCount}`;
  document.querySelector("progress").value = (pageIndex + 1) / pageCount;
  const copies = listDecisions().flatMap((decision) => decision.copies);
  const byteCount = copies.reduce((total, photo) => total + photo.byteCount, 0);
  const groups = `${groupCount.toLocaleString("en")} ${groupCount === 1 ? "group" : "groups"}`;
  return `${groups} · ${copies.length.toLocaleString("en")} to drop (${formatByteCount(byteCount)})`;
}

function selectPhoto(groupIndex, photoIndex) {
  selectedPhoto = photoIndex;
  session.moveTo(clampIndex(groupIndex, groupCount));
}

function selectAdjacentPhoto(step) {
  if (!groupCount) return;
  const photos = getSubgroups(session.position, session.values).flatMap(sortIndices);
  const index = clampIndex(photos.indexOf(selectedPhoto) + step, photos.length);
  selectPhoto(session.position, photos[index]);
}

function showAdjacentPage(step) {
  selectPhoto(clampIndex(getPageIndex() + step, pageCount) * GROUPS_PER_PAGE, 0);
}

function applyAction(name) {
  if (!groupCount) return;
  const { position, values } = session;
  const subgroups = ACTIONS[name](getSubgroups(position, values), selectedPhoto);
  if (subgroups) session.setValue(position, subgroups, position);
}

function saveDecisions() {
  const toReference = ({ id, hash }) => ({ id, hash });
  const lines = listDecisions().map(({ keeper, copies }) => {
    return `${JSON.stringify({ keep: toReference(keeper), drop: copies.map(toReference) })}\n`;
  });
  session.saveFile(lines.join(""), "application/jsonl");
}

bindShortcuts({
  k: () => applyAction("keep"),
  x: () => applyAction("split"),
  j: () => applyAction("join"),
  z: () => session.undoEdit(),
  s: saveDecisions,
  p: () => showAdjacentPage(-1),
  n: () => showAdjacentPage(1),
  arrowup: () => selectPhoto(session.position - 1, 0),
  arrowdown: () => selectPhoto(session.position + 1, 0),
  arrowleft: () => selectAdjacentPhoto(-1),
  arrowright: () => selectAdjacentPhoto(1),
});
session.refreshPage();
