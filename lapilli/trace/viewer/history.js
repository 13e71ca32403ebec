// The browser's history. An entry has its panel in the address, and its place in the tree in memory.
class Places {
  // `capture` gives the place now, `restore` returns to one, and `follow` opens the address alone.
  constructor({ capture, restore, follow }) {
    this.capture = capture;
    this.left = new Map(); // by entry, the place that it had when the user left it
    this.gesture = null;
    const open = () => {
      follow();
      this.enter("replaceState", capture().address);
    };
    addEventListener("popstate", ({ state }) => {
      this.left.set(this.entry, capture());
      [this.entry, this.gesture] = [state, null];
      if (this.left.has(state)) restore(this.left.get(state));
      else open();
    });
    history.scrollRestoration = "manual";
    open();
  }

  enter(method, address) {
    this.entry = Math.random();
    history[method](this.entry, "", address);
  }

  // Make a change that Back undoes. The steps of one gesture, such as typing a search, share an entry.
  visit(change, gesture = null) {
    const before = this.capture();
    change();
    const after = this.capture();
    if (after.address === before.address && after.tree.text === before.tree.text) return;
    const continues = gesture !== null && gesture === this.gesture;
    this.gesture = gesture;
    if (!continues) this.left.set(this.entry, before);
    if (!continues || after.address !== before.address) this.enter(continues ? "replaceState" : "pushState", after.address);
  }
}
