// Builds nodes, and brings the page up to date with them. Everything from the API reaches the page as
// a text node, never as markup.

export const byId = (id) => document.getElementById(id);
export const whole = (number) => Math.round(number).toLocaleString();

export const inWords = (name) => name.replaceAll('_', ' ');
export const bad = (text) => element('span', 'bad', text);

export function moment(time) {
  const date = new Date(time);
  const year = date.getFullYear() === new Date().getFullYear() ? undefined : 'numeric';
  return date.toLocaleString([], { year, month: 'short', day: 'numeric', hour: '2-digit', minute: '2-digit', hourCycle: 'h23', timeZoneName: 'short' });
}

/** In up to two units: `45 s`, `6 days 12 h`. */
export function span(millis) {
  const seconds = Math.ceil(millis / 1000);
  const minutes = Math.ceil(seconds / 60);
  const hours = Math.round(seconds / 3600);
  const days = Math.floor(hours / 24);
  const and = (rest, unit) => (rest ? ` ${rest} ${unit}` : '');
  if (seconds < 120) return `${seconds} s`;
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 24 * 60) return `${Math.floor(minutes / 60)} h${and(minutes % 60, 'min')}`;
  return `${days} ${days === 1 ? 'day' : 'days'}${and(hours % 24, 'h')}`;
}

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

/** A node with a key stays the same node while it moves in its list. */
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

/** `label` says what it acts on, for those who cannot see its row. */
export function button(text, className, action, label = text) {
  const node = element('button', className, text);
  node.type = 'button';
  node.setAttribute('aria-label', label);
  // The second half of a double click would land on whatever has taken the first one's place.
  node.onclick = (event) => event.detail < 2 && action();
  return node;
}

const isSelected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);
const isHeld = (node) => node.contains(document.activeElement) || isSelected(node);

/** Makes `old` look like `fresh`. */
function morph(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data && !isSelected(old)) old.data = fresh.data;
    return;
  }
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  }
  old.onclick = fresh.onclick;
  update(old, [...fresh.childNodes]);
}

/** Gives `parent` these children. It reuses the nodes that it has, and never moves one that holds the focus or a selection. */
function update(parent, children) {
  const identity = (node, index) => `${node.nodeName} ${node.dataset?.key ?? `#${index}`}`;
  const existing = new Map([...parent.childNodes].map((node, index) => [identity(node, index), node]));
  const wanted = children.map((fresh, index) => {
    const old = existing.get(identity(fresh, index));
    if (!old) return fresh;
    existing.delete(identity(fresh, index));
    morph(old, fresh);
    return old;
  });
  for (const node of [...parent.childNodes]) {
    if (!wanted.includes(node)) node.remove();
  }
  wanted.forEach((node, index) => {
    if (node.parentNode === parent && isHeld(node)) {
      while (parent.childNodes[index] !== node) parent.childNodes[index].remove();
    } else if (parent.childNodes[index] !== node) {
      parent.insertBefore(node, parent.childNodes[index] ?? null);
    }
  });
}

export function show(id, ...nodes) {
  update(byId(id), nodes.map((node) => (typeof node === 'string' ? new Text(node) : node)));
}

/** Hides the place while there is nothing to say. */
export function say(id, text) {
  show(id, text || '');
  byId(id).hidden = !text;
}

/** Each row is its key, and then its cells. A narrow screen shows each cell beside its heading. */
export function tableNode(headings, rows, whenEmpty) {
  if (rows.length === 0) return element('p', 'muted', whenEmpty);
  const isNumber = (value) => typeof value === 'number' || /^[\d.]+%$/.test(value);
  const align = (column) => (column > 0 && isNumber(rows[0][column + 1]) ? 'number' : '');
  const cell = (value, column) => {
    const node = element('td', align(column), typeof value === 'number' ? whole(value) : value);
    node.dataset.heading = headings[column];
    return node;
  };
  const head = element('tr', '', ...headings.map((text, column) => element('th', align(column), text)));
  const lines = rows.map(([key, ...cells]) => keyed(key, element('tr', '', ...cells.map(cell))));
  return element('table', '', element('thead', '', head), element('tbody', '', ...lines));
}

export const table = (id, ...content) => show(id, tableNode(...content));
