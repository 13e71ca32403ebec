// A table that sorts by any column.
const MOST_ROWS = 200;

// Each column is [title, the value to sort by, the cell]. A click on a title sorts by it.
function sortable(title, rows, columns, first) {
  const body = element("tbody", {});
  const heads = columns.map(([name], place) => {
    const turn = () => {
      const now = heads[place].getAttribute("aria-sort");
      sort(place, now ? now === "ascending" : isNumeric(place));
    };
    return element("th", { scope: "col" }, button(name, turn));
  });
  const isNumeric = (place) => typeof columns[place][1](rows[0]) === "number";
  const order = new Intl.Collator("en", { numeric: true });
  const rank = (number) => (Number.isNaN(number) ? -Infinity : number);
  function sort(place, descending) {
    const value = columns[place][1];
    const compare = isNumeric(place) ? (a, b) => rank(a) - rank(b) || 0 : order.compare;
    const sorted = [...rows].sort((a, b) => compare(value(a), value(b)) * (descending ? -1 : 1));
    for (const head of heads) head.removeAttribute("aria-sort");
    heads[place].setAttribute("aria-sort", descending ? "descending" : "ascending");
    const cells = (row) =>
      columns.map(([, value, cell = value], at) => element("td", isNumeric(at) ? { class: "short" } : {}, cell(row)));
    body.replaceChildren(...sorted.slice(0, MOST_ROWS).map((row) => element("tr", {}, ...cells(row))));
  }
  if (!rows.length) return "";
  sort(first, true);
  const caption = rows.length > MOST_ROWS ? `${title}: ${MOST_ROWS} of ${grouped(rows.length)}` : title;
  const head = element("thead", {}, element("tr", {}, ...heads));
  return element("div", { class: "rows" }, element("table", {}, element("caption", {}, caption), head, body));
}
