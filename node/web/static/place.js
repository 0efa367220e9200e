// The address bar says what is shown, so every view can be linked to.

export function here() {
  const [path, query] = location.hash.replace(/^#\/?/, "").split("?");
  const [section, named] = path.split("/");
  const options = Object.fromEntries(new URLSearchParams(query));
  // What was typed into a form is an option, unless it can stand in a path.
  return { path, section, name: options.typed ?? named, options };
}

export function withQuery(path, options) {
  const given = Object.entries(options).flatMap(([key, values]) =>
    [values].flat().filter((value) => value != null).map((value) => [key, value]));
  return given.length ? `${path}?${new URLSearchParams(given)}` : path;
}

// Returns a link to this view with some options changed.
export function changed(changes) {
  const { path, options } = here();
  return withQuery(`#/${path}`, { ...options, ...changes });
}
