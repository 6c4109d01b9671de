// The labeling page. The server owns the state. Labels and file names are only ever set as text.

const POLL_INTERVAL_MS = 1500;
const CLASS_KEYS = "1234567890";
const GOLDEN_ANGLE = 137.5; // degrees of hue between consecutive classes
const PICKER_SIZE = { width: 300, height: 420 }; // at most, as in style.css
const EDITING_PATHS = ["labels", "add-class", "rename-class", "remove-class", "undo"];
const EMPTY_VIEW_HINTS = {
  batch: "No unlabeled images remain. Check the likely mislabeled ones, then save the classifier.",
  suspects: "The classifier strongly disagrees with no label.",
  labeled: "No images are labeled yet.",
  skipped: "No images are skipped.",
};

let state = null;
let viewName = "batch";
let selectedIndex = 0; // the number of images selects the button for the next batch
let queue = Promise.resolve(); // actions run in order, so that fast typing loses no key
let actionCount = 0; // odd while an action runs
let assessmentQueue = Promise.resolve();
let isAssessmentWaiting = false;
let isRefitting = false;
let hasRequestedBatch = false;
let picker = null; // the open dialog's {options, index, isSearch, onChoose}
const cards = new Map(); // by image name; reused, so that thumbnails are not loaded again

const find = (selector, root = document) => root.querySelector(selector);
const cloneMarkup = (id) => find(id).content.firstElementChild.cloneNode(true);
const formatPercent = (fraction) => `${Math.round(100 * fraction)}%`;
const getImages = () => state.views[viewName].images;
const getSelectedImage = () => getImages()[selectedIndex];
const getClassNames = () => state.classes.map(({ name }) => name);
const getThumbnailUrl = (name) => `thumbnail?name=${encodeURIComponent(name)}`;
const isUndecided = (image) => !image.label && !image.is_skipped;
const getShownLabel = (image) => image.label ?? (image.is_skipped ? null : image.prediction?.[0]);

// Requests

async function callApi(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const response = await fetch(`api/${path}`, body && post).catch(() => {
    throw new Error("The server is not running, so nothing is recorded. Run `fewshot label` again.");
  });
  const result = await response.json().catch(() => ({ detail: response.statusText }));
  if (!response.ok) throw new Error(result.detail);
  if (EDITING_PATHS.includes(path) && find("#saved").textContent) find("#saved").textContent = "Changed since the last save.";
  return result;
}

function showAlert(message, isFromPolling = false) {
  Object.assign(find("#alert"), { textContent: message, hidden: !message, isFromPolling });
}

function enqueueAction(action) {
  queue = queue.then(async () => {
    actionCount++;
    try {
      await action();
      showAlert("");
    } catch (error) {
      showAlert(error.message);
    }
    actionCount++;
    isRefitting = false;
    if (state) renderPage();
  });
}

async function pollState() {
  await queue;
  const countBefore = actionCount;
  try {
    const result = await callApi("state");
    if (countBefore !== actionCount || countBefore % 2) return; // an action's response is newer
    const isFirstState = !state;
    const hasNewBatch = listBatchNames(result) !== listBatchNames(state);
    const hasFinishedEmbedding = state?.is_embedding && !result.is_embedding;
    state = result;
    if (hasNewBatch && viewName === "batch") selectUndecidedImage(0);
    if (find("#alert").isFromPolling || state.failure) showAlert(state.failure, true);
    if (!state.is_ready || state.views.batch.count) hasRequestedBatch = false;
    else if (!hasRequestedBatch || hasFinishedEmbedding) enqueueAction(() => loadNextBatch());
    if (isFirstState) requestAssessment();
    renderPage();
  } catch (error) {
    showAlert(error.message, true);
  }
}

function listBatchNames(someState) {
  return JSON.stringify(someState?.views.batch.images.map(({ name }) => name));
}

// Cross-validation can take seconds, so it has a queue of its own, with at most one request waiting.
function requestAssessment() {
  if (isAssessmentWaiting) return;
  isAssessmentWaiting = true;
  assessmentQueue = assessmentQueue.then(() => {
    isAssessmentWaiting = false;
    return callApi("assess", {}).then(pollState, (error) => showAlert(error.message));
  });
}

// Actions

function selectUndecidedImage(startIndex) {
  const images = state.views.batch.images;
  const index = images.findIndex((image, index) => index >= startIndex && isUndecided(image));
  selectedIndex = index >= 0 ? index : startIndex ? images.findIndex(isUndecided) : -1;
  if (selectedIndex < 0) selectedIndex = images.length;
}

async function recordLabel(image, label) {
  if (!image) return;
  const index = getImages().findIndex(({ name }) => name === image.name);
  state = await callApi("labels", { labels: { [image.name]: label } });
  if (viewName === "batch") selectUndecidedImage(index + 1);
  else selectedIndex = index + (getImages()[index]?.name === image.name); // the image may have left the view
  const hasPredictions = getImages().some(({ prediction }) => prediction);
  if (viewName !== "batch" || !getSelectedImage() || !hasPredictions) requestAssessment();
}

async function confirmImage(image) {
  if (getShownLabel(image)) await recordLabel(image, getShownLabel(image));
  else chooseClass(image);
}

async function confirmSelection() {
  if (getSelectedImage()) await confirmImage(getSelectedImage());
  else if (viewName === "batch" && state.views.batch.count) await loadNextBatch();
}

async function loadNextBatch(onlyRandom = false) {
  hasRequestedBatch = isRefitting = true;
  renderPage();
  state = await callApi("next-batch", { only_random: onlyRandom });
  viewName = "batch";
  selectedIndex = 0;
  requestAssessment();
}

function listUnconfirmedImages() {
  return state.views.batch.images.filter((image) => isUndecided(image) && image.prediction);
}

// Confirms the predictions that are on the screen now, whatever has arrived by the time that it runs.
function finishBatch() {
  if (viewName !== "batch") return enqueueAction(() => showView("batch"));
  if (find("#next").disabled) return;
  const predictions = listUnconfirmedImages().map(({ name, prediction }) => [name, prediction[0]]);
  const batchNames = listBatchNames(state);
  enqueueAction(async () => {
    if (batchNames !== listBatchNames(state)) return;
    state = await callApi("labels", { labels: Object.fromEntries(predictions), overwrite: false });
    await loadNextBatch();
  });
}

async function undoEdit() {
  state = await callApi("undo", {});
  const findReverted = (images) => images.findIndex(({ name }) => state.reverted.includes(name));
  if (findReverted(getImages()) < 0 && findReverted(state.views.batch.images) >= 0) viewName = "batch";
  if (findReverted(getImages()) >= 0) selectedIndex = findReverted(getImages());
  requestAssessment();
}

async function editClasses(path, body) {
  state = await callApi(path, body);
  requestAssessment();
}

async function saveClassifier() {
  find("#save").disabled = true;
  find("#saved").textContent = "Saving…";
  try {
    find("#saved").textContent = `Saved to ${(await callApi("save", {})).saved}`;
  } catch (error) {
    find("#saved").textContent = "";
    showAlert(error.message);
  }
  find("#save").disabled = false;
}

function showView(name) {
  viewName = name;
  selectedIndex = 0;
  if (name === "batch") selectUndecidedImage(0);
  else requestAssessment();
}

function moveSelection(columnStep, rowStep) {
  const columnCount = getComputedStyle(find("#grid")).gridTemplateColumns.split(" ").length;
  const index = selectedIndex + columnStep + rowStep * columnCount;
  if (index >= 0 && index < getImages().length) selectedIndex = index;
}

// The dialog that finds, adds or renames a class

function openPicker({ title, anchor, text = "", isSearch = false }, onChoose) {
  picker = { isSearch, onChoose };
  // Beside the anchor, on the side that has more room, so that the image stays visible.
  const { left, right, top } = anchor.getBoundingClientRect();
  const x = left > innerWidth - right ? left - PICKER_SIZE.width - 8 : right + 8;
  const y = Math.min(top, innerHeight - PICKER_SIZE.height);
  find("#picker").style.inset = `${Math.max(0, y)}px auto auto ${Math.max(0, x)}px`;
  find("#picker label").textContent = title;
  find("#picker-input").value = text;
  find("#picker").showModal();
  find("#picker-input").select();
  filterOptions();
}

function chooseClass(image) {
  const anchor = cards.get((image ?? getSelectedImage())?.name) ?? find("#add-class");
  openPicker({ title: "Type to find or add a class", anchor, isSearch: true }, async (name) => {
    const target = image ?? getSelectedImage(); // after the keys that were typed before this one
    const isNew = !getClassNames().includes(name);
    if (isNew) state = await callApi("add-class", { name });
    await recordLabel(target, name);
    if (isNew) requestAssessment();
  });
}

function filterOptions() {
  const text = find("#picker-input").value.normalize().replaceAll("\u00a0", " ").trim();
  const rankName = (name) => (name === text ? -1 : name.toLowerCase().indexOf(text.toLowerCase()));
  const matches = getClassNames().filter((name) => name.toLowerCase().includes(text.toLowerCase()));
  picker.options = picker.isSearch ? matches.sort((a, b) => rankName(a) - rankName(b)) : [];
  if (text && !picker.options.includes(text)) picker.options.push(text);
  picker.index = 0;
  renderOptions();
}

function renderOptions() {
  const items = picker.options.map((name, index) => {
    const item = document.createElement("li");
    const exists = getClassNames().includes(name);
    if (picker.isSearch) item.textContent = exists ? name : `Add the class “${name}”`;
    else item.textContent = `Use the ${exists ? "existing class" : "name"} “${name}”`;
    item.classList.toggle("selected", index === picker.index);
    item.onclick = () => submitPicker(name);
    return item;
  });
  find("#picker ul").replaceChildren(...items);
  items[picker.index]?.scrollIntoView({ block: "nearest" });
}

function submitPicker(name) {
  const { onChoose } = picker;
  find("#picker").close();
  document.activeElement.blur(); // or Enter would press the button that opened the dialog
  if (name) enqueueAction(() => onChoose(name));
}

// Rendering

function setClassColor(element, name) {
  element.style.setProperty("--hue", 255 + GOLDEN_ANGLE * getClassNames().indexOf(name));
}

function createCard(name) {
  const card = cloneMarkup("#card-markup");
  Object.assign(find("img", card), { src: getThumbnailUrl(name), alt: name, title: name });
  const selectCard = () => (selectedIndex = Math.max(0, getImages().findIndex((each) => each.name === name)));
  card.addEventListener("click", () => enqueueAction(selectCard), { capture: true });
  find(".zoom", card).onclick = find("img", card).ondblclick = () => enqueueAction(() => find("#zoom").showModal());
  find(".skip", card).onclick = () => enqueueAction(() => recordLabel(card.image, null));
  find(".confirm", card).onclick = () => enqueueAction(confirmImage.bind(null, card.image));
  find(".choose", card).onclick = () => chooseClass(card.image);
  return card;
}

function renderCard(image, index) {
  const card = cards.get(image.name) ?? createCard(image.name);
  const [label, isSuspect] = [getShownLabel(image), viewName === "suspects"];
  const status = isSuspect ? "suspect" : image.label ? "confirmed" : image.is_skipped ? "skipped" : "pending";
  card.image = image;
  card.className = `card ${status}${label ? "" : " unlabeled"}${index === selectedIndex ? " selected" : ""}`;
  setClassColor(card, label);
  find("bdi", card).textContent = label ?? (image.is_skipped ? "Skipped" : "Choose a class");
  find("small", card).textContent = status === "pending" && label ? formatPercent(image.prediction[1]) : "";
  find(".suggestion", card).textContent = isSuspect ? `Looks like ${image.prediction[0]}` : "";
  find(".badge", card).hidden = !(image.is_random && viewName === "batch");
  return card;
}

function renderGrid() {
  const [grid, elements] = [find("#grid"), getImages().map(renderCard)];
  cards.clear();
  for (const card of elements) cards.set(card.image.name, card);
  if (elements.length !== grid.children.length || elements.some((card, index) => card !== grid.children[index])) {
    grid.replaceChildren(...elements);
  }
  if (grid.selectedCard !== elements[selectedIndex]) elements[selectedIndex]?.scrollIntoView({ block: "nearest" });
  grid.selectedCard = elements[selectedIndex];

  const image = getSelectedImage();
  if (!image) find("#zoom").close();
  if (find("#zoom").open) {
    const url = `${getThumbnailUrl(image.name)}&enlarged=true`;
    if (find("#zoom img").getAttribute("src") !== url) find("#zoom img").src = url;
    find("#zoom p").textContent = `${getShownLabel(image) ?? "No label"} · ${image.name}`;
  }
}

function renderClasses() {
  const list = find("#classes");
  if (list.renderedClasses === JSON.stringify(state.classes)) return; // keeps the focus and a click in progress
  list.renderedClasses = JSON.stringify(state.classes);
  const items = state.classes.map(({ name, count }, index) => {
    const item = cloneMarkup("#class-markup");
    const renameClass = (newName) => editClasses("rename-class", { name, new_name: newName });
    setClassColor(item, name);
    find("kbd", item).textContent = CLASS_KEYS[index] ?? "";
    Object.assign(find("bdi", item), { textContent: name, title: name });
    find("small", item).textContent = count.toLocaleString();
    find(".assign", item).onclick = () => enqueueAction(() => recordLabel(getSelectedImage(), name));
    find(".rename", item).onclick = () => openPicker({ title: "Rename or merge", anchor: item, text: name }, renameClass);
    find(".remove", item).onclick = () => enqueueAction(() => editClasses("remove-class", { name }));
    find(".remove", item).hidden = count > 0;
    return item;
  });
  list.replaceChildren(...items);
}

function renderSummary() {
  const { accuracy, image_count: imageCount, embedded_count: embeddedCount, error_count: errorCount } = state;
  find("#interval").hidden = !accuracy;
  find("#accuracy").textContent = accuracy ? formatPercent(accuracy.value) : "";
  find("#accuracy-note").textContent = accuracy
    ? `95% interval: ${formatPercent(accuracy.low)} to ${formatPercent(accuracy.high)}, ` +
      `from ${accuracy.sample_size.toLocaleString()} random images` +
      (accuracy.group_count < accuracy.sample_size ? ` in ${accuracy.group_count} groups.` : ".")
    : "Appears after about two batches. It is measured on the images marked “random”.";
  if (accuracy) find("#interval div").style.inset = `0 ${100 * (1 - accuracy.high)}% 0 ${100 * accuracy.low}%`;

  Object.assign(find("#progress"), { hidden: !state.is_embedding, max: imageCount, value: embeddedCount });
  const progress = state.is_embedding ? `Embedding: ${embeddedCount.toLocaleString()} of ` : "";
  const tableName = state.table.split(/[\\/]/).at(-1);
  find("#totals").textContent = `${progress}${imageCount.toLocaleString()} images. Labels are written to ${tableName}.`;
  find("#totals").title = state.table;
  find("#errors").hidden = !errorCount;
  find("#errors summary").textContent = `${errorCount.toLocaleString()} unreadable`;
  const createItem = (text) => Object.assign(document.createElement("li"), { textContent: text });
  find("#errors ul").replaceChildren(...state.errors.map(createItem));
}

function getHint() {
  const { count, images } = state.views[viewName];
  if (viewName === "batch" && !count && (isRefitting || state.is_embedding)) return "Preparing the next batch…";
  if (!count) return EMPTY_VIEW_HINTS[viewName];
  if (viewName === "suspects") return "The classifier strongly disagrees with these. Confirm a label to keep it, or correct it.";
  if (viewName !== "batch") return count > images.length ? `The latest ${images.length}.` : "The latest first.";
  if (!images.some(isUndecided)) return "This batch is done.";
  if (images.some(({ prediction }) => prediction)) return "Confirm or correct each predicted label.";
  if (state.classes.length > 1) return "Choose the class of the selected image. Predictions follow.";
  return "Press N and type the class of the selected image. Predictions appear once there are two classes.";
}

function renderHeader() {
  for (const tab of document.querySelectorAll("nav button")) {
    tab.ariaCurrent = String(tab.dataset.view === viewName);
    if (find("span", tab)) find("span", tab).textContent = state.views[tab.dataset.view].count.toLocaleString();
  }
  const count = listUnconfirmedImages().length;
  const action = isRefitting ? "Refitting…" : count ? `Confirm ${count} and continue` : "Next batch";
  const isSelected = viewName === "batch" && !getSelectedImage();
  find("#next span").textContent = viewName === "batch" ? action : "Back to suggestions";
  find("#next kbd").textContent = isSelected ? "Enter" : "Shift Enter";
  find("#next").disabled = find("#random-batch").disabled = isRefitting || !(state.is_ready || state.views.batch.count);
  find("#undo").disabled = !state.can_undo;
  find("#hint").textContent = getHint();
}

function renderPage() {
  if (viewName !== "batch") selectedIndex = Math.max(0, Math.min(selectedIndex, getImages().length - 1));
  renderHeader();
  renderClasses();
  renderSummary();
  renderGrid();
}

// Events

function getKeyHandler({ key, shiftKey }) {
  const batchNames = listBatchNames(state); // a key that was typed ahead must not label the next batch
  const enqueue = (action) => () => enqueueAction(() => batchNames === listBatchNames(state) && action());
  if (CLASS_KEYS.includes(key)) {
    const name = getClassNames()[CLASS_KEYS.indexOf(key)];
    return name && enqueue(() => recordLabel(getSelectedImage(), name));
  }
  return {
    enter: shiftKey ? finishBatch : enqueue(confirmSelection),
    n: () => chooseClass(),
    s: enqueue(() => recordLabel(getSelectedImage(), null)),
    u: () => enqueueAction(undoEdit),
    z: enqueue(() => (find("#zoom").open ? find("#zoom").close() : find("#zoom").showModal())),
    arrowleft: enqueue(() => moveSelection(-1, 0)),
    arrowright: enqueue(() => moveSelection(1, 0)),
    arrowup: enqueue(() => moveSelection(0, -1)),
    arrowdown: enqueue(() => moveSelection(0, 1)),
  }[key.toLowerCase()];
}

document.addEventListener("keydown", (event) => {
  const isControlActivation = event.key === "Enter" && event.target.matches("button, summary");
  if (!state || event.defaultPrevented || find("#picker").open || isControlActivation || event.altKey) return;
  const isShortcut = event.ctrlKey || event.metaKey;
  const handler = isShortcut ? event.key === "z" && getKeyHandler({ key: "u" }) : getKeyHandler(event);
  if (!handler) return;
  event.preventDefault();
  if (!event.repeat || event.key.startsWith("Arrow")) handler(); // a held key must not label unseen images
});

// After a click, Enter confirms the selected image, instead of pressing that button again.
document.addEventListener("click", (event) => event.detail && event.target.closest("button, summary")?.blur());

find("#picker-input").oninput = filterOptions;
find("#picker-input").onkeydown = (event) => {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.isComposing || !(step || event.key === "Enter")) return;
  event.preventDefault();
  if (!step) return submitPicker(picker.options[picker.index]);
  picker.index = Math.max(0, Math.min(picker.index + step, picker.options.length - 1));
  renderOptions();
};
find("#add-class").onclick = ({ target }) =>
  openPicker({ title: "New class", anchor: target }, (name) => editClasses("add-class", { name }));
find("#random-batch").onclick = () => enqueueAction(() => loadNextBatch(true));
find("#undo").onclick = () => enqueueAction(undoEdit);
find("#next").onclick = finishBatch;
find("#save").onclick = () => queue.then(saveClassifier);
for (const tab of document.querySelectorAll("nav button")) {
  tab.onclick = () => enqueueAction(() => showView(tab.dataset.view));
}

while (true) {
  await pollState();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL_MS));
}
