// What all pages share: stored state with undo, saving a file, and keyboard shortcuts.

const data = JSON.parse(document.getElementById("data").textContent);
const DOWNLOAD_TIMEOUT_MS = 60_000;

/**
 * The user's edits, as a log of `{ index, value }` that `localStorage` keeps across reloads.
 * `position` is the index of the visible item, and `render` is called after each change.
 */
class Session {
  #state = { edits: [], position: 0, isSaved: true };
  #storageKey = `fusedindex-review-${data.pageHash}`;
  #isStored = true;
  #render;

  constructor(render) {
    this.#render = render;
    this.#loadState();
    addEventListener("storage", (event) => {
      // Another tab has changed the same page.
      if (event.key !== this.#storageKey) return;
      this.#loadState();
      this.refreshPage();
    });
    addEventListener("beforeunload", (event) => {
      if (!this.#isStored && !this.#state.isSaved) event.preventDefault();
    });
  }

  get position() {
    return this.#state.position;
  }

  /** A map from the index of each edited item to its latest value. */
  get values() {
    return new Map(this.#state.edits.map(({ index, value }) => [index, value]));
  }

  moveTo(position) {
    this.#updateState({ position });
  }

  setValue(index, value, position) {
    this.#updateState({ edits: [...this.#state.edits, { index, value }], position, isSaved: false });
  }

  undoEdit() {
    const { edits } = this.#state;
    if (!edits.length) return;
    this.#updateState({ edits: edits.slice(0, -1), position: edits.at(-1).index, isSaved: false });
  }

  saveFile(text, type) {
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type }));
    link.download = data.fileName;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), DOWNLOAD_TIMEOUT_MS);
    this.#updateState({ isSaved: true });
  }

  /** Call `render`, which returns the status text, and update the shared controls. */
  refreshPage() {
    const { edits, isSaved } = this.#state;
    const suffix = edits.length ? (isSaved ? " · saved" : " · unsaved") : "";
    document.getElementById("status").textContent = this.#render() + suffix;
    document.getElementById("undo").disabled = !edits.length;
    document.getElementById("save").classList.toggle("primary", !isSaved);
    document.getElementById("storage-warning").hidden = this.#isStored;
  }

  #loadState() {
    try {
      this.#state = JSON.parse(localStorage.getItem(this.#storageKey)) ?? this.#state;
    } catch {
      this.#isStored = false;
    }
  }

  #updateState(changes) {
    Object.assign(this.#state, changes);
    try {
      localStorage.setItem(this.#storageKey, JSON.stringify(this.#state));
      this.#isStored = true;
    } catch {
      this.#isStored = false;
    }
    this.refreshPage();
  }
}

/** Bind `actions`, by lowercase key, to the keyboard and to the buttons with those shortcuts. */
function bindShortcuts(actions) {
  for (const button of document.querySelectorAll("button[aria-keyshortcuts]")) {
    button.addEventListener("click", actions[button.ariaKeyShortcuts.toLowerCase()]);
  }
  addEventListener("keydown", (event) => {
    const key = event.key.toLowerCase();
    const hasModifier = event.ctrlKey || event.metaKey;
    if (!Object.hasOwn(actions, key) || event.altKey) return;
    if (hasModifier && (event.shiftKey || !["s", "z"].includes(key))) return;
    event.preventDefault();
    // A held key would edit items that the user has not seen.
    if (!event.repeat || key.startsWith("arrow")) actions[key]();
  });
}

function clampIndex(index, length) {
  return Math.max(0, Math.min(index, length - 1));
}

