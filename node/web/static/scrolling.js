// Remembers how far each entry of the history was scrolled. The browser cannot restore that
// itself, because a view is drawn only once its data has come.

const tops = new Map();
let shown;

function currentEntry() {
  if (!history.state) history.replaceState({ entry: Math.random() }, "");
  return history.state.entry;
}

// Calls `draw`, and returns whether the reader has come back to where they were scrolled to.
export function drawAndRestore(draw) {
  const [entry, left] = [currentEntry(), shown];
  if (left !== undefined) tops.set(left, scrollY);
  shown = entry;
  draw();
  const top = tops.get(entry) ?? history.state.top;
  if (entry === left || top === undefined) return false;
  scrollTo(0, top);
  return true;
}

history.scrollRestoration = "manual";
addEventListener("beforeunload", () => history.replaceState({ ...history.state, top: scrollY }, ""));
