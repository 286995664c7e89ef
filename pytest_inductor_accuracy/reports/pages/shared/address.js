// The part of the address after # holds the whole view, so a link, a reload and Back all restore it.

const address = {
  /** The view's settings by name. One that is at its default is left out. */
  view: {},

  /** Calls `onChange` now, and whenever the view changes. */
  start(onChange) {
    this.draw = onChange;
    const read = () => {
      this.view = Object.fromEntries(new URLSearchParams(location.hash.slice(1)));
      onChange();
    };
    addEventListener("hashchange", read);
    read();
  },

  linkTo(view) {
    const settings = new URLSearchParams(Object.entries(view).filter(([, value]) => value));
    return `#${String(settings).replaceAll("%3A", ":")}`;
  },

  /** `step` is "push" for a change that Back should undo, "replace" for a small one, or "later". */
  change(settings, step = "push") {
    this.view = { ...this.view, ...settings };
    const link = this.linkTo(this.view);
    if (step !== "later" && link !== (location.hash || "#")) history[`${step}State`](null, "", link);
    this.draw();
  },

  /** Follows a link of this page, unless the click asks for a new tab. Returns whether it did. */
  follow(event, link) {
    if (event.ctrlKey || event.metaKey || event.shiftKey) return false;
    event.preventDefault();
    this.view = {};
    this.change(Object.fromEntries(new URLSearchParams(link.hash.slice(1))));
    return true;
  },

  /** Makes the input hold the setting `q`. Back undoes a whole search, and not each letter of it. */
  searchWith(input, alsoChanged = {}) {
    let link = null;
    input.addEventListener("input", () => {
      const goesOn = input.value && this.view.q && link === location.hash;
      this.change({ q: input.value, ...alsoChanged }, goesOn ? "replace" : "push");
      link = location.hash;
    });
  },
};
