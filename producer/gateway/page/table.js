// A table that is drawn again and again. Rows and cells that stay are kept, so that neither a click
// nor a selection of text is lost. Every value goes in as text.

import { element } from "./element.js";

const cellsOf = (tag, count) => Array.from({ length: count }, () => element(tag, []));

export class Table {
  #table;
  #rows = new Map();  // By key.

  constructor(id, whenEmpty) {
    this.#table = document.getElementById(id);
    this.#table.append(element("caption", [whenEmpty]), element("thead", [element("tr", [])]), element("tbody", []));
  }

  // Each row has a `key`, its `cells` by heading, and perhaps an `action`: a `label` and what to `run`.
  // A value is text, or `{ figure }` for text that should not wrap.
  show(rows) {
    const { caption, tHead, tBodies: [body] } = this.#table;
    const headings = [...Object.keys(rows[0]?.cells ?? {}), ""];
    caption.hidden = rows.length > 0;
    tHead.hidden = rows.length === 0;
    if (tHead.textContent !== headings.join("")) {
      tHead.rows[0].replaceChildren(...headings.map((heading) => element("th", [heading])));
      this.#rows.clear();
    }
    this.#rows = new Map(rows.map((row) => [row.key, this.#drawn(row, headings)]));
    const wanted = [...this.#rows.values()];
    for (const line of [...body.rows]) if (!wanted.includes(line)) line.remove();
    wanted.forEach((line, index) => {
      if (body.rows[index] !== line) body.insertBefore(line, body.rows[index] ?? null);
    });
  }

  #drawn({ key, cells, action }, headings) {
    const line = this.#rows.get(key) ?? element("tr", cellsOf("td", headings.length));
    Object.values(cells).forEach((value, index) => {
      const cell = line.cells[index], text = value?.figure ?? value ?? "";
      cell.dataset.heading = headings[index];
      cell.classList.toggle("figure", Boolean(value?.figure));
      if (cell.textContent !== text) cell.textContent = text;
    });
    const last = line.lastChild;
    if (!action) last.replaceChildren();
    else (last.firstChild ?? last.appendChild(element("button", [action.label]))).onclick = action.run;
    return line;
  }
}
