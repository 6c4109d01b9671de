// The page that sends one image to /predict. Labels are only ever set as text.

const TOP_K = 5;
const UNKNOWN_RATE = 0.05;

const find = (selector, root = document) => root.querySelector(selector);
const [fileInput, unknownInput, preview] = [find("[type=file]"), find("#unknown"), find("img")];

function createRow({ label, probability }) {
  const row = find("#row-markup").content.cloneNode(true);
  find("bdi", row).textContent = label || "Rejected";
  find("progress", row).value = label ? probability : 0;
  find("small", row).textContent = label && `${(100 * probability).toFixed(1)}%`;
  return row;
}

async function classifyImage() {
  const [file] = fileInput.files;
  if (!file) return;
  URL.revokeObjectURL(preview.src);
  Object.assign(preview, { src: URL.createObjectURL(file), hidden: false });
  find("#rows").replaceChildren();
  find("#alert").hidden = true;
  try {
    const url = `predict?top_k=${TOP_K}${unknownInput.checked ? `&unknown=${UNKNOWN_RATE}` : ""}`;
    const response = await fetch(url, { method: "POST", body: file });
    const result = await response.json();
    if (!response.ok) throw new Error(result.detail);
    find("#rows").replaceChildren(...result.predictions.map(createRow));
  } catch (error) {
    Object.assign(find("#alert"), { textContent: error.message, hidden: false });
  }
}

preview.onerror = () => (preview.hidden = true); // the server reads formats that a browser cannot show
fileInput.onchange = unknownInput.onchange = classifyImage;
